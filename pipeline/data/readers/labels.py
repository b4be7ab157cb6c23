"""From labels as people write them, whatever the layout, to the classes of a manifest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipeline.data.manifest import (
    NO_DISH,
    OFF_MENU,
    Box,
    Correction,
    Label,
    Manifest,
    Portion,
    Problem,
    as_spelt,
    check_size,
    spelling_key,
    tidy,
)
from pipeline.utils.errors import some

Written = tuple[str, str, str]
"""An attribute, an object and a name, as a user wrote them. Either the first two or the last may be empty."""
NOTHING: Written = ("", "", "")


class Row(NamedTuple):
    """One dish in one photo. An empty tray has one row, of `NOTHING`."""

    image: str
    written: Written
    split: str = ""
    """Empty if none was given."""
    group: str = ""
    line: int = 0
    box: Box | None = None
    corrected: bool = False
    note: Correction | None = None


@dataclass
class Listing:
    layout: str
    """What was recognised, in words."""
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    """The files that the labels were read from."""
    several: bool = False
    """Whether the layout itself says that a photo may show several dishes."""
    unlabelled: list[str] = field(default_factory=list)
    """Photos that need no label: those of a test, or those that a tool marked so."""

    mentioned: list[str] = field(default_factory=list)
    """Photos that have labels, whether or not those gave a row."""
    named: bool = False
    """Whether its numbers have been given their names already."""

    def note(self, kind: str, message: str) -> None:
        self.problems.append(Problem(kind, message, note=True))


class Naming(NamedTuple):
    labels: dict[Written, Label]
    spellings: dict[Label, str]
    names: dict[Label, str]


def classes_of(counts: Mapping[Written, int]) -> Naming:
    """Spellings of one word become one, the commonest. Dishes that share a composition stay apart."""
    _refuse_ids(counts)
    key = cache(spelling_key)
    chosen = [_commonest(counts, side) for side in range(3)]
    dishes: dict[tuple[str, str], set[str]] = {}
    pairs: dict[str, set[tuple[str, str]]] = {}
    for attribute, object_, name in counts:
        if attribute:
            pairs.setdefault(key(f"{attribute} {object_}"), set()).add((chosen[0][attribute], chosen[1][object_]))
        if attribute and name:
            dishes.setdefault(pair := (chosen[0][attribute], chosen[1][object_]), set()).add(chosen[2][name])
            pairs.setdefault(key(name), set()).add(pair)
    labels: dict[Written, Label] = {}
    for written in counts:
        attribute, object_, name = (side[word] for side, word in zip(chosen, written))
        if not attribute and len(known := pairs.get(key(name), set())) == 1:
            ((attribute, object_),) = known  # A dish's composition need not be repeated in every row.
        shared = len(dishes.get((attribute, object_), ())) > 1
        labels[written] = Label(attribute, object_, name if shared else "") if attribute else Label("", name)
    uses = Counter[tuple[Label, bool, str]]()
    for written, count in counts.items():
        uses[labels[written], bool(written[2]), as_spelt(written[2] or " ".join(written))] += count
    # A name beats a composition, and then the commoner spelling wins.
    ranked = sorted(uses, key=lambda use: (use[1], uses[use], use[2]))
    names = {label: key(text) for label, named, text in ranked if named and label.composed}
    return Naming(labels, {label: text for label, _, text in ranked}, dict(sorted(names.items())))


def labelled(name: str, listing: Listing, table: str | None) -> Manifest:
    """The manifest of a listing. If photos show several dishes, each photo's rows become one."""
    strangers = {
        each for each in {row.written for row in listing.rows} if spelling_key(each[2]) == spelling_key(OFF_MENU)
    }
    labels, spellings, names = classes_of(
        Counter(r.written for r in listing.rows if any(r.written) and r.written not in strangers)
    )
    rows, portions = listing.rows, dict[str, list[Portion]]()
    if listing.several:
        for row in rows:
            own = portions.setdefault(row.image, [])
            # A dish that is listed again is a second portion. A box that is given again is the same one.
            if row.written in labels and not (row.box and Portion(labels[row.written], row.box) in own):
                own.append(Portion(labels[row.written], row.box))
        rows = list({row.image: row for row in rows}.values())
    manifest = Manifest(
        name,
        [row.image for row in rows],
        [labels.get(row.written, NO_DISH) for row in rows],
        [OFF_MENU if row.written in strangers and not portions else row.split or "train" for row in rows],
        table,
        [row.line for row in rows] if table else None,
        names=names,
        problems=listing.problems,
        spellings=spellings,
        groups=[row.group for row in rows] if any(row.group for row in rows) else None,
        corrected=[row.corrected for row in rows] if any(row.corrected for row in rows) else None,
        portions=list(portions.values()) or None,
        notes={row.image: row.note for row in rows if row.note},
        layout=listing.layout,
    )
    if shared := sorted(spellings[label] for label in spellings if label.dish):
        message = f"These dishes share a composition with another, and stay classes of their own: {some(shared, 20)}."
        return manifest.noting(Problem("shared-pair", message, note=True))
    return manifest


def _refuse_ids(counts: Mapping[Written, int]) -> None:
    """Check the limits before any slow work on each word. Spellings are merged only if that could matter."""
    columns = [{row[0] for row in counts if row[0]}, {row[1] for row in counts if row[0]}, {row[2] for row in counts}]
    check_size(*(len(words if len(words) > 100_000 else set(map(spelling_key, words))) for words in columns))


def _commonest(counts: Mapping[Written, int], side: int) -> dict[str, str]:
    tidied = {word: tidy(word) for word in {row[side] for row in counts}}
    uses = Counter[str]()
    for row, count in counts.items():
        uses[tidied[row[side]]] += count
    chosen = {spelling_key(word): word for _, word in sorted(zip(uses.values(), uses))}
    return {word: chosen[spelling_key(word)] for word in tidied}

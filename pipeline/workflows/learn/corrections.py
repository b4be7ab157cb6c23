"""Which dish each correction means.

A correction holds only a name, and names change. So it is tied to a dish on the first night that it is read, by the
menu that the cashier saw, and from then on it follows that dish.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

from pipeline.config import Config
from pipeline.data.corrections import recorded
from pipeline.data.fingerprints import Copies, Fingerprints
from pipeline.data.manifest import NO_DISH, Label, Manifest, spelling_key
from pipeline.model.inheritance import renamed_between, renamed_labels, same_dish, shown_by_photo
from pipeline.model.run import PHOTOS
from pipeline.workflows.learn.folder import Kept, ModelFolder

SLIPS = 0.2
"""Two names are nearly alike if at most this share of their letters differ, or just one."""


class Corrections:
    """`resolve` serves `read_dataset`, and leaves what it found in the attributes."""

    def __init__(self, folder: ModelFolder, config: Config, prints: Fingerprints, cache: Path) -> None:
        self._live, self._previous, self._prints, self._cache = folder.live, folder.previous, prints, cache
        stored = (each for source in config.data.also for each in reversed(recorded(Path(source))))
        self._times = {correction.file: correction.time for correction in stored if not correction.found}
        self._renamed: Mapping[Label, Label] = {}
        self.dish_of: dict[str, Label] = {}
        self.held_back: dict[str, str] = {}
        """Each name that seems mistyped, and the name that it is like."""
        self.overruled: set[str] = set()
        """The digests of the menu's photos that a later correction contradicts."""

    def resolve(self, manifest: Manifest) -> Manifest:
        digests = [self._prints[image].digest for image in manifest.images]
        if self._live:
            dataset = self._live.run.dataset
            before = shown_by_photo(dataset.manifest, dataset.digests, corrections=False)
            self._renamed = renamed_labels(before, shown_by_photo(manifest, digests, corrections=False))
            manifest = self._relabelled(manifest, digests, self._live)
        dropped = self._mistyped(manifest) | self._overruled_by_menu(manifest, digests)
        kept = manifest.keep([row for row in range(len(manifest)) if row not in dropped])
        if not self._live:
            self.dish_of = {
                self._key(manifest, row, digests[row], label): label
                for row in manifest.corrections
                for label in manifest.shown(row)
            }
        used = {label for row in range(len(kept)) for label in kept.shown(row)}
        self.dish_of = {key: label for key, label in self.dish_of.items() if label in used}
        return replace(kept, spellings={label: name for label, name in kept.spellings.items() if label in used})

    def _time(self, manifest: Manifest, row: int) -> float:
        """When the service stored a correction. It is 0 for any other."""
        return self._times.get(os.path.basename(manifest.images[row]), 0.0)

    def _key(self, manifest: Manifest, row: int, digest: str, label: Label) -> str:
        return f"{digest} {self._time(manifest, row):.3f} {spelling_key(manifest.spelling(label))}"

    def _relabelled(self, manifest: Manifest, digests: list[str], live: Kept) -> Manifest:
        labels, portions = list(manifest.labels), manifest.portions and list(manifest.portions)
        filed, spellings, dataset = _filed(manifest), dict(manifest.spellings), live.run.dataset
        learned = {dataset.digests[row]: dataset.manifest.shown(row) for row in dataset.manifest.corrections}
        for row in manifest.corrections:
            meant = {}
            for label in manifest.shown(row):
                key, name = self._key(manifest, row, digests[row], label), manifest.spelling(label)
                time = self._time(manifest, row)
                dish = (
                    live.served.dish_of.get(key)
                    or (None if time else _as_learned(name, learned.get(digests[row], ()), live))
                    or self._as_served(name, time, live)
                    or (None if label in filed else live.menu.once_called(name))
                )
                meant[label] = self.dish_of[key] = self._renamed.get(dish, dish) if dish else label
                if dish and meant[label] not in filed:
                    spellings[meant[label]] = live.menu.first_name(dish)
            labels[row] = meant.get(labels[row], labels[row])
            if portions:
                portions[row] = [portion._replace(label=meant[portion.label]) for portion in portions[row]]
        return replace(manifest, labels=labels, portions=portions, spellings=spellings)

    def _as_served(self, name: str, time: float, live: Kept) -> Label | None:
        """The dish that had a name when a correction was made, or else the one that has been given it since."""
        previous = self._previous
        if previous and 0 < time < live.served.since and (item := previous.served_menu.lookup(name)):
            return same_dish(item.label, previous.menu, live.menu, renamed_between(previous.run, live.run))
        item = live.served_menu.lookup(name) or live.menu.lookup(name)
        return item.label if item else None

    def _mistyped(self, manifest: Manifest) -> set[int]:
        """The rows of new dishes that rest on one correction, and are spelled nearly like another dish."""
        counts = Counter(label for row in manifest.corrections for label in manifest.shown(row))
        filed, menu = _filed(manifest), self._live and self._live.menu
        names = {label: manifest.spelling(label) for label in (*filed, *counts)}
        names |= {item.label: item.name for item in menu or ()}
        mistyped = set()
        for label, count in counts.items():
            if count == 1 and label not in filed and not (menu and menu.knows(label)):
                others = (name for other, name in names.items() if other != label)
                if like := next((name for name in others if nearly_alike(names[label], name)), None):
                    self.held_back[names[label]] = like
                    mistyped.add(label)
        return {row for row in manifest.corrections if mistyped.intersection(manifest.shown(row))}

    def _overruled_by_menu(self, manifest: Manifest, digests: list[str]) -> set[int]:
        """Where a correction and a photo of the menu disagree, the later one counts. Returns the rows that lose."""
        if not (self._live and (given := self._live.menu.given)):
            return set()
        files = {digest: str(self._live.run.path / PHOTOS / digest) for digest in given}
        copies = Copies(files | {digests[row]: manifest.images[row] for row in manifest.corrections}, self._cache)
        rows = set()
        for digest, change in given.items():
            same, said = copies.of(digest), {self._renamed.get(change.label, change.label)} - {NO_DISH}
            for row in manifest.corrections:
                if digests[row] in same and set(manifest.shown(row)) != said:
                    # A change of an earlier release has no time. Only what the service has stored since is later.
                    time = self._time(manifest, row) or (change.time and os.path.getmtime(manifest.images[row]))
                    if time > change.time:
                        self.overruled.add(digest)
                    else:
                        rows.add(row)
        return rows


def nearly_alike(one: str, other: str) -> bool:
    one, other = spelling_key(one), spelling_key(other)
    matched = sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())
    differing = max(len(one), len(other)) - matched
    return differing < matched and differing <= max(1, SLIPS * (matched + differing))


def _filed(manifest: Manifest) -> set[Label]:
    """The dishes that have photos other than corrections."""
    rows = set(range(len(manifest))) - set(manifest.corrections)
    return {label for row in rows for label in manifest.shown(row)}


def _as_learned(name: str, labels: Iterable[Label], live: Kept) -> Label | None:
    """Of the dishes that the live model learned for a photo, one that has had this name."""
    for label in labels:
        names = [live.menu.first_name(label), *(each.name for each in live.menu.history if each.label == label)]
        if spelling_key(name) in map(spelling_key, names):
            return label
    return None

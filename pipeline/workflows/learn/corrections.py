"""Which dish each correction means, whose word counts, and which corrections are lost. This needs no torch.

A correction is tied to a dish's id when it is first learned, and from then on it follows that dish.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from pipeline.data.corrections import NOTES, read_notes
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import NO_DISH, OFF_MENU, Label, Manifest, spelling_key
from pipeline.data.sameness import Thumbnails
from pipeline.model.dishes import Dishes
from pipeline.utils.errors import some
from pipeline.workflows.learn.folder import ModelFolder
from pipeline.workflows.learn.state import LearnedCorrection

SLIPS = 0.2
"""Two names are nearly alike if at most this share of their letters differ, or just one."""


class Corrections:
    """`resolve` serves `read_dataset`, and leaves what it found in the attributes."""

    def __init__(self, folder: ModelFolder, sources: Sequence[str], prints: Fingerprints, cache: Path, force: bool):
        self._folder, self._sources, self._prints, self._cache, self._force = folder, sources, prints, cache, force
        self._learned, self.dishes = folder.nights.corrections.all(), Dishes(folder.record)
        self._digests: set[str] = set()
        self.found: dict[str, LearnedCorrection] = {}
        """Those that tonight's model learns from, by key."""
        self.held_back: dict[str, str] = {}
        """Each name that seems mistyped, and the name that it is like."""
        self.overruled: set[str] = set()
        """The digests of the menu's photos that a later correction contradicts."""
        self.lost_to_menu: dict[str, LearnedCorrection] = {}
        self.left_out = 0
        """How many were rolled back."""

    def resolve(self, manifest: Manifest) -> Manifest:
        digests = [self._prints[image].digest for image in manifest.images]
        self._digests = set(digests)
        self.dishes.match(manifest, digests, {*_filed(manifest), *manifest.labels_in("val", "test", "real")})
        keys = {row: self._keys(manifest, row, digests[row]) for row in manifest.corrections}
        manifest = self._relabelled(manifest, keys)
        rows = self._in_order(keys)
        mistyped, overruled = self._mistyped(manifest, rows), self._overruled_by_menu(manifest, digests, keys)
        rows = [
            row for row in rows if row not in overruled and not mistyped.issuperset(manifest.shown(row) or [NO_DISH])
        ]
        held = {self.dishes.ids[label] for label in mistyped}
        self.found = {
            key: self.found[key] for row in rows for key in keys[row].values() if self.found[key].dish not in held
        }
        if manifest.portions and mistyped:  # A tray keeps its other counts.
            portions = [[each for each in own if each.label not in mistyped] for own in manifest.portions]
            labels = [
                own[-1].label if label in mistyped and own else label for label, own in zip(manifest.labels, portions)
            ]
            manifest = replace(manifest, portions=portions, labels=labels)
        kept = manifest.keep([*(row for row in range(len(manifest)) if row not in keys), *rows])
        used = {label for row in range(len(kept)) for label in kept.shown(row)}
        return replace(kept, spellings={label: name for label, name in kept.spellings.items() if label in used})

    def _keys(self, manifest: Manifest, row: int, digest: str) -> dict[Label, str]:
        note = manifest.notes.get(manifest.images[row])
        names = {label: manifest.spelling(label) for label in manifest.shown(row)} or {NO_DISH: OFF_MENU}
        return {
            label: f"{digest} {note.last_saved if note else 0:.3f} {spelling_key(name)}"
            for label, name in names.items()
        }

    def _relabelled(self, manifest: Manifest, keys: dict[int, dict[Label, str]]) -> Manifest:
        labels, portions = list(manifest.labels), manifest.portions and list(manifest.portions)
        dishes, spellings, filed = self.dishes, dict(manifest.spellings), _filed(manifest)
        live = self._folder.state.live
        served = {spelling_key(line.name): line.dish for line in live.measured.dishes} if live and live.measured else {}
        called = {spelling_key(name): dish for dish, name in dishes.names.items()} | served
        for row, own in keys.items():
            image, meant = manifest.images[row], {NO_DISH: NO_DISH}
            said = (
                {spelling_key(name): dish for name, dish in manifest.notes[image].ids.items()}
                if image in manifest.notes
                else {}
            )
            for label, key in own.items():
                dish, name = "", spelling_key(manifest.spelling(label))
                if label != NO_DISH:
                    learned, former = self._learned.get(key), None if label in filed else dishes.former_names.get(name)
                    guesses = (learned and learned.dish, said.get(name), called.get(name), former)
                    dish = next((each for each in guesses if each in dishes.known), None) or self._as_labelled(label)
                    meant[label] = dishes.label_of(dish)
                    if meant[label] not in filed and dish in dishes.known:
                        spellings[meant[label]] = dishes.known[dish].name
                source = next((each for each in self._sources if Path(image).is_relative_to(each)), "")
                self.found[key] = LearnedCorrection(dish=dish, portions=manifest.counts(row)[label], source=source)
            labels[row] = meant.get(labels[row], labels[row])
            if portions:
                portions[row] = [portion._replace(label=meant[portion.label]) for portion in portions[row]]
        return replace(manifest, labels=labels, portions=portions, spellings=spellings)

    def _as_labelled(self, label: Label) -> str:
        known = (
            dish for dish, each in self.dishes.known.items() if each.label == label and dish not in self.dishes.labels
        )
        return self.dishes.ids.get(label) or next(known, None) or self.dishes.id_of(label)

    def _in_order(self, keys: dict[int, dict[Label, str]]) -> list[int]:
        """Those that were learned keep their order, and new ones follow. What was rolled back stays out.

        `--force` with nothing new is the user's word that the model they went back from was right after all.
        """
        place, state = {key: number for number, key in enumerate(self._learned)}, self._folder.state
        out = {key for key, each in self._learned.items() if each.rolled_back}
        if self._force and state.rolled_back and state.previous and self.found.keys() <= self._learned.keys():
            out -= set(state.previous.corrections)
        rows = [row for row, own in keys.items() if not out.issuperset(own.values())]
        self.left_out = len(keys) - len(rows)
        return sorted(rows, key=lambda row: max(place.get(key, len(place)) for key in keys[row].values()))

    def _mistyped(self, manifest: Manifest, rows: Sequence[int]) -> set[Label]:
        """The new dishes that rest on one correction, and are spelled nearly like another dish."""
        counts, dishes = Counter(label for row in rows for label in manifest.shown(row)), self.dishes
        filed, mistyped = _filed(manifest), set()
        names = {dishes.ids[label]: manifest.spelling(label) for label in (*filed, *counts)} | dishes.names
        for label, count in counts.items():
            if count == 1 and label not in filed and (dish := dishes.ids[label]) not in dishes.known:
                others = (name for other, name in names.items() if other != dish)
                if like := next((name for name in others if nearly_alike(names[dish], name)), None):
                    self.held_back[names[dish]] = like
                    mistyped.add(label)
        return mistyped

    def _overruled_by_menu(self, manifest: Manifest, digests: list[str], keys: dict[int, dict[Label, str]]) -> set[int]:
        """Where a correction and a photo of the menu disagree, the later one counts. Returns the rows that lose.

        Clocks decide only between two words of the same day. A correction that loses is in the record all the same.
        """
        record, live = self._folder.record, self._folder.state.live
        changes = {key: each for key, each in record.changes.all().items() if not each.undone}
        given = {digest: key for key, each in changes.items() for digest in each.photos}
        if not (stored := given.keys() & record.photos.keys()):
            return set()
        files = {digests[row]: manifest.images[row] for row in keys}
        thumbnails = Thumbnails(files | {digest: partial(record.photos.get, digest) for digest in stored}, self._cache)
        rows = set()
        for digest in stored:
            same, change = thumbnails.copies_of(digest), changes[given[digest]]
            for row in (row for row in keys if digests[row] in same):
                if {self.found[key].dish for key in keys[row].values()} == {change.dish}:
                    continue
                note, is_new = manifest.notes.get(manifest.images[row]), not self._learned.keys() & keys[row].values()
                was_served = live and given[digest] in live.changes
                if is_new and (was_served or not note or note.last_saved > change.time):
                    self.overruled.add(digest)
                else:
                    rows.add(row)
                    self.lost_to_menu |= {key: self.found[key] for key in keys[row].values()}
        return rows

    def losses(self, manifest: Manifest) -> Iterator[str]:
        """A correction that was withdrawn, or whose photo someone deleted, has left its note. A lost one has not."""
        live, there = self._folder.state.live, self._digests or {self._prints[each].digest for each in manifest.images}
        missing = [key for key in (live.corrections if live else ()) if key.split()[0] not in there]
        for source in map(Path, self._sources if missing else ()):
            noted = {f"{note.last_saved:.3f}" for note in read_notes(source).values()}
            if not source.is_dir() or noted or any(path.name != NOTES for path in source.iterdir()):
                noted.add("0.000")  # What was filed by hand has no note, and is lost only with the whole folder.
            own = (key for key in missing if self._learned[key].source == str(source))
            if lost := {key.split()[0]: key.split(maxsplit=2)[2] for key in own if key.split()[1] not in noted}:
                yield (
                    f"{len(lost)} corrections that the live model learned from are gone from {source}, and nobody took "
                    f"them back: {some(sorted(set(lost.values())))}. Mount or restore that folder."
                )


def nearly_alike(one: str, other: str) -> bool:
    one, other = spelling_key(one), spelling_key(other)
    matched = sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())
    differing = max(len(one), len(other)) - matched
    return differing < matched and differing <= max(1, SLIPS * (matched + differing))


def _filed(manifest: Manifest) -> set[Label]:
    """The dishes that have photos other than corrections."""
    rows = set(range(len(manifest))) - set(manifest.corrections)
    return {label for row in rows for label in manifest.shown(row)}

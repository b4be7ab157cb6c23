"""Seeded compositional splits: some pairs are held out whole, yet their words all occur in training."""

import os
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import repeat

import xxhash

from pipeline.data.manifest import OFF_MENU, Draw, Label, Manifest, Problem

ATTEMPTS = 200
HELD_OUT = 0.15
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    "real": "real",
}
FILLERS = ("set", "split", "data", "dataset", "images", "image", "imgs", "photos", "labels", "info", "seg")


@lru_cache(1024)
def split_named(name: str) -> str | None:
    """The split that a cell, folder or table is named after: `Train`, `validation`, `test_set`, `1-training`."""
    filler = f"(?:{'|'.join(FILLERS)})*"
    match = re.fullmatch(f"{filler}({'|'.join(SPLIT_WORDS)}){filler}", re.sub(r"[\W\d_]", "", name.lower()))
    return SPLIT_WORDS[match[1]] if match else None


def with_split(manifest: Manifest, draw: Draw, seed: int, digests: Sequence[str] | None = None) -> Manifest:
    """Split a manifest. The result depends on labels and on paths below the draw's base, not on the order of rows."""
    shape = draw.shape
    pairs = manifest.vocabulary.labels
    count = max(1, round(len(pairs) * (shape.held / shape.pairs if shape else HELD_OUT)))
    seen_count = round(len(pairs) * shape.seen / shape.pairs) if shape else len(pairs)
    generator = random.Random(seed)
    unseen, seen = _choose(pairs, 2 * count, seen_count, generator)
    if not unseen:
        return manifest.noting(Problem("no-split", _why_not(manifest), note=True))
    role = dict.fromkeys(pairs, "real") | {pair: ("test", "val")[index % 2] for index, pair in enumerate(unseen)}
    lends: dict[Label, tuple[str, ...]] = dict.fromkeys(seen, ("test", "val"))
    if shape:
        lenders = generator.sample(seen, min(len(seen), 2 * count))
        lends = dict.fromkeys(seen, ()) | {pair: (("test", "val")[i % 2],) for i, pair in enumerate(lenders)}

    photos: dict[Label, set[str]] = {pair: set() for pair in seen}
    # A group of photos, or the copies of one, moves as one. With a photo of a held-out pair, it follows that pair.
    names = [f"group {g}" if g else image for image, g in zip(manifest.images, manifest.groups or repeat(""))]
    together = units(names, digests)
    placed: dict[str, str] = {}
    for unit, pair in zip(together, manifest.labels):
        if pair in photos:
            photos[pair].add(unit)
        elif pair in role:
            placed[unit] = min(role[pair], placed.get(unit, role[pair]))
    for index, (pair, images) in enumerate(photos.items()):
        order = sorted(
            (image for image in images if image not in placed),
            key=lambda image: xxhash.xxh3_64_intdigest(os.fsencode(image.removeprefix(draw.base)), seed),
        )
        share = max(1, round(len(order) * (0.2 if shape else HELD_OUT)))
        # Pairs with only two photos take turns to lend one, so that both splits get some.
        for split in lends[pair][:: -1 if index % 2 else 1]:
            if len(order) > share:
                placed |= dict.fromkeys(order[:share], split)
                del order[:share]
        placed |= dict.fromkeys(order, "train")
    return replace(
        manifest, splits=[old if old == OFF_MENU else placed[u] for old, u in zip(manifest.splits, together)]
    )


def _choose(
    pairs: Sequence[Label], unseen: int, seen: int, generator: random.Random
) -> tuple[list[Label], list[Label]]:
    """Up to `unseen` pairs to hold out, and about `seen` others in which their words occur."""
    best: tuple[list[Label], list[Label]] = ([], [])
    for _ in range(max(1, min(ATTEMPTS, 200_000 // len(pairs)))):
        order = generator.sample(pairs, len(pairs))
        attributes, objects = Counter(pair.attribute for pair in pairs), Counter(pair.object for pair in pairs)
        held, rest = list[Label](), list[Label]()
        for pair in order:
            if len(held) < unseen and attributes[pair.attribute] > 1 and objects[pair.object] > 1:
                attributes[pair.attribute] -= 1
                objects[pair.object] -= 1
                held.append(pair)
            else:
                rest.append(pair)
        needed_attributes, needed_objects = {pair.attribute for pair in held}, {pair.object for pair in held}
        needed_pairs = set()
        for pair in sorted(rest, key=lambda pair: pair.object not in needed_objects):
            if pair.attribute in needed_attributes or pair.object in needed_objects:
                needed_attributes.discard(pair.attribute)
                needed_objects.discard(pair.object)
                needed_pairs.add(pair)
        training = sorted(sorted(rest, key=lambda pair: pair not in needed_pairs)[: max(seen, len(needed_pairs))])
        if (len(held), -len(training)) > (len(best[0]), -len(best[1])):
            best = held, training
        if len(held) == unseen and len(needed_pairs) <= seen:
            break
    return best


def _why_not(manifest: Manifest) -> str:
    words = manifest.vocabulary
    return (
        f"No compositional split is possible for {manifest.name}: among its {len(words.labels)} pairs, none has both "
        "its attribute and its object in other pairs, so none can be held out and still be learned. "
        "All its photos are trained on."
    )


def split_in(name: str) -> str:
    """The split that a file's or a folder's name holds, as `instances_val2017` and `obj_train_data` do."""
    found = {split_named(word) for word in re.split(r"[\W\d_]+", name)} - {None, "real"}
    return split_named(name) or (str(*found) if len(found) == 1 else "")


def units(names: Sequence[str], *links: Sequence[str] | None) -> list[str]:
    """For each row, the least of the `names` that it is linked to. Rows that share a non-empty value are linked."""
    leader = {name: name for name in names}

    def find(name: str) -> str:
        while leader[name] != name:
            leader[name] = name = leader[leader[name]]
        return name

    for values in filter(None, links):
        first: dict[str, str] = {}
        for name, value in zip(names, values):
            least, other = sorted((find(name), find(first.setdefault(value, name) if value else name)))
            leader[other] = least
    return list(map(find, names))


def deal_folds(labels: Sequence[int], groups: Sequence[str], count: int) -> list[int]:
    """A fold for each row. Each class's groups are dealt round the folds in turn, and a group is never divided."""
    folds: dict[str, int] = {}
    for *_, group in sorted((label, xxhash.xxh3_64_intdigest(os.fsencode(g)), g) for label, g in zip(labels, groups)):
        folds.setdefault(group, len(folds) % count)
    return [folds[group] for group in groups]

"""Everything that can be wrong with a dataset, found without a model."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from pipeline.data.fingerprints import BLOCK, Fingerprints
from pipeline.data.images import Unreadable, load_image
from pipeline.data.manifest import OFF_MENU, SPLITS, Manifest, Problem
from pipeline.utils.errors import some


def find_problems(manifest: Manifest, prints: Fingerprints) -> list[Problem]:
    """All that shows in the labels and in `prints`, which must be fresh for the manifest's images."""
    problems = list(manifest.problems)
    readable = []
    for row, image in enumerate(manifest.images):
        if fault := prints[image].fault:
            kind = "missing" if fault == "no such file" else "unreadable"
            problems.append(Problem(kind, f"{manifest.where(row)}: {fault}."))
        else:
            readable.append(row)
    return [
        *problems,
        *_repeats(manifest, prints, readable),
        *_divided_groups(manifest),
        *_coverage(manifest, readable),
    ]


def summary_lines(manifest: Manifest, most: int) -> list[str]:
    """What was made of a dataset, in a few lines that name up to `most` classes."""
    splits = ", ".join(f"{n:,} {split}" for split in (*SPLITS, OFF_MENU) if (n := manifest.splits.count(split)))
    classes = [f"{name} ({count})" for name, count in manifest.photos_by_name().items()]
    lines = [*manifest.layout.splitlines(), f"{len(manifest):,} photos of {len(classes)} classes: {splits}."]
    if portions := manifest.portions:
        several, boxes = sum(len(own) > 1 for own in portions), sum(bool(each.box) for own in portions for each in own)
        lines.append(f"{several} show several dishes, and {portions.count([])} show none. There are {boxes} boxes.")
    return [*lines, f"Photos of each class: {some(classes, most)}."]


def decode_all(manifest: Manifest, prints: Fingerprints) -> None:
    """The slow part: decode every photo, since a truncated file has a sound header."""

    def attempt(image: str) -> None:
        try:
            load_image(image)
        except Unreadable as fault:
            prints.mark_unreadable(image, str(fault))

    images = [image for image in dict.fromkeys(manifest.images) if not prints[image].fault]
    with ThreadPoolExecutor(8) as pool, tqdm(desc="decoding", total=len(images), delay=2, leave=False) as bar:
        for start in range(0, len(images), BLOCK):
            bar.update(len(list(pool.map(attempt, images[start : start + BLOCK]))))


def _repeats(manifest: Manifest, prints: Fingerprints, rows: list[int]) -> Iterator[Problem]:
    first: dict[str, int] = {}
    for row in rows:
        if (other := first.setdefault(prints[manifest.images[row]].digest, row)) == row:
            continue
        both = f"{manifest.where(other)} and {manifest.where(row)} are the same image"
        if manifest.images[other] == manifest.images[row]:
            both = f"{manifest.where(row)} is listed twice" + (
                f" (first in row {manifest.lines[other]})" if manifest.lines else ""
            )
        labels, splits = (
            [" and ".join(sorted(map(str, manifest.shown(r)))) or OFF_MENU for r in (other, row)],
            (manifest.splits[other], manifest.splits[row]),
        )
        if labels[0] != labels[1]:
            yield Problem("conflict", f"{both}, labelled both '{labels[0]}' and '{labels[1]}'.")
        if splits[0] != splits[1]:
            yield Problem("leak", f"{both}, in both {splits[0]} and {splits[1]}.")
        elif labels[0] == labels[1]:
            yield Problem("duplicate", f"{both}; it counts twice.", note=True)


def _divided_groups(manifest: Manifest) -> Iterator[Problem]:
    splits: dict[str, set[str]] = {}
    for group, split in zip(manifest.groups or (), manifest.splits):
        splits.setdefault(group, set()).add(split)
    if divided := [group for group, found in splits.items() if group and len(found) > 1]:
        yield Problem("group", f"{len(divided)} groups have photos in more than one split: {some(divided, 20)}.", True)


def _coverage(manifest: Manifest, readable: list[int]) -> Iterator[Problem]:
    pictured = {(manifest.splits[row], label) for row in readable for label in manifest.shown(row)}
    seen = set(manifest.vocabulary.seen)
    if not seen:
        yield Problem("no-training", f"{manifest.name} has no train rows.")
    # Only a dataset that holds compositions out of training is measured by HM and AUC, and needs what those need.
    compositional = any(label.composed and label not in seen for label in manifest.vocabulary.labels)
    for split in SPLITS:
        pairs = manifest.labels_in(split)
        if empty := [pair for pair in pairs if (split, pair) not in pictured]:
            yield Problem("empty-pair", f"{len(empty)} {split} pairs have no readable image: {some(empty, 20)}.")
        for side, kind in enumerate(("attribute", "object")):
            if new := sorted({pair[side] for pair in pairs if pair.composed} - {pair[side] for pair in seen}):
                normal = " That is normal for the real-world test." if split == "real" else ""
                message = f"{len(new)} {kind}s in {split} never occur in training: {some(new, 20)}.{normal}"
                yield Problem(f"untrained-{kind}", message, note=split == "real")
        if unseen := [manifest.spelling(label) for label in pairs if not label.composed and label not in seen]:
            message = f"These dishes of {split} have no training photo, so go by their names: {some(unseen, 20)}."
            yield Problem("untrained-dish", message, note=True)
        if split in ("val", "test") and compositional:
            for kind, wanted in (("seen", True), ("unseen", False)):
                if not any((pair in seen) == wanted for pair in pairs):
                    yield Problem(f"no-{kind}", f"The {split} split has no {kind} pair, so it has no HM or AUC.")

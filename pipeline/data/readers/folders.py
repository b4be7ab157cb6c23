"""The user's own photos, in folders named <dish>/ or <attribute>/<object>/, perhaps under a folder for each split."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.data.manifest import Problem
from pipeline.data.readers.listing import Listing, Row
from pipeline.data.splitting import split_named
from pipeline.utils.errors import PipelineError, some

WRAPPER = re.compile(r"images?|imgs?|photos?|pictures?|pics|data|dataset|jpe?gs?|jpegimages|dcim", re.IGNORECASE)
BATCH = re.compile(
    r"(batch|upload|part|day|week|session|shoot|cam(era)?|chunk|export|import|(new )?folder|images?|photos?)(e?s)?"
    r"[\W_]*(\d[\W\d_]*|[\W_][a-z])|((19|20)\d\d[\W_]?[01]\d[\W_]?[0-3]\d|\d\d?[-_.]\d\d?[-_.]\d{4})(\D.*)?"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|new folder",
    re.IGNORECASE,
)
"""A folder that says when photos came, not what they show."""
Levels = tuple[str, ...]


def read_folders(root: Path, images: Sequence[str], layout: str) -> Listing:
    """`layout` is the setting `data.layout`."""
    folders = {image: Path(image).relative_to(root).parts[:-1] for image in images}
    splits, skipped = _splits(set(folders.values())), set[str]()
    placed = {levels: rest for levels, (_, rest) in splits.items()}
    labels = _labelling_levels(placed, layout, skipped)
    # A folder that holds both photos and folders of photos is a dish or an attribute, by where most of them are.
    depths = Counter((own[0], len(own) > 1) for levels in folders.values() if (own := labels.get(levels)))
    listing, left_out = Listing(""), list[str]()
    for image, levels in folders.items():
        split, own = splits.get(levels, ("", ()))[0], labels.get(levels)
        if not own:
            (listing.unlabelled if split == "test" else left_out).append(image)
        elif len(own) == 1 or layout == "dishes" or depths[own[0], False] > depths[own[0], True]:
            listing.rows.append(Row(image, ("", "", own[0]), split))
        else:
            listing.rows.append(Row(image, (own[0], own[1], ""), split))
    kinds = dict.fromkeys("<attribute>/<object>/" if row.written[0] else "<dish>/" for row in listing.rows)
    listing.layout = f"folders named {' and '.join(kinds)}" + ", with a folder for each split" * any(
        s for s, _ in splits.values()
    )
    listing.layout += f". These folders are no labels: {some(sorted(skipped))}" if skipped else ""
    if left_out:
        message = f"{len(left_out)} photos are in no folder of a dish or a split, so are left out: {some(left_out)}."
        listing.problems.append(Problem("unlabelled", message))
    return listing


def _splits(paths: set[Levels]) -> dict[Levels, tuple[str, Levels]]:
    """Each folder's split and its other levels. A folder beside those of the splits is left out.

    A dish that happens to be called "real" or "test" does not make the folders beside it splits.
    """
    for depth in range(max(map(len, paths))):
        names = {levels[depth] for levels in paths if len(levels) > depth}
        found = {name: split for name in names if (split := split_named(name))}
        if 2 * len(found) > len(names) or {"train", "test"} <= set(found.values()):
            return {
                levels: (
                    split,
                    tuple(name for name in levels if split_named(name) != split or name in levels[depth + 2 :]),
                )
                for levels in paths
                if len(levels) > depth and (split := found.get(levels[depth]))
            }
    return {levels: ("", levels) for levels in paths}


def _labelling_levels(paths: dict[Levels, Levels], layout: str, skipped: set[str]) -> dict[Levels, Levels]:
    """Each folder's levels, without those that only wrap the rest. Those are added to `skipped`."""
    kept = {path: tuple(n for n in levels if not WRAPPER.fullmatch(n)) for path, levels in paths.items()}
    if layout == "auto":
        undated = {path: tuple(n for n in levels if not BATCH.fullmatch(n)) for path, levels in kept.items()}
        if any(kept.values()) and not any(undated.values()):
            raise PipelineError(
                f"The folders {some(sorted({levels[0] for levels in kept.values() if levels}))} look like days or "
                "batches, not dishes. Give --dataset a label table, or if they are dishes, --set data.layout=dishes."
            )
        kept = undated
    for depth in reversed(range(max(map(len, kept.values())))) if layout != "compositions" else ():
        labelled = [levels for levels in kept.values() if levels]
        names = {levels[depth] if len(levels) > max(depth, 1) else None for levels in labelled}
        # The same name for every class, or one name with running numbers, tells no class from another.
        stems = {re.sub(r"\d+", "", name) if name else None for name in names}
        others = {re.sub(r"\d+", "", "/".join(levels[:depth] + levels[depth + 1 :])) for levels in labelled}
        if None not in names and (len(names) == 1 or (len(stems) == 1 and (len(others) > 1 or depth))):
            kept = {path: levels[:depth] + levels[depth + 1 :] for path, levels in kept.items()}
    skipped.update(name for path, levels in paths.items() for name in levels if name not in kept[path])
    return kept

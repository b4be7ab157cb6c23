"""The user's own label tables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.data.labels import Written
from pipeline.data.manifest import MAX_LABEL, MAX_PAIRS, BadRows, Problem, check_size
from pipeline.data.paths import Finder, fitting_root
from pipeline.data.sheet import read_rows
from pipeline.data.splitting import split_named
from pipeline.errors import PipelineError

WORDS = {"attribute": ("attribute", "attr", "attributes"), "object": ("object", "obj", "objects")}
NAME = ("name", "dish", "dish name", "label")
CLASS = ("label", "labels", "class", "class name", "dish", "dish name", "category", "choice", "class id", "name")
IMAGE = (
    "image, image path, images, path, file, filename, file name, photo, file path, filepath, image name, image id, "
    "img, img name"
).split(", ")
REQUIRED = {"image": IMAGE, "label": (*WORDS["object"], *CLASS)}
OPTIONAL = {
    **WORDS,
    "name": NAME,
    "class": CLASS,
    "split": ("split", "set"),
    "group": ("group", "group id"),
}


@dataclass
class Listing:
    """Photos with their labels as the user wrote them. An empty split means that none was given."""

    images: list[str] = field(default_factory=list)
    written: list[Written] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)


def read_tables(tables: Mapping[Path, str], root: Path | None) -> Listing:
    """`tables` gives the split that each table's name or folder implies. Paths are relative to `root` or the table."""
    listing = Listing(tables=list(tables))
    for path, split in tables.items():
        cells = _read_rows(path, split, listing)
        base = os.path.abspath(root or path.parent)
        # Tables that are named after splits often leave out the folder that each split's photos are in.
        for folder in (base, *([f"{base}/{path.stem}", f"{base}/images"] if split else [])):
            finder = Finder(folder)
            images = list(map(finder, cells))
            if finder.found:
                break
        else:
            if cells and (fitting := fitting_root(cells, base)):
                raise PipelineError(f"No photo of {path} is under {base}. They would fit --root {fitting}")
            images = images if folder == base else list(map(Finder(base), cells))
        listing.images += images
    if not listing.images:
        raise BadRows(listing.problems) if listing.problems else PipelineError(f"{path} has a header but no rows.")
    return listing


def _read_rows(path: Path, implied: str, listing: Listing) -> list[str]:
    """Add all but the images to `listing`, and return those as they are written."""
    present, rows = read_rows(path, REQUIRED, OPTIONAL, "image and label, or image, attribute and object,")
    composed, has_split = "attribute" in present and "object" in present, "split" in present
    if not composed and "class" not in present:
        raise PipelineError(
            f"{path} has a column of objects but none of attributes. For plain dishes, head it 'label'."
        )
    cells, attributes, objects = [], set(), set()
    for line, (image, _, attribute, object_, name, label, split, group) in rows:
        written = (attribute, object_, name) if composed else ("", "", label)
        split_is = split_named(split) if has_split else implied
        if not image:
            fault = "has no image"
        elif bool(written[0]) != bool(written[1]):
            fault = f"has no {'object' if written[0] else 'attribute'}"
        elif not any(written):
            fault = "has no attribute or object" if composed else "has no label"
        elif max(map(len, written)) > MAX_LABEL:
            fault = f"has a label of over {MAX_LABEL} characters"
        elif has_split and not split_is:
            fault = f"has the split {split!r}; write train, val, test or real, or remove the column"
        else:
            cells.append(image)
            listing.written.append(written)
            listing.splits.append(split_is or "")
            listing.groups.append(group)
            listing.lines.append(line)
            attributes.add(written[0])
            objects.add(written[1] or written[2])
            # This far past a limit, merging spellings cannot bring a table back under it.
            if len(objects) > 200_000 or len(attributes) * len(objects) > 100 * MAX_PAIRS:
                check_size(len(attributes) - ("" in attributes), len(objects), len(objects))
            continue
        listing.problems.append(Problem("bad-row", f"{path} row {line} {fault}."))
    return cells

"""Recognise how a folder is labelled, and account for every table and photo in it."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pipeline.config import Data
from pipeline.data.images import SUFFIXES, list_images
from pipeline.data.manifest import BadRows, Problem, spelling_key
from pipeline.data.readers.box_forms import read_drawn
from pipeline.data.readers.boxes import read_boxes
from pipeline.data.readers.labels import Listing, Row
from pipeline.data.readers.split_lists import yaml_root
from pipeline.data.readers.table import is_label_table, read_tables
from pipeline.data.readers.yolo import is_about_the_export, read_settings
from pipeline.data.splitting import split_named
from pipeline.utils.errors import PipelineError, first_line, some

TABLES = {".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".xls", ".ods", ".parquet"}
LABEL_FILES = TABLES | {".txt", ".xml", ".yaml", ".yml", ".names", ".labels"}
"""The endings of files that may hold labels."""

WRAPPER = re.compile(r"images?|imgs?|photos?|pictures?|pics|data|dataset|jpe?gs?|jpegimages|dcim", re.IGNORECASE)
BATCH = re.compile(
    r"(batch|upload|part|day|week|session|shoot|cam(era)?|chunk|export|import|(new )?folder|images?|photos?)(e?s)?"
    r"[\W_]*(\d[\W\d_]*|[\W_][a-z])|((19|20)\d\d[\W_]?[01]\d[\W_]?[0-3]\d|\d\d?[-_.]\d\d?[-_.]\d{4})(\D.*)?"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|new folder",
    re.IGNORECASE,
)
"""A folder that says when photos came, not what they show."""
SYNC_COPY = re.compile(
    r"[(\[].*(conflict|conflit|conflicto|conflitto|konflikt|冲突|競合).*[)\]]|[._-](sync-)?conflict[-_]\d",
    re.IGNORECASE,
)
SHARD, SIDECARS = re.compile(r"(shard|train|data|part)?[\W_]*\d+", re.IGNORECASE), (".txt", ".json", ".cls")
CAUSES = 5
Levels = tuple[str, ...]


def read_layout(path: Path, data: Data) -> tuple[Listing, list[Path]]:
    """The labels of a file or a folder, and all the files in that folder that may hold labels."""
    if path.is_file():
        listing, images, files = *_read_file(path, data), list[Path]()
    else:
        images, files = list_images(path), list(map(Path, list_images(path, LABEL_FILES)))
        listing = _read_folder(path, images, files, data)
    if not listing.rows and listing.tables and listing.problems:
        raise BadRows(sorted(listing.problems, key=lambda problem: problem.note))
    if not listing.rows:
        unread = f" These files are in none of those forms: {some(files)}." if files else ""
        unread += "".join(f"\n{cause}" for cause in islice(_causes(files, data), CAUSES))
        raise PipelineError(
            f"{path} holds no photo in folders named <dish>/ or <attribute>/<object>/, such as paella/1.jpg, no label "
            f"table with a header, and no boxes in YOLO, COCO, Pascal VOC, CVAT or LabelMe form.{unread}"
        )
    known = {*(row.image for row in listing.rows), *listing.unlabelled, *listing.mentioned}
    if listing.tables and (unlisted := sorted(set(images) - known)):
        listing.note("unlisted", f"{len(unlisted)} photos have no label there, so are left out: {some(unlisted)}.")
    return listing, [file for file in files if not is_about_the_export(file)]


def _causes(files: Sequence[Path], data: Data) -> Iterator[str]:
    """Why each table is no label table."""
    for table in (path for path in files if path.suffix.lower() in (".csv", ".tsv", ".jsonl")):
        try:
            read_tables({table: ""}, None, data.columns)
        except PipelineError as error:
            yield first_line(error)


def _read_file(path: Path, data: Data) -> tuple[Listing, list[str]]:
    """Its labels, and the photos that it might have labelled."""
    root = Path(data.root) if data.root else None
    if settings := read_settings([path]):
        root = root or yaml_root(path, settings[path])
        files = [path, *(Path(each) for each in list_images(root, {".txt"}))]
        return read_boxes(root, images := list_images(root), files, data) or Listing(""), images
    if read_drawn(path):  # Such a file often has a folder of its own, beside that of the photos.
        for folder in [root] if root else [path.parent, path.parent.parent / "images"]:
            if (images := list_images(folder)) and (listing := read_boxes(folder, images, [path], data)):
                return listing, images
        named = [os.path.abspath(path.parent / drawn.photo) for drawn in read_drawn(path)]
        if images := sorted(filter(os.path.isfile, named)):
            return read_boxes(
                Path(os.path.commonpath(list(map(os.path.dirname, images)))), images, [path], data
            ) or Listing(""), images
        raise PipelineError(f"No photo of {path} is under {root or path.parent}. Name their folder with --root.")
    listing = read_tables({path: ""}, root, data.columns)
    folders = sorted(filter(os.path.isdir, {os.path.dirname(row.image) for row in listing.rows}))
    beside = (each for folder in folders for each in sorted(Path(folder).iterdir()))
    return listing, [str(each) for each in beside if each.suffix.lower() in SUFFIXES and each.name[0] != "."]


def _read_folder(root: Path, images: list[str], files: list[Path], data: Data) -> Listing:
    if data.layout in ("dishes", "compositions"):
        return read_folders(root, images, data.layout) if images else Listing("")
    if (boxes := read_boxes(root, images, files, data)) or data.layout != "auto":
        return boxes or Listing("")
    tables = {
        path: _split_of(path, root) for path in files if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".json")
    }
    base = Path(data.root) if data.root else None
    columns = data.columns
    usual = [path for path in tables if path.stem.lower() in ("metadata", "_classes") and is_label_table(path, columns)]
    if usual := [path for path in usual if path.parent == root][:1] or usual:
        return read_tables({path: tables[path] for path in usual}, base, columns)
    by_split = [path for path in tables if split_named(path.stem) and path.suffix.lower() != ".json"]
    if any(is_label_table(path, columns) for path in by_split):
        return read_tables({path: tables[path] for path in by_split}, base, columns)
    if not (others := {path: split for path, split in tables.items() if _readable_labels(path, data)}):
        return read_folders(root, images, "auto") if images and not columns else Listing("")
    listing = read_tables(others, base, columns)
    return listing if columns and len(others) == 1 else _table_or_folders(root, images, list(others), listing)


def _split_of(table: Path, root: Path) -> str:
    return next(filter(None, map(split_named, reversed(table.relative_to(root).with_suffix("").parts))), "")


def _readable_labels(table: Path, data: Data) -> bool:
    with suppress(PipelineError):  # It may be any file of the user's. It is listed as not used.
        return is_label_table(table, data.columns)
    return False


def _table_or_folders(root: Path, images: Sequence[str], tables: Sequence[Path], listing: Listing) -> Listing:
    """Tables of any other name give the labels, unless the folders say the same. If the two half agree, it stops."""
    names = {image: set(map(spelling_key, Path(image).relative_to(root).parts[:-1])) for image in images}
    agreeing = [
        bool(names[row.image] & set(map(spelling_key, row.written))) for row in listing.rows if row.image in names
    ]
    if all(agreeing) and not (agreeing and any(row.split or row.group for row in listing.rows)):
        return read_folders(root, images, "auto")
    if (
        len({path.parent for path in tables}) < len(tables)
        or (any(agreeing) and not all(agreeing))
        or 2 * len(agreeing) < len(images)
    ):
        raise PipelineError(
            f"{root} is labelled in more than one way: by {some(tables)}, and perhaps by its folders. Give --dataset "
            "the table that is meant, or for the folders --set data.layout=dishes (or compositions)."
        )
    return listing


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
    if layout == "auto":
        _refuse_doubtful(root, listing.rows)
    kinds = dict.fromkeys("<attribute>/<object>/" if row.written[0] else "<dish>/" for row in listing.rows)
    listing.layout = f"folders named {' and '.join(kinds)}"
    listing.layout += ", with a folder for each split" if any(split for split, _ in splits.values()) else ""
    listing.layout += f". These folders are no labels: {some(sorted(skipped))}" if skipped else ""
    if left_out:
        message = f"{len(left_out)} photos are in no folder of a dish or a split, so are left out: {some(left_out)}."
        listing.problems.append(Problem("unlabelled", message))
    return listing


def _refuse_doubtful(root: Path, rows: Sequence[Row]) -> None:
    """Where the folders can be read in two ways, name both."""
    written, way_out = {row.written for row in rows}, "If the folders are the dishes, --set data.layout=dishes."
    if copies := sorted({name for each in written for name in each if SYNC_COPY.search(name)}):
        raise PipelineError(
            f"{some(map(repr, copies))} in {root} may be a dish, or a copy that a sync program made. "
            f"Move its photos to their own folder. {way_out}"
        )
    plain, composed = {name for *_, name in written if name}, {each[:2] for each in written if each[0]}
    objects = Counter(object_ for _, object_ in composed)
    if odd := sorted(
        f"{a}/{o}" for a, o in composed if (a in plain and objects[o] == 1) or not re.search(r"[^\W\d_]", o)
    ):
        raise PipelineError(
            f"The folders {some(odd)} in {root} may be an attribute and its object, or a dish with subfolders. "
            "Say which with --set data.layout=compositions or data.layout=dishes."
        )
    described = (any(os.path.isfile(os.path.splitext(row.image)[0] + end) for end in SIDECARS) for row in rows)
    if plain and all(SHARD.fullmatch(name) for name in plain) and 2 * sum(described) > len(rows):
        raise PipelineError(
            f"The labels of {root} seem to be in the files beside its photos, and {some(sorted(plain), 3)} to be "
            f"shards. Give --dataset a label table. {way_out}"
        )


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
    # The same name for every class tells no class from another. Nor then does one name with running numbers.
    for numbered in (False, True) if layout != "compositions" else ():
        for depth in reversed(range(max(map(len, kept.values())))):
            labelled = [levels for levels in kept.values() if levels]
            names = {levels[depth] if len(levels) > max(depth, 1) else None for levels in labelled}
            stems = {re.sub(r"\d+", "", name) if name else None for name in names}
            others = {re.sub(r"\d+", "", "/".join(levels[:depth] + levels[depth + 1 :])) for levels in labelled}
            running = numbered and len(stems) == 1 and (len(others) > 1 or depth)
            if None not in names and (len(names) == 1 or running):
                kept = {path: levels[:depth] + levels[depth + 1 :] for path, levels in kept.items()}
    skipped.update(name for path, levels in paths.items() for name in levels if name not in kept[path])
    return kept

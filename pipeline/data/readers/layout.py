"""Recognise how a folder is labelled, and account for every table and photo in it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.config import Data
from pipeline.data.images import SUFFIXES, list_images
from pipeline.data.manifest import spelling_key
from pipeline.data.readers.boxes import read_boxes
from pipeline.data.readers.folders import read_folders
from pipeline.data.readers.listing import Listing
from pipeline.data.readers.table import is_label_table, read_tables
from pipeline.data.splitting import split_named
from pipeline.utils.errors import PipelineError, some

TABLES = {".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".xls", ".ods", ".parquet"}
LABEL_FILES = TABLES | {".txt", ".xml", ".yaml", ".yml", ".names", ".labels"}
"""The endings of files that may hold labels."""


def read_layout(path: Path, data: Data) -> tuple[Listing, list[Path]]:
    """The labels of a table or a folder, and the tables in that folder."""
    root = Path(data.root) if data.root else None
    if path.is_file():
        listing, files = read_tables({path: ""}, root), []
        folders = {os.path.dirname(row.image) for row in listing.rows}
        images = [
            str(each)
            for f in sorted(folders)
            if os.path.isdir(f)
            for each in sorted(Path(f).iterdir())
            if each.suffix.lower() in SUFFIXES and each.name[0] != "."
        ]
    else:
        images, files = list_images(path), list(map(Path, list_images(path, LABEL_FILES)))
        listing = _read_folder(path, images, files, data)
    if not listing.rows:
        raise PipelineError(
            f"{path} holds no photo in folders named <dish>/ or <attribute>/<object>/, such as paella/1.jpg, and no "
            "label table or boxes that could be read."
        )
    if listing.tables and (
        unlisted := sorted(set(images) - {row.image for row in listing.rows} - set(listing.unlabelled))
    ):
        listing.note("unlisted", f"{len(unlisted)} photos have no label there, so are left out: {some(unlisted)}.")
    return listing, [file for file in files if file.suffix.lower() in TABLES]


def _read_folder(root: Path, images: list[str], files: list[Path], data: Data) -> Listing:
    if data.layout != "auto":
        return read_folders(root, images, data.layout) if images else Listing("")
    if boxes := read_boxes(root, images, files, data.classes):
        return boxes
    tables = {
        path: _split_of(path, root) for path in files if path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".json")
    }
    base = Path(data.root) if data.root else None
    usual = [path for path in tables if path.stem.lower() in ("metadata", "_classes") and is_label_table(path)]
    if usual := [path for path in usual if path.parent == root][:1] or usual:
        return read_tables({path: tables[path] for path in usual}, base)
    by_split = [path for path in tables if split_named(path.stem) and path.suffix.lower() != ".json"]
    if any(map(is_label_table, by_split)):
        return read_tables({path: tables[path] for path in by_split}, base)
    if not (others := list(filter(_readable_labels, tables))):
        return read_folders(root, images, "auto") if images else Listing("")
    return _table_or_folders(root, images, {path: tables[path] for path in others}, base)


def _split_of(table: Path, root: Path) -> str:
    return next(filter(None, map(split_named, reversed(table.relative_to(root).with_suffix("").parts))), "")


def _readable_labels(table: Path) -> bool:
    with suppress(PipelineError):  # It may be any file of the user's. It is listed as not used.
        return is_label_table(table)
    return False


def _table_or_folders(root: Path, images: Sequence[str], tables: dict[Path, str], base: Path | None) -> Listing:
    """Tables of any other name give the labels, unless the folders say the same. If the two half agree, it stops."""
    listing = read_tables(tables, base)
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

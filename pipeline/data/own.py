"""The user's own dataset, from a table or from folders."""

import os
from dataclasses import replace
from pathlib import Path

from pipeline.config import Data
from pipeline.data import folders
from pipeline.data.class_names import find_class_names, is_number, read_class_names
from pipeline.data.dishes import read_compositions
from pipeline.data.labels import Written, labelled
from pipeline.data.manifest import Draw, Manifest, Problem
from pipeline.data.table import Listing, read_tables
from pipeline.errors import PipelineError


def read_own(path: Path, data: Data) -> Manifest:
    root = Path(data.root) if data.root else None
    tables = {path: ""} if path.is_file() else folders.tables_in(path)
    listing = read_tables(tables, root) if tables else folders.read_folder(path)
    folder = path.parent if path.is_file() else path
    table, lines = (str(*tables), listing.lines) if len(tables) == 1 else (None, None)
    splits, groups = [split or "train" for split in listing.splits], listing.groups if any(listing.groups) else None
    name = path.stem if path.is_file() else path.name
    written = _described(listing, folder, data)
    manifest = Manifest(name, listing.images, [], splits, table, lines, problems=listing.problems, groups=groups)
    manifest = labelled(manifest, written)
    if any(listing.splits) or data.split == "none" or not all(label.composed for label in manifest.spellings):
        return manifest
    return replace(manifest, draw=Draw(os.path.abspath((tables and root) or folder)))


def _described(listing: Listing, folder: Path, data: Data) -> list[Written]:
    """The labels, with names in place of numbers and with any compositions that a separate table gives."""
    plain = {name for attribute, _, name in set(listing.written) if not attribute}
    names = {name: name for name in plain}
    if data.classes and not plain:
        raise PipelineError("--classes names the labels of plain dishes, and this dataset has only compositions.")
    if plain and (data.classes or all(map(is_number, plain))):
        if file := Path(data.classes) if data.classes else find_class_names(folder, listing.tables):
            names = read_class_names(file, plain)
        else:
            message = "The labels are numbers, which say nothing of how a dish looks. Name them with --classes FILE."
            listing.problems.append(Problem("numeric-labels", message, note=True))
    pairs = read_compositions(Path(data.compositions), list(names.values())) if data.compositions and plain else {}
    described = {("", "", label): (*pairs.get(name, ("", ""))[:2], name) for label, name in names.items()}
    return [described.get(row, row) for row in listing.written] if plain else listing.written

"""The user's own label tables."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from pipeline.data.images import walk
from pipeline.data.manifest import MAX_PAIRS, BadRows, Problem, check_size, spelling_key
from pipeline.data.readers.labels import NOTHING, Listing, Row
from pipeline.data.readers.paths import Resolver, fitting_root
from pipeline.data.readers.sheet import Columns, NoHeader, as_text, heading, labels_in, place_of, read_grid, read_rows
from pipeline.data.splitting import split_named
from pipeline.utils.errors import PipelineError, some

WORDS = {"attribute": ("attribute", "attr", "attributes"), "object": ("object", "obj", "objects")}
NAME = ("name", "dish", "dish name", "label")
CLASS = (
    "label, labels, class, class name, dish, dish name, dishes, category, choice, ground truth, ground truth label, "
    "class id, name"
).split(", ")
IMAGE = (
    "image, image path, images, path, file, filename, file name, photo, file path, filepath, image name, image id, "
    "img, img name"
).split(", ")
REQUIRED = {"image": IMAGE, "label": (*WORDS["object"], *CLASS)}
PLACING = {"split": ("split", "set"), "group": ("group", "group id")}
OPTIONAL = {**WORDS, "name": NAME, "class": CLASS, "labels": ("labels", "dishes"), **PLACING}
GUESSES = {key: (key,) for key in ("image", "rank", "probability", "attribute", "object", "name")}
"""The columns of `predict --csv`."""
BOOKKEEPING = ("", "id", "annotation id", "annotator", "created at", "updated at", "lead time", "width", "height")
"""The columns that tools add, and that hold no label."""
PORTION = re.compile(r"(dish|label|class|item|food) ?\d*")
FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
Named = Mapping[Any, str]
"""The setting `data.columns`."""
Cells = Iterator[tuple[int, str, list[tuple[str, str, str]], str | None, str]]
"""For each row: its line, its image, what it shows, its split if the table has such a column, and its group."""


def is_label_table(path: Path, named: Named) -> bool:
    with suppress(NoHeader):
        return any(shown for _, _, shown, *_ in _cells(path, "", Listing(""), named))
    return False


def read_tables(tables: Mapping[Path, str], root: Path | None, named: Named) -> Listing:
    """`tables` gives the split that each table's name or folder implies. Paths are relative to `root` or the table."""
    listing = Listing("a label table" if len(tables) == 1 else "label tables", tables=list(tables))
    for path, implied in tables.items():
        rows, unlabelled = _read(path, implied, listing, named)
        find, base = _resolver(path, [row.image for row in rows] + unlabelled, root, implied)
        rows = [row._replace(image=find(row.image)) for row in rows]
        listing.rows += rows if any(row.split for row in rows) else _split_by_folder(rows, base)
        listing.unlabelled += map(find, unlabelled)
    if not listing.rows:
        raise BadRows(listing.problems) if listing.problems else PipelineError(f"{path} has a header but no rows.")
    return listing


def _resolver(table: Path, cells: list[str], root: Path | None, split: str) -> tuple[Resolver, str]:
    """A table often leaves out the folder that its photos are in."""
    base = os.path.abspath(root or table.parent)
    inside = [
        name for name in next(walk(base), ("", [], []))[1] if name in ("images", "data") or split_named(name) == split
    ]
    for folder in (base, *(f"{base}/{name}" for name in sorted(inside, key=lambda name: not split_named(name)))):
        if any(map(os.path.isfile, map(resolver := Resolver(folder), cells))):
            return resolver, base
    if cells and (fitting := fitting_root(cells, base)):
        with suppress(NoHeader):  # `predict` wrote its paths from where it ran.
            read_grid(table, GUESSES)
            return Resolver(fitting), base
        raise PipelineError(f"No photo of {table} is under {base}. They would fit --root {fitting}")
    if cells and all(re.match(r"[A-Za-z]:[\\/]|[\\/]", cell) and not os.path.exists(cell) for cell in cells):
        raise PipelineError(
            f"The paths in {table}, such as {cells[0][:200]}, seem to be another machine's: none is here. "
            "Write them from the table's own folder, or from --root."
        )
    return Resolver(base), base


def _split_by_folder(rows: list[Row], base: str) -> list[Row]:
    """A table without splits takes them from its photos' folders, if all are in one and training is among them."""
    splits = []
    for row in rows:
        folders = (name for name in os.path.dirname(row.image).removeprefix(base).split("/") if name not in row.written)
        if not (split := next(filter(None, map(split_named, folders)), None)):
            return rows
        splits.append(split)
    return [row._replace(split=split) for row, split in zip(rows, splits)] if {"train"} < set(splits) else rows


def _read(path: Path, implied: str, listing: Listing, named: Named) -> tuple[list[Row], list[str]]:
    """The rows with their images as written, and the test's images that have no label."""
    rows, unlabelled, attributes, objects = [], [], set(), set()
    for line, image, shown, cell, group in _cells(path, implied, listing, named):
        split = implied if cell is None else split_named(cell)
        if not image:
            fault = "has no image"
        elif split is None:
            fault = f"has the split {cell!r}; write train, val, test or real, or remove the column"
        elif shown and bool(shown[0][0]) != bool(shown[0][1]):
            fault = f"has no {'object' if shown[0][0] else 'attribute'}"
        elif shown:
            rows += [Row(image, written, split, group, line) for written in shown]
            attributes.add(shown[0][0])
            objects.add(shown[0][1] or shown[0][2])
            # This far past a limit, merging spellings cannot bring a table back under it.
            if len(objects) > 200_000 or len(attributes) * len(objects) > 100 * MAX_PAIRS:
                check_size(len(attributes) - ("" in attributes), len(objects), len(objects))
            continue
        elif "test" in (split, *map(split_named, Path(image).parts[:-1])):
            unlabelled.append(image)
            continue
        else:
            fault = "has no label"
        listing.problems.append(Problem("bad-row", f"{path} row {line} {fault}."))
    return rows, unlabelled


def _cells(path: Path, implied: str, listing: Listing, named: Named) -> Cells:
    for read in (_guesses(path, listing), _column_for_each(path, implied, listing)) if not named else ():
        with suppress(NoHeader):
            yield from read
            return
    required, optional = _with_names(named)
    wording = (
        ", ".join(named.values()) + ","
        if named
        else "image and label, or image, attribute and object (data.columns names others),"
    )
    present, rows = read_rows(path, required, optional, wording)
    written = read_grid(path, required)[0]
    headings = list(map(heading, written))
    if absent := [name for name in named.values() if heading(name) not in headings]:
        raise NoHeader(f"data.columns names {some(absent)}, and the columns of {path} are {some(written, 20)}.")
    used = (required["image"], *(optional[key] for key in _used(present)))
    _note_unused(path, written, [place_of(path, headings, names) for names in used], listing)
    joined: dict[str, int] = {}
    composed = "attribute" in present and "object" in present
    if not composed and "class" not in present:
        raise PipelineError(
            f"{path} has a column of objects but none of attributes. For plain dishes, head it 'label'."
        )
    for line, (image, _, attribute, object_, name, label, labels, split, group) in rows:
        names = [] if composed else _names(label, joined=label == labels)
        listing.several |= len(names) > 1
        joined |= dict.fromkeys(names if label == labels else (), line)
        shown = (
            [(attribute, object_, name)]
            if composed and (attribute or object_ or name)
            else [("", "", n) for n in names]
        )
        is_test = "test" in (implied, split_named(split))
        if "labels" in present and not (composed or shown or is_test):
            shown = [NOTHING]
        yield line, image, shown, split if "split" in present else None, group
    _refuse_joined(path, joined, listing)


def _with_names(named: Named) -> tuple[Columns, Columns]:
    """The required and the optional columns. One that the user has named is not looked for under any other heading."""
    given = {"class" if key == "label" else key: [heading(name)] for key, name in named.items()}
    taken = {name for names in given.values() for name in names}
    optional = {key: given.get(key, [name for name in names if name not in taken]) for key, names in OPTIONAL.items()}
    if "class" in given:
        optional |= {key: [] for key in WORDS if key not in given}
        optional["labels"] = [name for name in OPTIONAL["labels"] if name in given["class"]]
    return {"image": given.get("image", IMAGE), "label": [*optional["object"], *optional["class"]]}, optional


def _used(present: Sequence[str]) -> list[str]:
    composed = "attribute" in present and "object" in present
    return [key for key in ((*WORDS, "name", *PLACING) if composed else ("class", *PLACING)) if key in present]


def _note_unused(path: Path, written: Sequence[str], used: Sequence[int | None], listing: Listing) -> None:
    if unused := [name for i, name in enumerate(written) if i not in used and heading(name) not in BOOKKEEPING]:
        listing.note("unused-column", f"These columns of {path} were not used: {some(unused, 20)}.")


def _refuse_joined(path: Path, lines: Mapping[str, int], listing: Listing) -> None:
    """In a column of lists, "rice soup" beside "rice" and "soup" is one dish or two. `lines` has a row of each."""
    keys = set(map(spelling_key, lines))

    def is_joined(name: str) -> bool:
        by_marks, by_spaces = (re.split(marks, name) for marks in (r"\s*[,;+/]\s*", r"\s+"))
        return any(len(parts) > 1 and set(map(spelling_key, parts)) <= keys for parts in (by_marks, by_spaces))

    if joined := list(filter(is_joined, lines)):
        message = (
            f"{path} row {lines[joined[0]]} and others may each be one dish or several: {some(map(repr, joined))}. "
            "Join several dishes with a bar, as in rice|soup. If each is one dish, head the column 'label'."
        )
        several = len(joined) > 1
        listing.problems.append(Problem("bad-row" if several else "joined", message, note=not several))


def _names(cell: str, joined: bool) -> list[str]:
    """One label, or several: as a labelling tool's JSON, or joined by bars in a column that is headed so."""
    if cell.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return labels_in(json.loads(cell if '"' in cell else cell.replace("'", '"')))
    return [name.strip() for name in (cell.split("|") if joined else [cell]) if name.strip()]


def _column_for_each(path: Path, implied: str, listing: Listing) -> Cells:
    """A column for each portion, as `dish` and `dish 2`, or one of 0 and 1 for each dish, as Roboflow writes them.

    A test's table may have neither.
    """
    written, grid = read_grid(path, {"image": IMAGE})
    headings, rows = list(map(heading, written)), list(grid)
    image, split, group = (place_of(path, headings, names) for names in (IMAGE, *PLACING.values()))
    others = [i for i, name in enumerate(headings) if i not in (image, split, group) and name not in BOOKKEEPING]
    flags = [i for i in others if 2 * sum(cells[i].lower() in FLAGS for _, cells in rows) > len(rows)]
    portions = [i for i in others if PORTION.fullmatch(headings[i]) and not (i in flags and _has_flag(rows, i))]
    labelling = [i for i in others if headings[i] in REQUIRED["label"] and i not in flags]
    if len(portions) > 1 and any(headings[i][-1].isdigit() for i in portions):
        used, listing.several = portions, True
    elif len(used := [i for i in flags if _has_flag(rows, i) or not labelling]) > 1 and _flags_label(
        path, written, rows, used, labelling
    ):
        portions = []
    elif implied == "test" and not set(headings) & set(REQUIRED["label"]):
        used = []
    else:
        raise NoHeader
    _note_unused(path, written, [image, split, group, *used], listing)
    for line, cells in rows:
        if stray := next((written[i] for i in used if not portions and cells[i].lower() not in FLAGS), None):
            raise PipelineError(f"{path} row {line} should have 0 or 1 under {stray!r}.")
        names = [
            cells[i] if portions else written[i] for i in used if (cells[i] if portions else FLAGS[cells[i].lower()])
        ]
        listing.several |= len(names) > 1
        shown = [("", "", name) for name in names] or ([NOTHING] if used else [])
        yield (
            line,
            cells[image or 0],
            shown,
            None if split is None else cells[split],
            "" if group is None else cells[group],
        )


def _has_flag(rows: Sequence[tuple[int, list[str]]], column: int) -> bool:
    return any(cells[column] and cells[column].lower() in FLAGS for _, cells in rows)


def _flags_label(
    path: Path, written: list[str], rows: Sequence[tuple[int, list[str]]], flags: list[int], labelling: list[int]
) -> bool:
    """Whether the columns of 0 and 1 give the dishes. Beside a column of dishes, they say such things as "vegan".

    A column `name` holds dishes if it decides the flags. If no name comes twice, only a row with no flag leaves doubt.
    """
    if [heading(written[i]) for i in labelling] != ["name"]:
        return not labelling
    seen = {(cells[labelling[0]], *(FLAGS.get(cells[i].lower()) for i in flags)) for _, cells in rows}
    names = {name for name, *_ in seen}
    if len(names) == len(rows) and not all(any(own) for _, *own in seen):
        raise PipelineError(
            f"The dishes of {path} may be in its column {written[labelling[0]]!r}, or in its columns of 0 and 1. "
            "Head that column 'label' if it holds them, and otherwise give it another heading."
        )
    return len(names) == len(rows) or len(seen) > len(names)


def _guesses(path: Path, listing: Listing) -> Cells:
    """What `predict --csv` printed, with its mistakes edited. Each photo's first row counts."""
    present, read = read_rows(path, GUESSES, {"box": ("box",)})
    rows = [(line, list(map(as_text, cells[:-1]))) for line, cells in read]
    if "box" in present:
        listing.layout, listing.several = "the trays of `predict --csv`, without their boxes", True
        yield from ((line, cells[0], [("", "", cells[-1])], None, "") for line, cells in rows if cells[-1])
        return
    rows = sorted((row for row in rows if any(row[1][3:])), key=lambda row: (row[1][0], row[1][1].zfill(9)))
    named, edited = _usual_names([cells for _, cells in rows]), []
    for image, own in groupby(rows, key=lambda row: row[1][0]):
        (line, (*_, attribute, object_, name)), *others = own
        if (usual := named.get((attribute, object_))) and spelling_key(usual) == spelling_key(name):
            yield line, image, [(attribute, object_ if attribute else "", name)], None, ""
            continue
        # The words and the name disagree, so one was edited. A first guess never stands among the others too.
        unedited = set(named.values()) - {cells[-1] for _, cells in others}
        by_words = object_ and (not name or (name in unedited and usual not in unedited))
        edited.append(line)
        if by_words and attribute:
            yield line, image, [(attribute, object_, usual or "")], None, ""
        else:
            yield line, image, [("", "", (usual or object_) if by_words else name)], None, ""
    listing.layout = "the answers of `predict --csv`, of which each photo's first counts"
    if edited:
        listing.note("edited", f"{path} was edited in the rows {some(sorted(edited), 20)}. Only `name` need be.")


def _usual_names(rows: Sequence[Sequence[str]]) -> dict[tuple[str, str], str]:
    """The name that `predict` gave each dish: a plain one's object, or a composition's commonest."""
    uses = Counter((attribute, object_, name) for *_, attribute, object_, name in rows if name)
    fitting = (use for use, _ in uses.most_common()[::-1] if use[0] or spelling_key(use[1]) == spelling_key(use[2]))
    return {(attribute, object_): name for attribute, object_, name in fitting}

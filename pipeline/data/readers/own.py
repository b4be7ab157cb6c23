"""The user's own dataset, from tables and folders."""

import heapq
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.config import Data
from pipeline.data.corrections import holds_stored_photos, is_services, read_corrections
from pipeline.data.images import list_images
from pipeline.data.manifest import MAX_LABEL, BadRows, Draw, Manifest, Problem, misread_utf_8, spelling_key
from pipeline.data.readers.class_names import find_class_names, is_number, read_class_names, read_compositions
from pipeline.data.readers.labels import NOTHING, Listing, Row, labelled
from pipeline.data.readers.layout import LABEL_FILES, read_layout
from pipeline.data.sameness import Thumbnails
from pipeline.utils.errors import PipelineError, some

NO_LABEL = {"unlabeled", "unlabelled", "no label"}
NO_TEST_LABEL = {"unknown", "?", "-1", "-", "none", "null", "nan", "n/a", "test", "all"}
"""What stands in for a label, if only test photos have it."""
NOT_UTF_8 = re.compile("[\udc80-\udcff]")
ARCHIVE = re.compile(r"\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar)$", re.IGNORECASE)
SEVERAL_FROM = 0.1
"""If this share of a table's photos have rows of different dishes, they are trays. Fewer are taken for mistakes."""


def read_own(path: Path, data: Data) -> Manifest:
    """The photos of `data.also` follow as corrections, the latest last. `without_overruled` then applies them."""
    listing = _read(path, data, alone=not data.also)
    table = str(*listing.tables) if len(listing.tables) == 1 and not data.also and listing.rows[0].line else None
    paths = [Path(each) for each in data.also if not os.path.isdir(each) or list_images(each)]
    for later in _read_later(paths, Data(classes=data.classes, class_columns=data.class_columns)):
        again = {row.image for row in later.rows}
        listing.rows = [row for row in listing.rows if row.image not in again]
        listing.rows += [row._replace(corrected=True) for row in later.rows]
        listing.problems += later.problems
        listing.layout, listing.several = f"{listing.layout}\n{later.layout}", listing.several or later.several
    manifest = labelled(path.stem if path.is_file() else path.name, listing, table)
    manifest = replace(manifest, groups=_usable_groups(manifest))
    if any(row.split for row in listing.rows) or data.split == "none" or manifest.portions:
        return manifest
    base = (listing.tables and data.root) or (path.parent if path.is_file() else path)
    composed = all(label.composed for label in manifest.vocabulary.labels)
    return replace(manifest, draw=Draw(os.path.abspath(base))) if composed else manifest


def without_overruled(manifest: Manifest, digests: Sequence[str], thumbnails: Thumbnails) -> Manifest:
    """Without the rows that a later correction overrules: those of its very file, and copies that disagree with it."""
    rows_of, overruled = defaultdict[str, list[int]](list), set[int]()
    for row, digest in enumerate(digests):
        rows_of[digest].append(row)
    for row in reversed(manifest.corrections):
        if digests[row] and row not in overruled:
            earlier = (other for copy in thumbnails.copies_of(digests[row]) for other in rows_of[copy] if other < row)
            overruled.update(
                other
                for other in earlier
                if digests[other] == digests[row] or manifest.counts(other) != manifest.counts(row)
            )
    if not overruled:
        return manifest
    images = [manifest.images[row] for row in sorted(overruled)]
    message = f"{len(images)} photos are given again, and the later label counts: {some(images, 3)}."
    kept = manifest.keep([row for row in range(len(manifest)) if row not in overruled])
    return kept.noting(Problem("corrected", message, note=True))


def _read_later(paths: Sequence[Path], data: Data) -> list[Listing]:
    """In the order given, but the service's folders last and as one, in which each keeps its own order."""
    stored = [path for path in paths if _is_services(path)]
    listings = [_read(path, data, alone=False) for path in paths if path not in stored]
    if stored:
        parts = [_read(path, data, alone=False) for path in stored]
        rows = list(heapq.merge(*(part.rows for part in parts), key=lambda row: row.note.last_saved if row.note else 0))
        problems = [problem for part in parts for problem in part.problems]
        layout, several = "\n".join(part.layout for part in parts), any(part.several for part in parts)
        listings.append(Listing(layout, rows, problems, several=several))
    return listings


def _is_services(path: Path) -> bool:
    """Whether it is a folder that the service has written to. One without notes must have no other labels."""
    return is_services(path) or (holds_stored_photos(path) and not list_images(path, LABEL_FILES))


def _read(path: Path, data: Data, alone: bool) -> Listing:
    """Unless it is read `alone`, `data.classes` may be meant for the other folders."""
    if not (path.is_dir() or path.is_file()):
        raise PipelineError(f"The dataset {path} is not a file or a folder.")
    if path.is_file() and ARCHIVE.search(path.name):
        raise PipelineError(f"{path} is an archive. Unpack it, and name the folder.")
    if _is_services(path):
        _check_names(listing := read_corrections(path))
        return listing
    listing, tables = read_layout(path, data)
    read_from, folder = list(listing.tables), path.parent if path.is_file() else path
    _leave_out_unlabelled(listing)
    used = [*read_from, *_describe(listing, folder, data, alone)]
    _check_names(listing)
    dishes = Counter(
        image for image, _ in {(row.image, spelling_key(row.written[2])) for row in listing.rows if row.line}
    )
    if not any(row.written[0] for row in listing.rows):
        listing.several |= sum(count > 1 for count in dishes.values()) >= max(1, SEVERAL_FROM * len(dishes))
    if not listing.several and (empty := [row for row in listing.rows if row.written == NOTHING]):
        listing.problems += [Problem("bad-row", f"{read_from[0]} row {row.line} has no label.") for row in empty]
        listing.rows = [row for row in listing.rows if row.written != NOTHING]
    if not listing.rows:
        raise BadRows(listing.problems)
    listing.layout = f"{path}: {listing.layout}." + (f" Used: {some(used, 4)}." if used else "")
    if ignored := sorted(set(tables) - set(used)):
        listing.note("unused-table", f"These files may hold labels, and were not used: {some(ignored, 10)}.")
    return listing


def _leave_out_unlabelled(listing: Listing) -> None:
    elsewhere = {row.written for row in listing.rows if row.split != "test"}

    def is_placeholder(row: Row) -> bool:
        name, only_tested = spelling_key(row.written[2]), row.split == "test" and row.written not in elsewhere
        return name in NO_LABEL or (
            only_tested and (name in NO_TEST_LABEL or (row.written == NOTHING and not listing.several))
        )

    placeholders = {
        row.written for row in {(r.written, r.split): r for r in listing.rows}.values() if is_placeholder(row)
    }
    listing.unlabelled += [row.image for row in listing.rows if row.written in placeholders]
    listing.rows = [row for row in listing.rows if row.written not in placeholders]
    if images := listing.unlabelled:
        listing.note(
            "no-label",
            f"{len(images)} photos have no label, so are left out: {some(images, 3)}. `pipeline predict` names them.",
        )


def _describe(listing: Listing, folder: Path, data: Data, alone: bool) -> list[Path]:
    """Put names in place of numbers, and add any compositions that a separate table gives. Returns the files used."""
    plain = {name for attribute, _, name in {row.written for row in listing.rows} if name and not attribute}
    names, used = {name: name for name in plain}, []
    if data.classes and alone and not plain:
        raise PipelineError("--classes names the labels of plain dishes, and this dataset has only compositions.")
    asked = data.classes and alone and not any(row.box for row in listing.rows)
    if plain and not listing.named and (asked or all(map(is_number, plain))):
        if file := Path(data.classes) if data.classes else find_class_names(folder, listing.tables):
            names, used = read_class_names(file, plain, data.class_columns or ()), [file]
        else:
            listing.note(
                "numeric-labels",
                "The labels are numbers, which say nothing of how a dish looks. Name them with --classes FILE.",
            )
    pairs = read_compositions(Path(data.compositions), list(names.values())) if data.compositions and plain else {}
    if described := {
        ("", "", label): (*pairs.get(name, ("", ""))[:2], name)
        for label, name in names.items()
        if name != label or name in pairs
    }:
        listing.rows = [row._replace(written=described.get(row.written, row.written)) for row in listing.rows]
    return [*used, Path(data.compositions)] if data.compositions and pairs else used


def _check_names(listing: Listing) -> None:
    """Whatever the layout, a label must be text within the limit."""
    advice = "A zip made on Windows leaves such names. Unpack it again with its encoding (unzip -O), or rename it."
    faults = {}
    for written in {row.written for row in listing.rows}:
        if max(map(len, written)) > MAX_LABEL:
            faults[written] = f"has a label of over {MAX_LABEL} characters."
        elif meant := misread_utf_8(" ".join(filter(None, written))):
            faults[written] = (
                f"has a label that seems to be {meant!r}, read in the wrong encoding. Open and save it as UTF-8."
            )
        elif NOT_UTF_8.search("".join(written)):
            faults[written] = f"is in a folder whose name is not UTF-8. {advice}"
    for row in listing.rows:
        if (fault := faults.get(row.written)) or NOT_UTF_8.search(row.image):
            where = (
                f"{listing.tables[0]} row {row.line}"
                if row.line
                else os.fsencode(row.image).decode(errors="backslashreplace")
            )
            listing.problems.append(Problem("bad-row", f"{where} {fault or f'has a name that is not UTF-8. {advice}'}"))
    listing.rows = [row for row in listing.rows if row.written not in faults and not NOT_UTF_8.search(row.image)]


def _usable_groups(manifest: Manifest) -> list[str] | None:
    """A column of food groups is no column of plates: it puts whole classes together, and no split could be drawn."""
    pairs = set(zip(manifest.labels, manifest.groups or ()))
    groups_of, classes_in = Counter(label for label, _ in pairs), Counter(group for _, group in pairs)
    whole = sum(bool(group) and groups_of[label] == 1 and classes_in[group] > 1 for label, group in pairs)
    if 2 * whole <= len(groups_of):
        return manifest.groups
    manifest.problems.append(
        Problem("group", "The column `group` gathers whole classes, not photos of one plate, so is not used.", True)
    )
    return None

"""An export of boxes, in any form. Its own word wins, and one bad box does not spoil it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pipeline.config import Data
from pipeline.data.manifest import BadRows, Problem, spelling_key
from pipeline.data.readers.box_forms import Drawn, read_drawn
from pipeline.data.readers.frames import BoxFault, DrawnOn, NoSize, drawn_on
from pipeline.data.readers.labels import NOTHING, Listing, Row
from pipeline.data.readers.matching import Photos
from pipeline.data.readers.split_lists import SplitLists, split_texts
from pipeline.data.readers.yolo import read_settings, read_yolo
from pipeline.utils.errors import PipelineError, some

FORMS = {"yolo": "YOLO", "coco": "COCO", "voc": "Pascal VOC", "cvat": "CVAT", "labelme": "LabelMe", "table": "a table"}
"""By the value of `data.layout` that chooses each."""
SAME_BOX = 0.03
"""Two files give the same box if no side differs by more than this share of the photo."""


def read_boxes(root: Path, images: Sequence[str], files: Sequence[Path], data: Data) -> Listing | None:
    listing, settings, lists = Listing("", several=True), read_settings(files), split_texts(files)
    every = [drawn for path in files for drawn in read_drawn(path)] if data.layout != "yolo" else []
    if data.layout in ("auto", "yolo"):
        every += read_yolo([path for path in files if path not in lists], settings, data, listing)
    every = [drawn for drawn in every if data.layout == "auto" or drawn.form == FORMS[data.layout]]
    if not any(mark.box for drawn in every for mark in drawn.marks):
        return None
    photos = Photos(root, images)
    labelled, splits = list(_with_photos(every, photos, listing)), SplitLists(photos, files, settings, listing)
    forms = list(dict.fromkeys(drawn.form for drawn in every))
    listing.layout = f"boxes in {' and '.join(form if form == 'a table' else f'{form} form' for form in forms)}"
    listing.tables = list(dict.fromkeys([*listing.tables, *(drawn.file for drawn in every)]))
    listing.named = "YOLO" in forms
    readings = defaultdict[str, list[tuple[Drawn, list[Row]]]](list)
    for (image, drawn), frame in zip(labelled, drawn_on(labelled, listing)):
        readings[image].append((drawn, _rows(image, drawn, frame, listing)))
    _refuse_if_most_are_bad(listing, sum(len(drawn.marks) for _, drawn in labelled))
    for image, own in readings.items():
        stated = (splits.splits.get(image), *(drawn.split for drawn, _ in own))
        by_folder = (photos.split_of(folder) for folder in (Path(image).parent, own[0][0].file.parent))
        split = next(filter(None, (*stated, *by_folder)), "")
        if any(drawn.crowd for drawn, _ in own):
            listing.note("crowd", f"{image} has one box round a crowd, so its counts are not known. It is left out.")
        elif not splits.leaves_out(image):
            listing.rows += [row._replace(split=split) for row in _agreed(image, own, listing)]
    if left_out := list(filter(splits.leaves_out, readings)):
        listing.note(
            "unlisted", f"{len(left_out)} photos are in no list of a split, so are left out: {some(left_out)}."
        )
    listing.mentioned += list(readings)
    if yolo := [image for image, drawn in labelled if drawn.form == "YOLO"]:
        _add_backgrounds(yolo, set(readings), photos, splits, listing)
    return listing


def _with_photos(every: Sequence[Drawn], photos: Photos, listing: Listing) -> Iterator[tuple[str, Drawn]]:
    """A file that lists a photo which is not there gives a row all the same, and that is reported as missing."""
    beside, orphans = photos.beside([drawn.file for drawn in every if drawn.own_file]), []
    taken = {image for images in beside.values() for image in images}
    for drawn in every:
        fits = beside.get(drawn.file, [])
        if len(fits) != 1 and drawn.photo:
            named = photos.named(drawn.photo, drawn.file, drawn.split or photos.split_of(drawn.file.parent))
            fits = [each for each in named if each in fits or not (drawn.own_file and each in taken)] or fits
        if len(fits) > 1:
            what = drawn.file if drawn.own_file else f"{drawn.photo} in {drawn.file}"
            listing.problems.append(Problem("bad-row", f"{what} fits both {fits[0]} and {fits[1]}. Rename one."))
        elif fits or not drawn.own_file:
            yield fits[0] if fits else os.path.normpath(drawn.file.parent / drawn.photo.replace("\\", "/")), drawn
        else:
            orphans.append(drawn.file)
    if orphans:
        listing.note("unused-label", f"{len(orphans)} label files have no photo at their path: {some(orphans)}.")


def _rows(image: str, drawn: Drawn, frame: DrawnOn, listing: Listing) -> list[Row]:
    """A portion whose box is wrong still counts, without it. A wrong class may mean that all are wrong, and stops."""
    rows = []
    for mark in drawn.marks:
        row = Row(image, ("", "", mark.dish), group=drawn.group)
        if mark.fault:
            listing.problems.append(Problem("bad-row", f"{drawn.file} {mark.place} {mark.fault}."))
            continue
        try:
            rows.append(row._replace(box=frame.shares(mark.box) if mark.box else None))
        except BoxFault as fault:
            rows += [] if isinstance(fault, NoSize) else [row]
            listing.problems.append(Problem("bad-box", f"{drawn.file} {mark.place} {fault}, which is left out."))
    return rows if drawn.marks else [Row(image, NOTHING, group=drawn.group)]


def _refuse_if_most_are_bad(listing: Listing, boxes: int) -> None:
    if 2 * len(bad := [problem for problem in listing.problems if problem.kind == "bad-box"]) > boxes:
        causes = (problem.message.replace(", which is left out", "") for problem in bad[:5])
        raise BadRows([Problem("bad-box", each) for each in (f"{len(bad)} of the {boxes} boxes are wrong.", *causes)])


def _agreed(image: str, readings: Sequence[tuple[Drawn, list[Row]]], listing: Listing) -> list[Row]:
    """A photo may be labelled in several files or forms, as long as they say the same."""
    (first, rows), *others = readings
    for drawn, other in others:
        if len(rows) != len(other) or not all(any(_same(row, each) for each in other) for row in rows):
            advice = f"Remove one, give --dataset the file that is meant, or --set data.layout={'|'.join(FORMS)}."
            listing.problems.append(Problem("bad-row", f"{first.file} and {drawn.file} differ on {image}. {advice}"))
    if len(splits := {drawn.split for drawn, _ in readings} - {""}) > 1:
        listing.problems.append(Problem("leak", f"{image} is listed for both {' and '.join(sorted(splits))}."))
    return rows


def _same(one: Row, other: Row) -> bool:
    same_box = not (one.box and other.box) or np.abs(np.subtract(one.box, other.box)).max() <= SAME_BOX
    return bool(same_box) and spelling_key(one.written[2]) == spelling_key(other.written[2])


def _add_backgrounds(yolo: list[str], labelled: set[str], photos: Photos, splits: SplitLists, listing: Listing) -> None:
    """Ultralytics takes a photo with no label file for background. A folder with no labels at all is unlabelled."""
    folders = set(map(os.path.dirname, yolo))
    empty = [
        image
        for image in photos.images
        if image not in labelled
        and not splits.leaves_out(image)
        and (os.path.dirname(image) in folders or splits.splits.get(image) == "train")
    ]
    if len(empty) > len(labelled):
        raise PipelineError(
            f"{len(empty)} of {len(empty) + len(labelled)} photos have no label file: {some(empty, 3)}. "
            "YOLO takes such a photo for an empty tray. Move those away that are not labelled yet, and give each "
            "empty one an empty file."
        )
    listing.rows += [
        Row(image, NOTHING, splits.splits.get(image) or photos.split_of(Path(image).parent)) for image in empty
    ]
    if empty:
        listing.note("background", f"{len(empty)} photos have no label file, so are empty trays: {some(empty)}.")

"""Boxes in YOLO, COCO or Pascal VOC form, as Roboflow, CVAT and LabelImg save them."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree
from PIL import Image

from pipeline.config import read_yaml
from pipeline.data.images import SIDEWAYS, Unreadable, peek, read_file, turn_of, upright_size
from pipeline.data.manifest import Box, Problem
from pipeline.data.readers.labels import NOTHING, Listing, Row
from pipeline.data.splitting import split_named
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.files import read_json, read_text

SLACK = 0.01
"""Tools round. A box may pass its photo's edge by this share of a side, or by a pixel."""
CLASS_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "data.yaml", "dataset.yaml", "data.yml")


class Drawn(NamedTuple):
    """The boxes of one photo, as one file has them."""

    file: Path
    photo: list[str]
    """What the photo may be called, the likeliest first."""
    size: tuple[float, float]
    """What the boxes' width and height run to; zeros if the file does not say."""
    boxes: list[tuple[str, str | None, Sequence[float]]]
    """Each one's place in the file, its dish if that is known, and its left, top, right and bottom."""


def read_boxes(root: Path, images: Sequence[str], files: Sequence[Path], classes: str | None) -> Listing | None:
    by_stem: dict[str, list[str]] = {}
    for image in images:
        by_stem.setdefault(Path(image).stem.casefold(), []).append(image)
    texts = [path for path in files if path.suffix.lower() == ".txt" and path.stem.casefold() in by_stem]
    for layout, found in (("COCO", _coco(files)), ("Pascal VOC", _voc(files)), ("YOLO", _yolo(texts, files, classes))):
        every = list(found)
        if any(drawn.boxes for drawn in every):
            listing = Listing(
                f"boxes in {layout} form", tables=list(dict.fromkeys(d.file for d in every)), several=True
            )
            for drawn in every:
                _add(listing, drawn, by_stem, root)
            return listing
    return None


def _add(listing: Listing, drawn: Drawn, by_stem: dict[str, list[str]], root: Path) -> None:
    def split_of(path: Path | str) -> str:
        words = (word for part in Path(path).relative_to(root).parts[:-1] for word in (part, *part.split("_")))
        return next(filter(None, map(split_named, words)), "")

    def nearness(image: str) -> tuple[bool, bool, int]:
        return image.endswith(drawn.photo[0]), split_of(image) == split, len(os.path.commonpath([image, drawn.file]))

    split = split_of(drawn.file) or (split_named(drawn.file.stem.split("_")[-1]) or "") * (drawn.file.suffix == ".json")
    fitting = next(filter(None, (by_stem.get(Path(name).stem.casefold()) for name in drawn.photo)), [])
    image, *others = sorted(fitting, key=nearness, reverse=True) or [str(drawn.file.parent / drawn.photo[0])]
    if others and nearness(others[0]) == nearness(image):
        listing.problems.append(Problem("bad-row", f"{drawn.file} fits both {image} and {others[0]}. Rename one."))
        return
    (width, height), turn, split = *_frame(image, drawn.size), split or split_of(image)
    for place, dish, (left, top, right, bottom) in drawn.boxes:
        box, slack = (
            (left / width, top / height, right / width, bottom / height),
            SLACK + (width > 1) / min(width, height),
        )
        if not dish:
            fault = "has a class that is not among the names"
        elif not (
            -slack <= box[0] < min(box[2], 1)
            and -slack <= box[1] < min(box[3], 1)
            and min(box[2:]) > 0
            and max(box) <= 1 + slack
        ):
            fault = "has a box that is empty, or outside its photo"
        else:
            listing.rows.append(Row(image, ("", "", dish), split, box=_turned(box, turn)))
            continue
        listing.problems.append(Problem("bad-box", f"{drawn.file} {place} {fault}."))
    listing.rows += [] if drawn.boxes else [Row(image, NOTHING, split)]


def _frame(image: str, size: tuple[float, float]) -> tuple[tuple[float, float], Image.Transpose | None]:
    """The size that boxes were drawn on, and the turn that makes it upright.

    Most tools show a photo upright. One that did not gives itself away by a size that lies on its side.
    """
    with suppress(Unreadable):  # That is reported as for any photo.
        width, height = upright_size(picture := peek(read_file(image)))
        if not all(size):
            return (width, height), None
        if turn_of(picture) in SIDEWAYS and (size[0] - size[1]) * (width - height) < 0:
            return size, turn_of(picture)
    return size if all(size) else (1e9, 1e9), None


def _turned(box: Sequence[float], turn: Image.Transpose | None) -> Box:
    left, top, right, bottom = (min(1.0, max(0.0, round(value, 5))) for value in box)
    if turn is not None:
        left, top, right, bottom = top, left, bottom, right
    if turn in (Image.Transpose.ROTATE_270, Image.Transpose.TRANSVERSE):
        left, right = 1 - right, 1 - left
    if turn in (Image.Transpose.ROTATE_90, Image.Transpose.TRANSVERSE):
        top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom


def _numbers(texts: Sequence[Any]) -> list[float]:
    try:
        return [float(text) for text in texts]
    except (ValueError, TypeError):
        return [math.nan] * 4


def _coco(files: Sequence[Path]) -> Iterator[Drawn]:
    for path in files:
        if (
            path.suffix.lower() != ".json"
            or not re.search(rb'"bbox"', content := path.read_bytes())
            or b'"categories"' not in content
        ):
            continue
        saved = read_json(path)
        try:
            names = {each["id"]: str(each["name"]) for each in saved["categories"]}
            photos = {
                each["id"]: Drawn(
                    path, [each["file_name"].replace("\\", "/")], (each.get("width") or 0, each.get("height") or 0), []
                )
                for each in saved["images"]
            }
            for number, each in enumerate(saved["annotations"], 1):
                left, top, width, height = _numbers(each["bbox"])
                box = (left, top, left + width, top + height)
                photos[each["image_id"]].boxes.append((f"annotation {number}", names.get(each["category_id"]), box))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise PipelineError(f"{path} is not in COCO's form: it fails at {error!r}.") from error
        yield from photos.values()


def _voc(files: Sequence[Path]) -> Iterator[Drawn]:
    for path in files:
        if path.suffix.lower() != ".xml" or b"<annotation" not in (content := path.read_bytes()):
            continue
        try:
            tree = etree.fromstring(content, etree.XMLParser(resolve_entities=False))
        except etree.XMLSyntaxError as error:
            raise PipelineError(f"{path} is not well-formed XML: {first_line(error)}") from error
        boxes = [
            (
                f"line {each.sourceline}",
                each.findtext("name", "").strip(),
                _numbers([each.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]),
            )
            for each in tree.findall("object")
        ]
        width, height, *_ = _numbers([tree.findtext(f"size/{side}") or 0 for side in ("width", "height")])
        if tree.tag == "annotation":
            yield Drawn(path, [f"{path.stem}.jpg", tree.findtext("filename", "")], (width, height), list(boxes))


def _yolo(texts: Sequence[Path], files: Sequence[Path], classes: str | None) -> Iterator[Drawn]:
    """A text beside a photo may also be its caption, so they count only if most lines are a class and numbers."""
    lines = {path: path.read_text(errors="replace", encoding="utf-8-sig").splitlines() for path in texts}
    fits = [
        bool(re.fullmatch(r"\d+(\s+[-+.\de]+){4,}", line.strip()))
        for own in lines.values()
        for line in own
        if line.strip()
    ]
    if 2 * sum(fits) <= len(fits):
        return
    lists = [Path(classes)] if classes else [path for path in files if path.name.lower() in CLASS_LISTS]
    if not lists:
        raise PipelineError(f"{texts[0]} has YOLO's boxes, and nothing names their classes. Give --classes FILE.")
    names = {path: _class_names(path) for path in lists}
    for path, own in lines.items():
        known, boxes = names[max(lists, key=lambda each: len(os.path.commonpath([each.absolute(), path])))], []
        for number, line in enumerate(own, 1):
            if words := line.split():
                values = _numbers(words[1:] if len(words) > 4 else [None])
                if len(values) > 5:  # An outline.
                    box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
                else:
                    box = [values[axis] + side * values[axis + 2] / 2 for side in (-1, 1) for axis in (0, 1)]
                boxes.append((f"line {number}", known.get(words[0]), box))
        yield Drawn(path, [f"{path.stem}.jpg"], (1, 1), list(boxes))


def _class_names(path: Path) -> dict[str, str]:
    names = (
        read_yaml(path).get("names", []) if path.suffix in (".yaml", ".yml") else read_text(path).strip().splitlines()
    )
    return {
        str(number): str(name).strip()
        for number, name in (names.items() if isinstance(names, dict) else enumerate(names))
    }

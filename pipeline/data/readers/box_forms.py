"""Boxes in COCO, Pascal VOC, CVAT and LabelMe form, and in a table. Each reader gives what its files say, unchecked."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree

from pipeline.data.readers.sheet import heading, read_grid, read_rows
from pipeline.data.readers.table import CLASS, IMAGE, PLACING
from pipeline.data.splitting import split_in, split_named
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.files import read_json

NO_BOX = (math.nan,) * 4
CORNERS = {
    "left": ("xmin", "x min", "x1", "left", "xtl", "bbox x"),
    "top": ("ymin", "y min", "y1", "top", "ytl", "bbox y"),
    "right": ("xmax", "x max", "x2", "right", "xbr", "bbox width"),
    "bottom": ("ymax", "y max", "y2", "bottom", "ybr", "bbox height"),
}
TABLE = {"image": IMAGE, "label": (*CLASS, "label name"), **CORNERS}
NO_AREA = ("point", "points", "line", "linestrip", "polyline", "skeleton")
LABELME_RESERVED = ("__ignore__", "_background_")
SIZES = {"width": ("image width", "width"), "height": ("image height", "height")}


class Mark(NamedTuple):
    """One portion, as somebody marked it."""

    place: str
    """Where it stands in its file."""
    dish: str
    box: Sequence[float] | None
    """Left, top, right and bottom."""
    fault: str = ""
    """Why its dish is not known."""


class Drawn(NamedTuple):
    """The marks of one photo, as one file has them."""

    form: str
    file: Path
    photo: str
    """What the file calls the photo, if anything."""
    size: Sequence[float]
    """What the boxes' width and height run to; zeros if the file does not say."""
    marks: list[Mark]
    own_file: bool = False
    """Whether the file is this photo's alone, and so lies at its path."""
    split: str = ""
    group: str = ""
    upright: bool = False
    """Whether the tool is known to show photos upright, whatever size it writes."""
    crowd: bool = False
    """Whether one mark stands for many portions, so that the photo's counts are not known."""


def numbers(texts: Sequence[Any]) -> list[float]:
    """NaN for what is none. A decimal comma is read as a point."""

    def number(text: Any) -> float:
        with suppress(ValueError):
            return float(str(text).replace(",", "."))
        return math.nan

    return list(map(number, texts))


def around(points: Sequence[float]) -> Sequence[float]:
    """The box of an outline whose x and y take turns."""
    if len(points) < 4 or any(map(math.isnan, points)):
        return NO_BOX
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def _size(width: Any, height: Any) -> list[float]:
    return [side if 0 < side < math.inf else 0 for side in numbers([width, height])]


def _named(place: str, name: object, box: Sequence[float] | None) -> Mark:
    dish = "" if name is None else str(name).strip()
    return Mark(place, dish, box, "" if dish else "has no name")


def read_drawn(path: Path) -> list[Drawn]:
    """Nothing, if the file is in none of these forms."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return list(_table(path))
    content = path.read_bytes() if suffix in (".json", ".xml") else b""
    if suffix == ".xml" and b"<annotation" in content:
        try:
            tree = etree.fromstring(content, etree.XMLParser(resolve_entities=False))
        except etree.XMLSyntaxError as error:
            raise PipelineError(f"{path} is not well-formed XML: {first_line(error)}") from error
        return [_voc(path, tree)] if tree.tag == "annotation" else list(_cvat(path, tree))
    is_coco = b'"categories"' in content and b'"images"' in content
    if suffix == ".json" and (is_coco or (b'"shapes"' in content and b'"imagePath"' in content)):
        try:
            return list(_coco(path, read_json(path))) if is_coco else [_labelme(path, read_json(path))]
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            form = "COCO" if is_coco else "LabelMe"
            raise PipelineError(f"{path} is not in {form}'s form: it fails at {error!r}.") from error
    return []


def _coco(path: Path, saved: Any) -> Iterator[Drawn]:
    """A file with no box at all lists the photos of a test, or of no split, and says nothing of them."""
    names = {str(each["id"]): each.get("name") for each in saved["categories"]}
    marks: dict[str, list[Mark]] = {str(each["id"]): [] for each in saved["images"]}
    if len(marks) < len(saved["images"]):
        raise PipelineError(f"{path} gives two images the same id, so their boxes cannot be told apart.")
    for number, each in enumerate(annotations := saved.get("annotations") or [], 1):
        if (image := str(each["image_id"])) not in marks:
            raise PipelineError(f"{path} annotation {number} is of the image {image}, which the file does not list.")
        category, mark = str(each["category_id"]), _named(f"annotation {number}", None, _coco_box(each))
        if category not in names:
            mark = mark._replace(fault=f"has a class that is not among the names: {category}")
        elif (mark := _named(mark.place, names[category], mark.box)).fault:
            mark = mark._replace(fault=f"is of the category {category}, which has no name")
        marks[image].append(mark)
    crowds = {str(each["image_id"]) for each in annotations if each.get("iscrowd") in (1, "1")}
    upright = "label studio" in str(saved.get("info")).lower() or path.name == "result.json"
    for each in saved["images"] if any(each.get("bbox") or each.get("segmentation") for each in annotations) else ():
        size, own = _size(each.get("width"), each.get("height")), marks[str(each["id"])]
        drawn = Drawn("COCO", path, str(each["file_name"]), size, own, split=split_in(path.stem), upright=upright)
        yield drawn._replace(crowd=str(each["id"]) in crowds)


def _coco_box(annotation: Any) -> Sequence[float]:
    if len(annotation.get("bbox") or ()) >= 4:
        left, top, width, height = numbers(annotation["bbox"][:4])
        return left, top, left + width, top + height
    outlines = annotation.get("segmentation")
    return around(numbers([value for each in outlines for value in each])) if isinstance(outlines, list) else NO_BOX


def _voc(path: Path, tree: Any) -> Drawn:
    marks = [
        _named(
            f"line {each.sourceline}",
            each.findtext("name"),
            numbers([each.findtext(f"bndbox/{s}") for s, *_ in CORNERS.values()]),
        )
        for each in tree.findall("object")
    ]
    size = _size(tree.findtext("size/width"), tree.findtext("size/height"))
    return Drawn("Pascal VOC", path, tree.findtext("filename", "").strip(), size, marks, own_file=True)


def _cvat(path: Path, tree: Any) -> Iterator[Drawn]:
    def box(shape: Any) -> Sequence[float]:
        if shape.tag == "polygon":
            return around(numbers(shape.get("points", "").replace(";", ",").split(",")))
        if shape.tag == "mask":
            left, top, width, height = numbers(list(map(shape.get, ("left", "top", "width", "height"))))
            return left, top, left + width, top + height
        (degrees,) = numbers([shape.get("rotation", 0)])
        cosine, sine = (abs(function(math.radians(degrees))) for function in (math.cos, math.sin))
        if shape.tag == "ellipse":
            x, y, a, b = numbers(list(map(shape.get, ("cx", "cy", "rx", "ry"))))
            across, down = math.hypot(a * cosine, b * sine), math.hypot(a * sine, b * cosine)
        else:
            left, top, right, bottom = numbers(list(map(shape.get, ("xtl", "ytl", "xbr", "ybr"))))
            x, y, a, b = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
            across, down = a * cosine + b * sine, a * sine + b * cosine
        return x - across, y - down, x + across, y + down

    for image in tree.findall("image"):
        shapes = [each for each in image if each.get("label") is not None and each.tag not in NO_AREA]
        parts = [
            (_named(f"line {e.sourceline}", e.get("label"), box(e)), e.get("group_id", "").lstrip("0") or None)
            for e in shapes
            if e.tag != "tag"
        ]
        marks = _joined(parts) or [_named(f"line {each.sourceline}", each.get("label"), None) for each in shapes]
        size, split = _size(image.get("width"), image.get("height")), split_named(image.get("subset", "")) or ""
        yield Drawn("CVAT", path, image.get("name", ""), size, marks, split=split, upright=True)


def _joined(parts: Sequence[tuple[Mark, object]]) -> list[Mark]:
    """From shapes and their groups. Those with one label and one group are the parts of one portion."""
    whole: dict[object, Mark] = {}
    for number, (mark, group) in enumerate(parts):
        if first := whole.get(key := number if group is None else (mark.dish, group)):
            mark = first._replace(box=around([*(first.box or ()), *(mark.box or ())]))
        whole[key] = mark
    return list(whole.values())


def _labelme(path: Path, saved: Any) -> Drawn:
    parts = []
    for number, shape in enumerate(saved["shapes"], 1):
        points = numbers([value for point in shape["points"] for value in point])
        if shape.get("shape_type") == "circle":
            (x, y), radius = points[:2], math.dist(points[:2], points[2:])
            points = [x - radius, y - radius, x + radius, y + radius]
        if shape.get("shape_type") not in NO_AREA and shape.get("label") not in LABELME_RESERVED:
            parts.append((_named(f"shape {number}", shape.get("label"), around(points)), shape.get("group_id")))
    marks = _joined(parts)
    size = _size(saved.get("imageWidth"), saved.get("imageHeight"))
    return Drawn("LabelMe", path, str(saved["imagePath"] or ""), size, marks, own_file=True, upright=True)


def has_box_columns(path: Path) -> bool:
    with suppress(PipelineError):  # It may be any file of the user's. It is then listed as not used.
        return bool(read_grid(path, TABLE)) if path.suffix.lower() in (".csv", ".tsv") else False
    return False


def _table(path: Path) -> Iterator[Drawn]:
    """A row for each box. One with no label is an empty tray, and one with no box is a portion without one."""
    if not has_box_columns(path):
        return
    by_size, photos = "bbox width" in map(heading, read_grid(path, TABLE)[0]), dict[str, Drawn]()
    for line, (image, label, *corners, width, height, split, group) in read_rows(path, TABLE, SIZES | PLACING)[1]:
        if not image or (split and not split_named(split)):
            fault = f"has the split {split!r}; write train, val, test or real" if image else "has no image"
            raise PipelineError(f"{path} row {line} {fault}.")
        split = split_named(split) or split_in(path.stem)
        drawn = photos.setdefault(image, Drawn("a table", path, image, _size(width, height), [], False, split, group))
        left, top, right, bottom = numbers(corners)
        box = (left, top, left + right, top + bottom) if by_size else (left, top, right, bottom)
        drawn.marks.extend(
            [_named(f"row {line}", label, box if any(corners) else None)] if label or any(corners) else []
        )
    yield from photos.values()

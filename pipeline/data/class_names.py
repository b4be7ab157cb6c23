"""A table that says what numeric labels stand for."""

import re
from collections.abc import Collection
from pathlib import Path

from pipeline.data.sheet import NoHeader, read_rows
from pipeline.errors import PipelineError, some
from pipeline.files import read_text

FILE_NAME = re.compile(
    r"(class(es)?|labels?|categor(y|ies)|names|dishes)([ _-]?(names?|map|list))?\.(txt|csv|tsv)", re.I
)
COLUMNS = {
    "id": ("id", "class id", "label id", "category id", "index", "number", "label", "class", "category"),
    "name": ("name", "class name", "label name", "category name", "dish", "dish name", "label", "class", "category"),
}


def find_class_names(folder: Path, besides: Collection[Path]) -> Path | None:
    found = [path for path in sorted(folder.iterdir()) if FILE_NAME.fullmatch(path.name) and path not in besides]
    if len(found) > 1:
        raise PipelineError(f"{some(found)} could each name the numeric labels. Choose one with --classes FILE.")
    return found[0] if found else None


def read_class_names(path: Path, labels: Collection[str]) -> dict[str, str]:
    """The name of each label. The file has `id,name` columns, lines such as `3 apple pie`, or one name a line."""
    try:
        rows = [cells for _, cells in read_rows(path, COLUMNS, {})[1]]
    except NoHeader:
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        numbered = [re.fullmatch(r'(\d+)[\s,;:|.]+"?(.+?)"?', line) for line in lines]
        rows = [[m[1], m[2]] for m in numbered if m] if all(numbered) else _by_position(path, lines, labels)
    names: dict[str, str] = {}
    for label, name in rows:
        if name and names.setdefault(_number(label), name) != name:
            raise PipelineError(f"{path} gives the label {label} two names: {names[_number(label)]!r} and {name!r}.")
    if absent := sorted(label for label in labels if _number(label) not in names):
        raise PipelineError(f"{path} has no name for the labels {some(absent, 10)}.")
    return {label: names[_number(label)] for label in labels}


def is_number(label: str) -> bool:
    return _number(label).isdecimal()


def _number(label: str) -> str:
    """One form for 7, 007 and a spreadsheet's 7.0."""
    return match[1] if (match := re.fullmatch(r"0*(\d+)(\.0+)?", label)) else label


def _by_position(path: Path, names: list[str], labels: Collection[str]) -> list[list[str]]:
    if any(map(is_number, names)):
        raise PipelineError(f"{path} has a line that is only a number. Each line needs a name, as in '3 apple pie'.")
    numbers = set(map(_number, labels))
    if ("0" in numbers) == (str(len(names)) in numbers):
        raise PipelineError(
            f"{path} lists {len(names)} names, and the labels do not show whether the first is number 0 or 1. "
            "Put each name's number before it."
        )
    return [[str(number), name] for number, name in enumerate(names, 0 if "0" in numbers else 1)]

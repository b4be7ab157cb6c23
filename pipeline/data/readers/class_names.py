"""Tables beside the labels, which say what numeric labels stand for, or give each dish a composition."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pipeline.data.manifest import BadRows, Draw, Label, Manifest, Problem, Shape, spelling_key
from pipeline.data.readers.labels import classes_of
from pipeline.data.readers.sheet import SEPARATORS, heading, read_rows
from pipeline.data.readers.table import WORDS
from pipeline.utils.errors import PipelineError, some
from pipeline.utils.files import read_text

FILE_NAME = re.compile(
    r"(class(es)?|labels?|categor(y|ies)|names|dishes)([ _-]?(names?|map|list))?\.(txt|csv|tsv)", re.I
)
NAMES = ("name", "class name", "label name", "category name", "dish", "dish name", "label", "class", "category")
CHOOSE = "Say which hold the numbers and the names, by heading or from 1: --set data.class_columns=[NUMBERS,NAMES]."


def find_class_names(folder: Path, besides: Collection[Path]) -> Path | None:
    found = [path for path in sorted(folder.iterdir()) if FILE_NAME.fullmatch(path.name) and path not in besides]
    if len(found) > 1:
        raise PipelineError(f"{some(found)} could each name the numeric labels. Choose one with --classes FILE.")
    return found[0] if found else None


def read_class_names(path: Path, labels: Collection[str], columns: Sequence[str] = ()) -> dict[str, str]:
    """The name of each label."""
    names = read_class_list(path, set(map(plain_number, labels)), columns)
    if absent := sorted(label for label in labels if plain_number(label) not in names):
        raise PipelineError(
            f"{path} has no name for the labels {some(absent, 10)}. Does one count from 0, and the other from 1?"
        )
    return {label: names[plain_number(label)] for label in labels}


def read_class_list(path: Path, labels: set[str], columns: Sequence[str], from_zero: bool = False) -> dict[str, str]:
    """By number. The file has columns, lines such as `3 apple pie`, or one name a line.

    `from_zero` is for a form that is known to count lines so. Its names may then begin with numbers of their own.
    """
    # A line keeps its end, so that a quoted name may span two.
    lines = [f"{line.strip()}\n" for line in read_text(path).splitlines() if line.strip(" " + SEPARATORS)]
    if not lines:
        raise PipelineError(f"{path} is empty, so it names no class.")
    (header, rows), names = _table(lines, labels), dict[str, str]()
    numbered = _by_columns(path, header, rows, labels, columns) if rows else []
    if from_zero and not (header or _counts_its_lines([number for number, _ in numbered], labels)):
        numbered = [(str(number), name) for number, name in enumerate(_without_heading(list(map(str.strip, lines))))]
    for label, name in numbered or _by_position(path, list(map(str.strip, lines)), labels):
        if name and names.setdefault(plain_number(label), name) != name:
            raise PipelineError(
                f"{path} gives the label {label} two names: {names[plain_number(label)]!r} and {name!r}."
            )
    return names


def _counts_its_lines(numbers: Sequence[str], labels: set[str]) -> bool:
    """Whether the numbers of a list are its classes', and not parts of names such as "2 eggs"."""
    own = set(map(plain_number, numbers))
    return bool(own) and (labels <= own or any(own == {str(first + n) for n in range(len(own))} for first in (0, 1)))


def _without_heading(names: list[str]) -> list[str]:
    return names[1:] if heading(names[0]) in (*NAMES, "names", "classes", "labels", "dishes") else names


def is_number(label: str) -> bool:
    return bool(re.fullmatch(r"-?\d+", plain_number(label)))


def plain_number(label: str) -> str:
    """One form for 7, 007, a spreadsheet's 7.0 and numpy's 7.0e+00."""
    if re.fullmatch(r"\d\.\d+[eE]\+?\d\d?", label) and float(label).is_integer():
        return str(int(float(label)))
    return match[1] if (match := re.fullmatch(r"0*(\d+)(\.0+)?", label)) else label


def _table(lines: list[str], labels: set[str]) -> tuple[list[str], list[list[str]]]:
    """The headings, if any, and the rows, which are the lines from the first that holds a number or a label."""
    for separator in SEPARATORS:
        grid = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        start = next(
            (i for i, row in enumerate(grid) if len(row) > 1 and any(is_number(c) or c in labels for c in row)), None
        )
        if start is not None:
            rows, header = grid[start:], grid[start - 1] if start and len(grid[start - 1]) > 1 else []
            if header or len(set(map(len, rows))) == 1:
                width = max(map(len, [header, *rows]))
                return list(map(heading, header)), [(row + [""] * width)[:width] for row in rows if row != header]
    numbered = [re.fullmatch(r'(-?\d+)[\s,;:|.]+"?(.+?)"?', line.strip()) for line in lines]
    rows = [list(match.groups()) for match in numbered if match]
    if not all(numbered[1:]) or len(rows) < min(2, len(lines)):
        return [], []
    while rows and all(more := [re.fullmatch(r"(\d+)\s+(.+)", row[-1]) for row in rows]):
        rows = [[*row[:-1], *match.groups()] for row, match in zip(rows, more) if match]
    return [], rows


def _by_columns(
    path: Path, header: list[str], rows: list[list[str]], labels: set[str], chosen: Sequence[str]
) -> list[tuple[str, str]]:
    columns = list(zip(*rows))
    titles = [header[i] if i < len(header) and header[i] else str(i + 1) for i in range(len(columns))]
    if chosen:
        places = {str(i + 1): i for i in range(len(columns))} | {title: i for i, title in enumerate(titles)}
        if not set(map(heading, chosen)) <= places.keys():
            raise PipelineError(f"{path} has the columns {some(titles, 20)}. {CHOOSE}")
        return list(zip(*(columns[places[heading(name)]] for name in chosen)))
    numeric = [i for i, column in enumerate(columns) if all(is_number(c) or c in labels or not c for c in column)]
    texts = [i for i in range(len(columns)) if i not in numeric]
    texts = [i for name in NAMES for i in texts if titles[i] == name][:1] or texts
    covering = [i for i in numeric if labels <= set(map(plain_number, columns[i]))] or numeric[:1]
    # A column that repeats a number counts something else, such as photos.
    covering = [i for i in covering if len(set(columns[i])) == len(rows)] or covering
    if len(texts) != 1 or len({tuple(map(plain_number, columns[i])) for i in covering}) != 1:
        raise PipelineError(f"{path} has the columns {some(titles, 20)}, and more than one reading of them. {CHOOSE}")
    return list(zip(columns[covering[0]], columns[texts[0]]))


def _by_position(path: Path, names: list[str], labels: set[str]) -> list[tuple[str, str]]:
    if any(map(is_number, names)):
        raise PipelineError(f"{path} has a line that is only a number. Each line needs a name, as in '3 apple pie'.")
    names = _without_heading(names)
    if ("0" in labels) == (str(len(names)) in labels):
        raise PipelineError(
            f"{path} lists {len(names)} names, and the labels do not show whether the first is number 0 or 1. "
            "Put each name's number before it."
        )
    if "0" in labels and str(len(names) - 1) not in labels and (path.suffix != ".txt" or len(names) == len(labels) + 1):
        raise PipelineError(
            f"{path} has {len(names)} lines for {len(labels)} labels, so its first may be a heading. "
            "Put each name's number before it."
        )
    return [(str(number), name) for number, name in enumerate(names, 0 if "0" in labels else 1)]


def read_compositions(path: Path, dishes: Sequence[str]) -> dict[str, Label]:
    """The pair of each of `dishes` that the table labels. A dish with both cells empty is left out."""
    known = {spelling_key(dish) for dish in dishes}
    labels: dict[str, tuple[str, str]] = {}
    problems, strangers = [], []
    for line, (dish, attribute, object_) in read_rows(path, {"dish": ("dish", "name", "label"), **WORDS}, {})[1]:
        key = spelling_key(dish.removeprefix("'"))
        if not (attribute or object_):
            continue
        if not (attribute and object_):
            problems.append(f"{path} row {line} needs both an attribute and an object, or neither to leave it out.")
        elif key not in known:
            strangers.append(f"{path} row {line}: the dataset has no dish {dish!r}.")
        elif list(map(spelling_key, labels.setdefault(key, (attribute, object_)))) != [
            *map(spelling_key, (attribute, object_))
        ]:
            problems.append(f"{path} row {line} gives {dish!r} a second composition.")
    if problems or strangers:
        raise BadRows([Problem("bad-row", message) for message in problems + strangers])
    unified = classes_of(Counter((*pair, "") for pair in labels.values())).labels
    pairs = {dish: unified[*pair, ""] for dish, pair in labels.items()}
    return {dish: pairs[spelling_key(dish)] for dish in dishes if spelling_key(dish) in pairs}


def compose(
    name: str, photos: Mapping[str, Sequence[str]], pairs: Mapping[str, Label], base: Path, shape: Shape
) -> Manifest:
    """A manifest from each dish's photos and pair, with notes on dishes that were merged or left out."""
    kept = [dish for dish in photos if dish in pairs and photos[dish]]
    if not kept:
        raise PipelineError(f"No dish of {name} has both a composition and a photo under {base}.")
    sharing: dict[Label, list[str]] = {}
    for dish in kept:
        sharing.setdefault(pairs[dish], []).append(dish)
    problems = [
        Problem("merged", f"These dishes are all '{pair}': {'; '.join(dishes)}.", note=True)
        for pair, dishes in sharing.items()
        if len(dishes) > 1
    ]
    if left_out := [dish for dish in photos if dish not in pairs]:
        problems.append(Problem("left-out", f"These dishes have no composition: {'; '.join(left_out)}.", note=True))
    if empty := [dish for dish in pairs if not photos.get(dish)]:
        problems.append(Problem("empty-pair", f"These dishes have no photo under {base}: {some(empty, 20)}."))
    images = [image for dish in kept for image in photos[dish]]
    labels = [pairs[dish] for dish in kept for _ in photos[dish]]
    names = {pair: " or ".join(sorted(set(map(spelling_key, dishes)))[:3]) for pair, dishes in sorted(sharing.items())}
    spellings = {pair: " / ".join(dishes) for pair, dishes in sharing.items()}
    splits, draw = ["train"] * len(images), Draw(str(base), shape)
    return Manifest(name, images, labels, splits, names=names, spellings=spellings, problems=problems, draw=draw)

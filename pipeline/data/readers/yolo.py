"""Boxes in YOLO's form: a text for each photo, with the names in `data.yaml` or a list."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.config import Data, read_yaml
from pipeline.data.readers.box_forms import NO_BOX, Drawn, Mark, around, numbers
from pipeline.data.readers.class_names import FILE_NAME, plain_number, read_class_list
from pipeline.data.readers.labels import Listing
from pipeline.utils.errors import PipelineError, some

LINE = re.compile(r"\d+([.,]0*|\.\d+[eE]\+?\d+)?([\s,;]+[-+.\deE]+){4,}[\s,;]*")
LARGEST = 5_000_000
"""A longer text holds something else than one photo's boxes."""

Settings = dict[Path, dict[str, Any]]
"""What each of an export's YAML files says, with every value as it was typed."""


def read_settings(files: Sequence[Path]) -> Settings:
    found: Settings = {}
    for path in (each for each in files if each.suffix.lower() in (".yaml", ".yml")):
        if re.search(rb"^\W*names\W*:", path.read_bytes(), re.MULTILINE) and "names" in (
            saved := read_yaml(path, True)
        ):
            if other := next((each for each in found if each.parent == path.parent and found[each] != saved), None):
                raise PipelineError(
                    f"{other} and {path} both describe this export. Give --dataset the one that is meant."
                )
            found[path] = saved
    return found


def read_yolo(files: Sequence[Path], settings: Settings, data: Data, listing: Listing) -> Iterator[Drawn]:
    """The class lists that are used join the listing's tables."""
    lists = [path for path in files if _is_class_list(path)]
    texts = _texts([path for path in files if path not in lists and path.suffix.lower() == ".txt"])
    used = {plain_number(words[0]) for lines in texts.values() for words in lines if words}

    @cache
    def names_in(source: Path) -> dict[str, str]:
        listing.tables.append(source)
        if source.suffix.lower() in (".yaml", ".yml"):
            return _yaml_names(source, (settings.get(source) or read_yaml(source, True)).get("names"), used)
        return read_class_list(source, used, data.class_columns or (), from_zero=True)

    @cache
    def names_for(folder: Path) -> dict[str, str]:
        if data.classes:
            return names_in(Path(data.classes))
        first, *others = _nearest(folder, list(settings)) or _nearest(folder, lists) or _unnamed(folder)
        if differing := [other for other in others if names_in(other) != names_in(first)]:
            raise PipelineError(
                f"{some([first, *differing])} name the classes differently. Choose with --classes FILE."
            )
        return names_in(first)

    for path, lines in texts.items():
        keypoints = any(settings[each].get("kpt_shape") for each in _nearest(path.parent, list(settings)))
        marks = [
            _mark(f"line {number}", words, names_for(path.parent), keypoints)
            for number, words in enumerate(lines, 1)
            if words
        ]
        yield Drawn("YOLO", path, "", (1, 1), marks, own_file=True)


def _is_class_list(path: Path) -> bool:
    return path.suffix.lower() in (".names", ".labels") or bool(FILE_NAME.fullmatch(path.name))


def _unnamed(folder: Path) -> list[Path]:
    raise PipelineError(f"{folder} has YOLO's boxes, and nothing names their classes. Give --classes FILE.")


def _nearest(folder: Path, sources: Sequence[Path]) -> list[Path]:
    """Those in the nearest folder at or above this one. Failing that, all of them."""
    within = ([each for each in sources if each.parent == above] for above in (folder, *folder.parents))
    return next(filter(None, within), list(sources))


def _texts(paths: Sequence[Path]) -> dict[Path, list[list[str]]]:
    """The words of each line. A text may also be a caption, so those of a folder count only if most hold boxes."""
    lines = {
        path: path.read_text(errors="replace", encoding="utf-8-sig").splitlines()
        for path in paths
        if path.stat().st_size <= LARGEST and not is_about_the_export(path)
    }
    votes: dict[Path, int] = {}
    for path, own in lines.items():
        fits = [bool(LINE.fullmatch(line.strip())) for line in own if line.strip()]
        votes[path.parent] = votes.get(path.parent, 0) + (0 if not fits else 1 if any(fits) else -1)
    if not any(LINE.fullmatch(line.strip()) for path, own in lines.items() if votes[path.parent] >= 0 for line in own):
        return {}
    return {path: list(map(_words, own)) for path, own in lines.items() if votes[path.parent] >= 0}


def is_about_the_export(path: Path) -> bool:
    """Whether its name says that a text holds no photo's boxes."""
    return bool(re.match(r"(readme|licen[cs]e|requirements)\b", path.name, re.IGNORECASE))


def _words(line: str) -> list[str]:
    words = [word.strip(",") for word in re.split(r"[\s;]+", line.strip()) if word.strip(",")]
    return words if len(words) != 1 else [word for word in words[0].split(",") if word]


def _mark(place: str, words: list[str], names: dict[str, str], keypoints: bool) -> Mark:
    """Four numbers are a box, and a fifth is its confidence. More are an outline, unless the export has keypoints."""
    values, name = numbers(words[1:]), names.get(plain_number(words[0].replace(",", ".")), "")
    fault = "" if name else f"has a class that is not among the names: {words[0][:20]}"
    if len(values) > 5 and not keypoints:
        if len(values) % 2 or (2 in values and not (len(values) - 4) % 3):
            fault = fault or "is neither a box nor an outline. If it has keypoints, give `kpt_shape` in data.yaml"
        return Mark(place, name, around(values), fault)
    x, y, width, height = values[:4] if len(values) >= 4 else NO_BOX
    return Mark(place, name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), fault)


def _yaml_names(path: Path, names: object, used: set[str]) -> dict[str, str]:
    if isinstance(names, str) and (path.parent / names).is_file():
        return read_class_list(path.parent / names, used, (), from_zero=True)
    with suppress(AttributeError):
        if isinstance(names, list | dict):
            listed = names.items() if isinstance(names, dict) else enumerate(names)
            return {plain_number(str(number)): name.strip() for number, name in listed}
    raise PipelineError(f"{path} should list its classes, as in `names: [rice, soup]`.")

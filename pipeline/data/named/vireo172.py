"""VireoFood-172. The layout is inferred from public loaders, so letter case and nesting are not relied on."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.config import Config, Settings
from pipeline.data.images import list_images
from pipeline.data.manifest import Manifest, Problem, Shape
from pipeline.data.named.lexicon import find_ingredients, find_method, find_parts, labelled_ingredients, usual_method
from pipeline.data.readers.class_names import compose, read_compositions
from pipeline.data.readers.sheet import as_csv
from pipeline.utils.digests import digest_bytes
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import read_text, write_bytes

SETTINGS: Settings = {"fusion": {"alpha": 0.4}}
SHAPE = Shape(pairs=164, seen=54, held=10)
EXPECTED = """Request VireoFood-172 from its authors at http://vireo.cs.cityu.edu.hk/VireoFood172/ and unpack it as
  ready_chinese_food/<1..172>/*.jpg
  SplitAndIngreLabel/{FoodList,IngredientList,TR,VAL,TE,IngreLabel}.txt
in data/vireo172, or name its folder with --root.
To try the pipeline meanwhile, use --dataset demo, which it draws itself, or --dataset food101 --download."""
BEFORE = {"shredded", "sliced", "minced", "mashed", "spicy", "sweet and sour", "sour"}
"""The parts that stand before their ingredient, as in "shredded pork". Others follow it, as in "chicken wing"."""
PHOTOS_READ = 200


def read(config: Config, root: Path, cache: Path) -> Manifest:
    found = {
        path.name.lower(): path for path in chain(root.glob("*"), root.glob("*/*"), root.glob("*/*/*.[tT][xX][tT]"))
    }
    if absent := [name for name in ("ready_chinese_food", "FoodList.txt") if name.lower() not in found]:
        raise PipelineError(f"There is no {' or '.join(absent)} in {root}.\n{EXPECTED}")
    folder = found["ready_chinese_food"]
    lines = _lines(found["foodlist.txt"])
    numbers = {int(path.name) for path in folder.iterdir() if path.name.isdecimal()}
    if max(numbers, default=0) > len(lines):
        raise PipelineError(
            f"{found['foodlist.txt']} names {len(lines)} dishes, but {folder} goes up to {max(numbers)}."
        )
    dishes = dict(enumerate(lines, 1))
    photos: dict[str, list[str]] = {dish: [] for dish in lines}
    listed = _listed(found, folder, len(dishes))
    for number, dish in dishes.items():
        photos[dish] += sorted({*list_images(folder / str(number)), *listed.get(number, ())})
    table = Path(config.data.compositions) if config.data.compositions else _derive(dishes, found, cache)
    manifest = compose("vireo172", photos, read_compositions(table, lines), folder, SHAPE)
    note = Problem(
        "compositions", f"The compositions are in {table}. Edit a copy and pass it with --compositions.", True
    )
    return replace(manifest, problems=[note, *manifest.problems])


def _lines(path: Path) -> list[str]:
    return [" ".join(line.split()) for line in read_text(path).splitlines() if line.strip()]


def _place(line: str) -> tuple[int, str] | None:
    """The dish number and the rest of a line such as `/100/xiachufang_1.jpg 1 -1 ...`."""
    match = re.match(r"(?:\S*[/\\])?(\d+)[/\\](.+)", line.strip())
    return (int(match[1]), match[2]) if match else None


def _listed(found: Mapping[str, Path], folder: Path, count: int) -> dict[int, list[str]]:
    """The photos that the official splits list, so that missing ones are reported. The splits are not compositional."""
    listed: dict[int, list[str]] = {}
    for path in (found[name] for name in ("tr.txt", "val.txt", "te.txt") if name in found):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if (place := _place(line)) and 1 <= place[0] <= count:
                listed.setdefault(place[0], []).append(os.path.join(folder, str(place[0]), place[1]))
            elif line.strip():
                raise PipelineError(f"{path} line {number} should look like /100/xiachufang_1.jpg, not {line[:80]!r}.")
    return listed


class Reading(NamedTuple):
    """What a dish's name and its photos' ingredient labels say of it."""

    method: str
    main: str
    others: list[str]
    """Objects that would tell it from another dish of that pair, the most telling first."""
    source: str


def read_dish(name: str, labelled: Sequence[str] = ()) -> Reading | None:
    named, stated = find_ingredients(name), find_method(name)
    if not ((method := stated or usual_method(name)) and (ingredients := [*named, *labelled])):
        return None
    main = ingredients[0]
    with_part = [f"{part} {main}" if part in BEFORE else f"{main} {part}" for part in find_parts(name)]
    by_name, by_label = ([f"{main} and {other}" for other in each if other != main] for each in (named, labelled))
    source = ("name" if named else "name and ingredient labels") + ("" if stated else "; the usual method")
    return Reading(method, main, [*by_name, *with_part, *by_label], source)


def parted_objects(readings: Sequence[Reading]) -> list[str]:
    """Each dish's object. Dishes that would share a pair take a second ingredient, or a part, that is theirs alone."""
    objects = []
    for reading in readings:
        rivals = [each for each in readings if each is not reading and each[:2] == reading[:2]]
        own = (other for other in reading.others if rivals and not any(other in rival.others for rival in rivals))
        objects.append(next(own, reading.main))
    return objects


def _derive(dishes: Mapping[int, str], found: Mapping[str, Path], cache: Path) -> Path:
    """Write the table. It is named after its content and never overwritten, so edits made in place are safe too."""
    labelled = _from_labels(found) if {"ingrelabel.txt", "ingredientlist.txt"} <= set(found) else {}
    readings = {n: reading for n, dish in dishes.items() if (reading := read_dish(dish, labelled.get(n, ())))}
    objects = dict(zip(readings, parted_objects(list(readings.values()))))
    rows: list[tuple[object, ...]] = [("number", "dish", "attribute", "object", "source")]
    for number, dish in dishes.items():
        if reading := readings.get(number):
            rows.append((number, dish, reading.method, objects[number], reading.source))
        else:
            lacking = "ingredient" if find_method(dish) else "cooking method"
            rows.append((number, dish, "", "", f"left out: no {lacking} found"))
    content = as_csv(rows).encode("utf-8-sig")
    path = cache / "tables" / f"vireo172-{digest_bytes(content)[:8]}.csv"
    if not path.exists():
        write_bytes(path, content)
    return path


def _from_labels(found: Mapping[str, Path]) -> dict[int, list[str]]:
    """Each dish's ingredients, from the labels of its first photos."""
    ingredients, path = _lines(found["ingredientlist.txt"]), found["ingrelabel.txt"]
    photos: dict[int, list[np.ndarray]] = defaultdict(list)
    for row, line in enumerate(read_text(path).splitlines(), 1):
        if (place := _place(line)) and len(photos[place[0]]) < PHOTOS_READ:
            flags = place[1].replace(",", " ").split()[1:]
            if len(flags) != len(ingredients):
                raise PipelineError(f"{path} line {row} has {len(flags)} flags for {len(ingredients)} ingredients.")
            photos[place[0]].append(np.array(flags) == "1")
    return {number: labelled_ingredients(dict(zip(ingredients, np.mean(own, 0)))) for number, own in photos.items()}

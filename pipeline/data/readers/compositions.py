"""Datasets that label photos by dish, with a table that makes each dish a (cooking method, ingredient) pair."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.data.manifest import BadRows, Draw, Label, Manifest, Problem, Shape, spelling_key
from pipeline.data.readers.labels import classes_of
from pipeline.data.readers.sheet import read_rows
from pipeline.data.readers.table import WORDS
from pipeline.utils.errors import PipelineError, some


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

"""A menu of plain dishes drawn from a cached dataset: accuracy, the harm of adding dishes, and turning others away.

Each draw trains `best` on 24 dishes and then adds 8, as `pipeline train` and `pipeline menu add` would. A dish's
first 20 photos, in a fixed order, are for training or adding, and the rest are the test's questions. `--tune` tries
the prototypes' constants within those first 20 alone.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import support
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from pipeline import api
from pipeline.config import read_settings
from pipeline.data.manifest import NO_DISH
from pipeline.data.readers.sheet import as_csv
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.source import FeatureSpec, ShardSource
from pipeline.methods.prototypes import Constants
from pipeline.model.head import Head
from pipeline.model.heads import make_head
from pipeline.model.item import pack
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.record import Example
from pipeline.model.run import Run
from pipeline.scoring.prediction import Answers
from pipeline.utils.hardware import Hardware

OLD, NEW, KNOWN, LEAST_QUESTIONS = 24, 8, 20, 5
TRIED = {"text_photos": (2.0, 4.0, 8.0), "lift": (1.0, 1.5, 3.0), "text_weight": (4.0, 16.0)}


class Photos:
    """The rows of a cached dataset, by dish."""

    def __init__(self, cache: Path, settings: dict) -> None:
        self.cache, (self.dataset, self.config) = Cache(cache), find_dataset(Cache(cache), settings)
        self.manifest, rows, generator = self.dataset.manifest, defaultdict(list), np.random.default_rng(0)
        for row, label in enumerate(self.manifest.labels):
            rows[self.manifest.spelling(label)].append(row)
        self.rows = {dish: generator.permutation(own) for dish, own in sorted(rows.items())}

    def source(self, rows: np.ndarray) -> ShardSource:
        return ShardSource(self.cache, self.dataset, rows, Hardware.find())

    def answers(self, head: Head, rows: np.ndarray) -> Answers:
        return Answers.join([head.answers(batch) for batch in head.stream(self.source(rows))])

    def vectors(self, rows: np.ndarray) -> np.ndarray:
        return self.source(rows).read(FeatureSpec(0)).cpu().numpy()

    def add(self, menu: Menu, dish: str | None, rows: np.ndarray) -> None:
        """As `menu add` would, or with no dish `menu off-menu`, but from the cached vectors."""
        label, name = menu.identify(dish) if dish else (NO_DISH, "")
        digests, vectors = [self.dataset.digests[row] for row in rows], self.vectors(rows) if len(rows) else ()
        menu.keep({}, {digest: Example(pack(vector)) for digest, vector in zip(digests, vectors)}, {})
        menu.add(label, name, digests)

    def draw(self, seed: int) -> tuple[list[str], list[str], list[str]]:
        """The menu's dishes, those to add, and all others."""
        enough = [dish for dish, rows in self.rows.items() if len(rows) >= KNOWN + LEAST_QUESTIONS]
        chosen = np.random.default_rng(seed).permutation(enough)[: OLD + NEW].tolist()
        return chosen[:OLD], chosen[OLD:], [dish for dish in self.rows if dish not in chosen]

    def train(self, dishes: list[str], count: int, table: Path, runs: Path) -> Run:
        rows = [(self.manifest.images[row], dish) for dish in dishes for row in self.rows[dish][:count]]
        table.write_text(as_csv([("image", "label"), *rows]))
        fixed = {"backbone": self.config.backbone, "views": ["original"], "precision": self.config.precision}
        return Run.open(api.train("best", dataset=table, cache=self.cache.root, runs=runs, settings=fixed))


def measure(photos: Photos, run: Run, model: Model, draw: tuple, count: int, asked: slice, strangers: slice) -> dict:
    (old, new, others), result = draw, {}

    def answers(menu: Menu, dishes: list[str], part: slice = asked) -> tuple[float, float]:
        """Top-1 and the share called off the menu."""
        head = make_head(model, menu)
        rows, truth = zip(*((row, dish) for dish in dishes for row in photos.rows[dish][part]))
        found = photos.answers(head, rows)
        names = np.array([item.name for item in menu])[found.choices[:, 0]]
        return 100 * np.mean(names == truth), 100 * found.off_menu.mean()

    result["top-1"], away = answers(Menu(run), old)
    result["on-menu photos kept"], result["others turned away"] = 100 - away, answers(Menu(run), others, strangers)[1]
    for shots in (0, 1, 5, count):
        menu = Menu(run)
        for dish in new:
            photos.add(menu, dish, photos.rows[dish][:shots])
        result[f"{shots} photos: old dishes' loss"] = result["top-1"] - answers(menu, old)[0]
        result[f"{shots} photos: new dishes' top-1"] = answers(menu, new)[0]
    return result


def logistic_regression(photos: Photos, dishes: list[str]) -> float:
    """On the same unit vectors, with its penalty chosen by cross-validation."""

    def table(part: slice) -> tuple[np.ndarray, tuple]:
        rows, names = zip(*((row, dish) for dish in dishes for row in photos.rows[dish][part]))
        return (vectors := photos.vectors(rows)) / np.linalg.norm(vectors, axis=1, keepdims=True), names

    model = GridSearchCV(LogisticRegression(max_iter=300), {"C": [1, 10, 100]}, cv=3).fit(*table(slice(KNOWN)))
    return 100 * model.score(*table(slice(KNOWN, None)))


def menu_parser(description: str) -> argparse.ArgumentParser:
    parser = support.parser(description)
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--runs", type=Path, default="runs")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="such as dataset=... backbone=...")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--tune", action="store_true")
    return parser


def main() -> None:
    options, figures = menu_parser(__doc__).parse_args(), defaultdict(list)
    photos = Photos(options.cache, read_settings(assignments=options.set))
    count, asked = (14, slice(14, KNOWN)) if options.tune else (KNOWN, slice(KNOWN, None))
    with support.scratch() as folder:
        for seed in range(options.draws):
            draw = photos.draw(seed + 100 * options.tune)
            run = photos.train(draw[0], count, folder / "menu.csv", options.runs)
            model = Model.load(run, keep_texts=True)
            if options.tune:
                for name, value in ((name, value) for name, values in TRIED.items() for value in values):
                    model.prototypes[0].constants = replace(Constants(), **{name: value})
                    found = measure(photos, run, model, draw, count, asked, slice(0, 1))
                    figures[f"{name}={value:g}: loss and new top-1 at 0, 1, 5, 14"].append(
                        [v for k, v in found.items() if "photos:" in k]
                    )
                continue
            found = measure(photos, run, model, draw, count, asked, slice(-5, None))
            found["logistic regression's top-1"] = logistic_regression(photos, draw[0])
            for name, value in found.items():
                figures[name].append(value)
    support.show({name: np.mean(values, 0).round(1).tolist() for name, values in figures.items()}, options.json)


if __name__ == "__main__":
    main()

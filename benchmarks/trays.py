"""Bills, as means over seeds, on UNIMIB2016, on the cafeteria's plates or on the folder that `bowls.py` wrote.

With `--split val` no test photo is read, and that is how the settings were chosen. For the plates, it means
cross-validation on the training and validation plates.
"""

import argparse
import csv
import resource
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import support

from pipeline import api
from pipeline.config import build, read_settings
from pipeline.data.datasets import read_dataset
from pipeline.data.manifest import Box
from pipeline.data.readers.sheet import as_csv
from pipeline.serving.corrections import CorrectionStore
from pipeline.workflows.learn.command import DEFAULTS, TRAY_BACKBONES

FIGURES = ("bill", "surest_third", "unattended", "unattended_right", "taps", "taps_to_type", "f1", "whole", "map50")
EXAMPLES, CORRECTIONS = 5, 10


@dataclass(frozen=True)
class Tray:
    image: str
    portions: list[tuple[str, Box]]

    @property
    def dishes(self) -> list[str]:
        return [name for name, _ in self.portions]


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.folder = options, scratch, options.folder
        self.settings = DEFAULTS | {"backbone": options.backbone} | read_settings(assignments=options.set)
        self.plates = (self.folder / "plates.csv").exists()

    def read(self, folder: str) -> list[Tray]:
        manifest = read_dataset(build({"dataset": str(self.folder / folder)}), self.options.cache)
        portions = (manifest.portions_of(row) for row in range(len(manifest)))
        return [Tray(image, [(str(label), box) for label, box in own]) for image, own in zip(manifest.images, portions)]

    def split(self) -> tuple[list[Tray], list[Tray]]:
        """The trays to learn from, and those to ask about. With none of those, it is cross-validated."""
        if not self.plates:
            return self.read("train"), self.read(self.options.split)
        with (self.folder / "plates.csv").open() as file:
            tested = {str(self.folder / row["image"]) for row in csv.DictReader(file) if row["split"] == "test"}
        trays = self.read("voc")
        asked = [tray for tray in trays if tray.image in tested and self.options.split == "test"]
        return [tray for tray in trays if tray.image not in tested], asked

    def write(self, trays: list[Tray], boxes: bool = True) -> Path:
        """The plates' lists name each dish once, as `plates.csv` does. Those of the bowls give counts."""
        (folder := self.scratch / f"trays-{len(list(self.scratch.iterdir()))}").mkdir()
        if not boxes:
            lists = (sorted(set(tray.dishes)) if self.plates else tray.dishes for tray in trays)
            rows = [(tray.image, "|".join(dishes), "train") for tray, dishes in zip(trays, lists)]
            (folder / "lists.csv").write_text(as_csv([("image", "labels", "split"), *rows]))
            return folder / "lists.csv"
        names = sorted({name for tray in trays for name in tray.dishes})
        (folder / "classes.txt").write_text("\n".join(names))
        for number, tray in enumerate(trays):
            (folder / f"{number}.jpg").symlink_to(tray.image)
            lines = (
                f"{names.index(name)} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"
                for name, (left, top, right, bottom) in tray.portions
            )
            (folder / f"{number}.txt").write_text("\n".join(lines))
        return folder

    def train(self, dataset: Path, seed: int) -> tuple[Path, float]:
        """A run, and the seconds that training took after the photos were encoded."""
        stores, settings = {"cache": self.options.cache, "runs": self.scratch / "runs"}, self.settings | {"seed": seed}
        api.precompute(dataset, cache=self.options.cache, settings=self.settings)
        started = time.perf_counter()
        return api.train("locate", dataset=dataset, settings=settings, **stores), time.perf_counter() - started

    def evaluate(self, run: Path, trays: list[Tray], boxes: bool = True) -> dict:
        on, split = (self.write(trays, boxes), "test") if trays else (None, self.options.split)
        return api.evaluate(run, on=on, split=split, cache=self.options.cache, detailed=True)

    def bills(self, seed: int) -> Iterator[tuple[str, float | None]]:
        (known, asked), boxes, table = ([], []), not self.options.lists, self.folder / "trays.csv"
        if not table.exists():
            known, asked = self.split()
        run, seconds = self.train(self.write(known, boxes) if known else table, seed)
        found = self.evaluate(run, asked, boxes)
        yield from ((key, found.get(key)) for key in FIGURES)
        yield "training, s", seconds
        if self.plates or not (known and boxes):
            return
        yield (
            "strange trays stopped",
            100 - self.evaluate(run, self.read(f"{self.options.split}-strange"))["unattended"],
        )
        (photos,) = (self.folder / "added").iterdir()
        yield from self._added(run, photos.name, [photos], asked + self.read(f"{self.options.split}-added"))

    def left_out(self, dish: str, seed: int) -> Iterator[tuple[str, float | None]]:
        """A run that has seen no plate with a dish meets it as a stranger, and is then given a few photos of it."""
        known, asked = self.split()
        photos = [tray.image for tray in known if tray.dishes == [dish]][:EXAMPLES]
        asked = asked or [tray for tray in known if dish in tray.dishes and len(tray.dishes) > 1]
        run, _ = self.train(self.write([tray for tray in known if dish not in tray.dishes]), seed)
        strange = api.Recognizer.load(run).predict([tray.image for tray in asked if dish in tray.dishes][:40])
        yield "strange trays with an unknown box", 100 * np.mean([bool(each.unknown) for each in strange])
        yield from self._added(run, dish, photos, asked)

    def nights(self) -> Iterator[tuple[str, float]]:
        """`learn` on UNIMIB2016, and again after some trays that it lacked were corrected. Give it an empty cache."""
        with (self.folder / "trays.csv").open() as file:
            header, *rows = csv.reader(file)
        rows = [[str(self.folder / image), *rest] for image, *rest in rows]
        kept_back = list(dict.fromkeys(row[0] for row in rows if row[-1] == "test"))[:CORRECTIONS]
        table, store = self.scratch / "trays.csv", CorrectionStore(self.scratch / "corrections", 10**9)
        table.write_text(as_csv([header, *(row for row in rows if row[0] not in kept_back)]))
        yield from self._timed("from nothing", table, store.folder)
        for image in kept_back:
            store.store(Path(image).read_bytes(), "JPEG", [row[1] for row in rows if row[0] == image])
        yield from self._timed("the next night", table, store.folder)

    def _timed(self, night: str, *sources: Path) -> Iterator[tuple[str, float]]:
        stores = "--out", self.scratch / "model", "--cache", self.options.cache, "--runs", self.scratch / "runs"
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds, gigabytes = support.command("learn", *sources, *stores)
        yield f"{night}, minutes", seconds / 60
        yield f"{night}, CPU-minutes", (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / 60
        yield f"{night}, GB", gigabytes

    def trials(self, seed: int) -> list[Iterator[tuple[str, float | None]]]:
        if self.options.nights:
            return [self.nights()]
        return [self.left_out(dish, seed) for dish in self.options.leave_out] or [self.bills(seed)]

    def _added(self, run: Path, dish: str, photos: list, asked: list[Tray]) -> Iterator[tuple[str, float]]:
        def f1_by_dish() -> dict[str, float]:
            return {each["name"]: each["f1"] for each in self.evaluate(run, asked)["dishes"] if each["photos"]}

        before, recognizer = f1_by_dish(), api.Recognizer.load(run)
        recognizer.add(dish, photos)
        recognizer.save()
        after = f1_by_dish()
        yield "an added dish's F1", after[dish]
        yield "change in the others' F1", np.mean([after[name] - f1 for name, f1 in before.items()])


def tray_parser(description: str) -> argparse.ArgumentParser:
    parser = support.parser(description)
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--backbone", default=TRAY_BACKBONES)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    return parser


def main() -> None:
    parser = tray_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lists", action="store_true", help="learn from lists of dishes, and not from boxes")
    parser.add_argument("--leave-out", nargs="*", default=[], metavar="DISH", help="each in turn, and then add it")
    parser.add_argument("--nights", action="store_true", help="time `learn`, with --seeds 1 and an empty --cache")
    options, figures = parser.parse_args(), defaultdict(list)
    for seed in range(options.seeds):
        with support.scratch() as scratch:
            for found in Bench(options, scratch).trials(seed):
                for name, value in found:
                    figures[name] += [] if value is None else [round(float(value), 1)]
    means = {name: [round(float(np.mean(values)), 1), values] for name, values in figures.items() if values}
    support.show(means, options.json)


if __name__ == "__main__":
    main()

"""`locate` on the cafeteria's plates: from lists, from single dishes and from boxes, as means over seeds.

The folder holds `plates.csv` and `voc/`. `--tune` tries other settings, and reads no test photo.
"""

import argparse
import csv
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import support
from serve import service
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

from pipeline import api
from pipeline.config import read_settings
from pipeline.data.readers.sheet import as_csv
from pipeline.features.cache import Cache
from pipeline.features.source import FeatureSpec
from pipeline.methods.settings import LocateSettings
from pipeline.model.run import Run
from pipeline.workflows.evaluator import Evaluator

TRIED = {
    "width": (192, 512),
    "mixture_width": (64, 384),
    "damping": (0.1, 3.0),
    "smoothing": (0.05, 0.4),
    "ridge": (0.1, 2.0),
    "rounds": (16,),
    "lr": (0.003, 0.03),
    "dropout": (0.0, 0.5),
    "agreement": (0.0, 5.0),
}
EXAMPLES, SHRINKS = 3, (0.0, 0.5, 2.0)


class Plates:
    def __init__(self, options, scratch: Path) -> None:
        self.options, self.scratch, self.settings = options, scratch, read_settings(assignments=options.set)
        self.settings |= {"backbone": options.backbone, "views": ["original"], "precision": "int8"}
        with (options.folder / "plates.csv").open() as file:
            self.rows = [(options.folder / r["image"], r["labels"], r["split"]) for r in csv.DictReader(file)]
        self.singles = [row for row in self.rows if row[2] == "train" and "|" not in row[1]]
        api.precompute(options.folder / "voc", cache=options.cache, settings=self.settings)

    def table(self, name: str, rows: list) -> Path:
        (path := self.scratch / f"{name}.csv").write_text(as_csv([("image", "labels", "split"), *rows]))
        return path

    def train(self, dataset: Path, stage: str = "locate", **more) -> Path:
        return api.train(
            stage, dataset=dataset, cache=self.options.cache, runs=self.scratch / "runs", settings=self.settings | more
        )

    def evaluate(self, run: Path, **options) -> dict:
        return api.evaluate(run, cache=self.options.cache, **options)


def pooled_baseline(plates: Plates, run: Path) -> list[float]:
    """A logistic regression for each dish on the pooled vector, with its penalty and threshold from validation."""
    evaluator, sets = Evaluator(Run.open(run), Cache(plates.options.cache)), {}
    manifest = evaluator.manifest
    shown = MultiLabelBinarizer().fit_transform([list(map(str, manifest.shown(row))) for row in range(len(manifest))])
    vectors = evaluator.source(np.arange(len(manifest))).read(FeatureSpec(0)).numpy()
    train, val, test = map(manifest.rows, ("train", "val", "test"))
    vectors = StandardScaler().fit(vectors[train]).transform(vectors)
    for penalty in (0.01, 0.1, 1):
        model = OneVsRestClassifier(LogisticRegression(C=penalty, max_iter=300)).fit(vectors[train], shown[train])
        sets |= {(penalty, cut): model.predict_proba(vectors) > cut for cut in (0.1, 0.2, 0.3, 0.4, 0.5)}
    best = max(sets.values(), key=lambda found: f1_score(shown[val], found[val], average="micro"))
    return [100 * f1_score(shown[test], best[test], average="micro"), 100 * (best == shown)[test].all(1).mean()]


def added_dish(plates: Plates, dish: str, asked: Path, shrinks: tuple) -> list[float]:
    """Its F1, in a run that has seen no photo of it, once a few are added to the menu."""
    run = plates.train(plates.table(f"without {dish}", [row for row in plates.rows if dish not in row[1].split("|")]))
    recognizer = api.Recognizer.load(run)
    recognizer.add(dish, [row[0] for row in plates.singles if row[1] == dish][:EXAMPLES])
    recognizer.save()
    found = (plates.evaluate(run, on=asked, detailed=True, settings={"locate.shrink": each}) for each in shrinks)
    return [each["f1"] for report in found for each in report["dishes"] if each["name"] == dish]


def service_ratio(plates: Plates, runs: list[Path]) -> list[float]:
    """The median milliseconds for a photo through each run's service, and their ratio. The two take turns."""
    folders = [
        Path(api.export(run, plates.scratch / run.name, int8=True, cache=plates.options.cache).folder) for run in runs
    ]
    with service(folders[0]) as (first, _), service(folders[1]) as (second, _):
        times = [
            [
                support.seconds(
                    lambda c=c, p=row[0]: c.post("/predict", files={"photo": p.read_bytes()}).raise_for_status()
                )
                for c in (first, second)
            ]
            for row in plates.rows[:40]
        ]
    trays, single = 1000 * np.median(times, 0)
    return [trays, single, trays / single]


def tray_parser(description: str) -> argparse.ArgumentParser:
    parser = support.parser(description)
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--backbone", default="siglip-b16")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    return parser


def main() -> None:
    parser = tray_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tune", nargs="*", metavar="KEY", help="all the settings, or these")
    parser.add_argument("--added", action="store_true", help="leave out each dish in turn, and add it to the menu")
    parser.add_argument("--service", action="store_true", help="time the service beside a single-dish export")
    options, figures = parser.parse_args(), defaultdict(list)
    with support.scratch() as scratch:
        plates = Plates(options, scratch)
        lists, singles = plates.table("lists", plates.rows), plates.table("singles", plates.singles)
        known = [(*row[:2], "train") for row in plates.rows if row[2] != "test"]
        every, trays = plates.table("known", known), plates.table("trays", [r for r in known if "|" in r[1]])
        if options.tune is not None and not options.added:
            for key, value in [("", None), *((each, value) for each in options.tune or TRIED for value in TRIED[each])]:
                more = {f"locate.{key}": value} if key else {}
                found = (
                    plates.evaluate(plates.train(every, **more)),
                    plates.evaluate(plates.train(singles, **more), on=trays),
                )
                figures[f"{key}={value}: held-out F1 and whole, from lists and from singles"].append(
                    [each[name] for each in found for name in ("f1", "whole")]
                )
        for seed in range(options.seeds * (options.tune is None)):
            for name, dataset in {"lists": lists, "singles": singles, "boxes": options.folder / "voc"}.items():
                started, run = time.perf_counter(), plates.train(dataset, seed=seed)
                figures[f"{name}: training, s"].append(time.perf_counter() - started)
                found = plates.evaluate(run, on=lists if name == "singles" else None)
                if name == "boxes":
                    figures["boxes: mAP50 on val, on test"].append(
                        [plates.evaluate(run, split="val")["map50"], found["map50"]]
                    )
                else:
                    figures[f"{name}: F1, whole"].append([found["f1"], found["whole"]])
            if not seed:
                figures["pooled: F1, whole"].append(pooled_baseline(plates, plates.train(lists)))
        for dish in sorted({row[1] for row in plates.singles}) if options.added else ():
            asked, shrinks = (lists, (LocateSettings().shrink,)) if options.tune is None else (trays, SHRINKS)
            figures[f"F1 of a dish added with {EXAMPLES} photos, at shrink {shrinks}"].append(
                added_dish(plates, dish, asked, shrinks)
            )
        if options.service:
            runs = [plates.train(lists), plates.train(singles, "best")]
            figures["service: ms for a tray, for one dish, and their ratio"].append(service_ratio(plates, runs))
    support.show({name: np.mean(values, 0).round(2).tolist() for name, values in figures.items()}, options.json)


if __name__ == "__main__":
    main()

"""Every command that users call, through the command line, the Python API and the service, with real weights.

The photos are given as <dish>/*.jpg. Each count is a menu of its own, with 20 photos a dish.
"""

import subprocess
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import support
from torch.utils.data import DataLoader

from pipeline import api
from pipeline.data.readers.sheet import as_csv

A_DISH, NEW = 20, 10
Times = Iterator[tuple[str, float]]


def write_table(path: Path, photos: list[Path]) -> Path:
    path.write_text(as_csv([("image", "label"), *((photo, photo.parent.name) for photo in photos)]))
    return path


def command_line(photos: list[Path], later: list[Path], backbone: str, folder: Path) -> Times:
    table, cache, runs = folder / "labels.csv", ["--cache", folder / "cache"], ["--runs", folder / "runs"]
    precompute = ["precompute", "--dataset", write_table(table, photos), "--backbone", backbone, "--views", "original"]
    learn = ["learn", table, "--out", folder / "model", "--backbone", backbone, *cache, *runs]
    for name, line in {
        "check": ["check", "--dataset", table, *cache],
        "precompute": [*precompute, *cache],
        "precompute, nothing new": [*precompute, *cache],
        "train --stage best": ["train", "--stage", "best", *cache, *runs],
        "evaluate": ["evaluate", *cache, *runs],
        "predict, one photo": ["predict", later[0], *runs],
        "search": ["search", "grilled fish", *cache, *runs],
        "review": ["review", *cache],
        "report": ["report", "--out", folder / "report.html", *cache, *runs],
        "menu list": ["menu", "list", *runs],
        "export --int8": ["export", "--int8", "--out", folder / "export", *cache, *runs],
        "learn, from the cache": learn,
        "learn, nothing new": learn,
    }.items():
        yield name, support.command(*line)[0]
    write_table(table, photos + later)
    yield "learn, a few new photos", support.command(*learn)[0]


def python(photo: Path, folder: Path) -> Times:
    """In a process that has imported the package already."""
    cache, model = folder / "cache", folder / "model"
    yield "api.train", support.seconds(lambda: api.train("best", cache=cache, runs=folder / "more runs"))
    yield "api.evaluate", support.seconds(lambda: api.evaluate(model, cache=cache))
    yield "Recognizer, the first photo", support.seconds(lambda: api.Recognizer.load(model).predict(photo))
    recognizer = api.Recognizer.load(model)
    yield "Recognizer, each later one", median(support.seconds(lambda: recognizer.predict(photo)) for _ in range(9))

    items = api.features(split="train", cache=cache)
    np.save(folder / "tokens.npy", [item["tokens"].numpy() for item in DataLoader(items, None)])
    for name, rows in {"api.features": items, "np.memmap": np.load(folder / "tokens.npy", "c")}.items():
        epochs = (support.seconds(lambda rows=rows: sum(1 for _ in DataLoader(rows, 64, True))) for _ in range(5))
        yield f"{name}, an epoch", median(epochs)


def service(photo: Path, folder: Path) -> Times:
    line = [sys.executable, "-m", "pipeline", "serve", folder / "model", "--port", "0", "--corrections", folder / "c"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, cwd=support.ROOT) as process:
        try:
            said = []
            yield "serve, to start", support.seconds(lambda: said.append(process.stderr.readline()))
            with httpx.Client(base_url=said[0].split()[-1], trust_env=False, timeout=60) as client:

                def post(path: str, **fields: str) -> float:
                    files = {"photo": photo.read_bytes()}
                    return support.seconds(lambda: client.post(path, files=files, data=fields).raise_for_status())

                yield "POST /predict", median(post("/predict") for _ in range(9))
                yield "POST /corrections", post("/corrections", dish=photo.parent.name)
        finally:
            process.terminate()


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--counts", type=int, nargs="+", default=[60, 600], help="of photos")
    parser.add_argument("--backbone", default="siglip-b16")
    options, result = parser.parse_args(), dict[str, list[float]]()
    dishes = [own for dish in sorted(options.folder.iterdir()) if len(own := sorted(dish.glob("*.jpg"))) > A_DISH]
    for count in options.counts:
        menu = dishes[: count // A_DISH]
        photos, later = [each for own in menu for each in own[:A_DISH]], [own[A_DISH] for own in menu[:NEW]]
        result.setdefault("photos", []).append(len(photos))
        with support.scratch() as folder:
            commands = command_line(photos, later, options.backbone, folder)
            for name, seconds in chain(commands, python(later[0], folder), service(later[0], folder)):
                result.setdefault(name, []).append(round(seconds, 3))
    support.show(result, options.json)


if __name__ == "__main__":
    main()

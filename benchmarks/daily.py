"""The daily loop, on `menu.py`'s draws: whether "not ours" can be taught.

`--tune` tries its constant within each dish's first 20 photos. `--times` times the commands instead.
"""

import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import support
import torch
from menu import KNOWN, Photos, menu_parser

from pipeline.config import read_settings
from pipeline.methods.prototypes import Constants
from pipeline.model.heads import make_head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run

SHOWN, KEEP, NIGHTS = 3, 0.95, 3
TRIED = {"stranger": (1.0, 2.0, 3.0, 5.0)}


class Day:
    def __init__(self, photos: Photos, run: Run, draw: tuple, asked: slice, strangers: slice) -> None:
        self.photos, self.run, self.model = photos, run, Model.load(run, {"menu.keep": KEEP}, keep_texts=True)
        self.ours = photos.vectors(np.concatenate([photos.rows[dish][asked] for dish in draw[0]]))
        others = [dish for dish in draw[2] if len(photos.rows[dish]) >= KNOWN]
        self.taught = others[::2]
        self.strangers = [
            photos.vectors(np.concatenate([photos.rows[d][strangers] for d in others[i::2]])) for i in (0, 1)
        ]

    def turned_away(self, menu: Menu, vectors: np.ndarray) -> float:
        return make_head(self.model, menu)({self.model.pooled[0]: torch.from_numpy(vectors)}).off_menu.numpy().mean()

    def measure(self) -> dict[str, list[float]]:
        plain, taught, result = Menu(self.run), Menu(self.run), {}
        self.photos.add(taught, None, np.concatenate([self.photos.rows[dish][:SHOWN] for dish in self.taught]))
        for name, menu in {"before": plain, "after": taught}.items():
            ours, *strangers = (self.turned_away(menu, vectors) for vectors in (self.ours, *self.strangers))
            result[f"{name}: ours kept; strangers turned away, shown and never shown"] = [1 - ours, *strangers]
        return result


def times(photos: Photos, folder: Path, source: Path) -> dict[str, list[float]]:
    """Seconds, as the checkout `source` has the commands. The cache starts without the 20 new photos of each night."""
    dishes, where = photos.draw(0)[0], ["--cache", folder / "cache", "--runs", folder / "runs"]

    def copy(names: list[str], part: slice) -> None:
        for dish in names:
            (folder / "photos" / dish).mkdir(parents=True, exist_ok=True)
            for row in photos.rows[dish][part]:
                shutil.copy(photos.manifest.images[row], folder / "photos" / dish / f"{row}.jpg")

    def learn() -> float:
        return round(
            support.command("learn", folder / "photos", "--out", folder / "model", *where, source=source)[0], 1
        )

    copy(dishes, slice(KNOWN))
    result = defaultdict(list, {"480 photos": [learn()]})
    for night in range(NIGHTS):
        copy(dishes[:20], slice(KNOWN + night, KNOWN + night + 1))
        result["20 more"].append(learn())
        result["nothing changed"].append(learn())
        support.command("menu", "rename", dishes[night], f"special {night}", "--runs", folder / "runs", source=source)
        result["a change to the menu"].append(learn())
    return result


def main() -> None:
    parser = menu_parser(__doc__)
    parser.add_argument("--times", action="store_true")
    parser.add_argument("--against", type=Path, help="with --times, another checkout to time as well")
    options, figures = parser.parse_args(), defaultdict(list)
    photos = Photos(options.cache, read_settings(assignments=options.set))
    count, asked, strangers = (
        (14, slice(14, KNOWN), slice(SHOWN, 10)) if options.tune else (KNOWN, slice(KNOWN, None), slice(10, None))
    )
    tried = [{name: value} for name, values in TRIED.items() for value in values] if options.tune else [{}]
    with support.scratch() as folder:
        if options.times:
            sources = {"this": support.ROOT} | ({"other": options.against} if options.against else {})
            timed = {name: times(photos, folder / name, source) for name, source in sources.items()}
            rows = {f"{name}: {night}": seconds for name in timed for night, seconds in timed[name].items()}
            return support.show(rows, options.json)
        for seed in range(options.draws):
            draw = photos.draw(seed + 100 * options.tune)
            day = Day(
                photos,
                photos.train(draw[0], count, folder / "menu.csv", options.runs),
                draw,
                asked,
                strangers,
            )
            for change in tried:
                day.model.prototypes[0].constants = replace(Constants(), **change)
                for name, values in day.measure().items():
                    figures[f"{change or ''} {name}".strip()].append(values)
    return support.show(
        {name: (100 * np.mean(each, 0)).round(1).tolist() for name, each in figures.items()}, options.json
    )


if __name__ == "__main__":
    main()

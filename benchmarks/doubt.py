"""How many new photos are turned away or doubted, of a menu's own dishes and of strangers, on `menu.py`'s draws.

`--tune` tries the two thresholds on other draws, within each dish's first 20 photos.
"""

from collections import defaultdict
from itertools import product

import numpy as np
import support
from menu import KNOWN, Photos, menu_parser

from pipeline.config import read_settings
from pipeline.model.heads import make_head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run

COLUMNS = "ours off the menu, ours doubted, strangers doubted, strangers off the menu, our sure answers that are right"
TRIED = [{"menu.keep": keep, "menu.sure": sure} for keep, sure in product((0.98, 0.99), (0.85, 0.9, 0.95))]


def shares(photos: Photos, run: Run, settings: dict, ours: np.ndarray, strangers: np.ndarray) -> list[float]:
    """The `COLUMNS`, in percent."""
    head = make_head(Model.load(run, settings, keep_texts=True), Menu(run))
    own, other = photos.answers(head, ours), photos.answers(head, strangers)
    doubted, names = own.off_menu | own.unsure, np.array([item.name for item in head.items])
    right = names[own.choices[:, 0]] == [photos.manifest.spelling(photos.manifest.labels[row]) for row in ours]
    flags = own.off_menu, doubted, other.off_menu | other.unsure, other.off_menu, right[~doubted]
    return [100 * each.mean() for each in flags]


def main() -> None:
    options, figures = menu_parser(__doc__).parse_args(), defaultdict(list)
    photos = Photos(options.cache, read_settings(assignments=options.set))
    counts, asked = ((8, 14), slice(14, KNOWN)) if options.tune else ((8, KNOWN), slice(KNOWN, None))
    with support.scratch() as folder:
        for count, seed in product(counts, range(options.draws)):
            dishes, _, others = photos.draw(seed + 100 * options.tune)
            run = photos.train(dishes, count, folder / "menu.csv", options.runs)
            ours, strangers = (np.concatenate([photos.rows[dish][asked] for dish in side]) for side in (dishes, others))
            for settings in TRIED if options.tune else [{}]:
                figures[f"{count} photos a dish {settings or ''}"].append(
                    shares(photos, run, settings, ours, strangers)
                )
    result = {name: np.mean(values, 0).round(1).tolist() for name, values in figures.items()}
    support.show({"columns": COLUMNS} | result, options.json)


if __name__ == "__main__":
    main()

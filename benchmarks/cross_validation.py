"""Whether the top-1 that `train` reports without a test split is what new photos then get.

The labels are random first, so that the truth is known to be chance. Then they are those of `menu.py`'s draws.
"""

from collections import defaultdict

import numpy as np
import support
from menu import KNOWN, Photos, menu_parser

from pipeline.config import read_settings
from pipeline.model.heads import make_head
from pipeline.model.menu import Menu
from pipeline.model.model import Model


def main() -> None:
    parser = menu_parser(__doc__)
    parser.add_argument("--random", type=int, default=30, help="draws of 24 photos, with 3 random labels")
    options, figures = parser.parse_args(), defaultdict(list)
    photos = Photos(options.cache, read_settings(assignments=options.set))
    with support.scratch() as folder:
        for seed in range(options.draws):
            for count in (5, KNOWN):
                run = photos.train(dishes := photos.draw(seed)[0], count, folder / "menu.csv", options.runs)
                rows, truth = zip(*((row, dish) for dish in dishes for row in photos.rows[dish][KNOWN:]))
                head = make_head(Model.load(run), Menu(run))
                chosen = np.concatenate([batch.logs.argmax(1) for batch in head.stream(photos.source(rows))])
                fresh = np.mean([head.items[each].name == dish for each, dish in zip(chosen, truth)])
                figures[f"{count} photos a dish: reported, on new photos"].append([run.about.val["top1"], 100 * fresh])
        dishes = list(photos.rows)[:3]
        for seed in range(options.random):
            photos.rows = dict(zip(dishes, np.random.default_rng(seed).choice(len(photos.manifest), (3, 8), False)))
            run = photos.train(dishes, 8, folder / "menu.csv", options.runs)
            figures["random labels: reported, where chance is 33.3"].append([run.about.val["top1"]])
    errors = {name: zip(np.mean(each, 0), np.std(each, 0, ddof=1) / len(each) ** 0.5) for name, each in figures.items()}
    support.show(
        {name: ", ".join(f"{m:.1f} ± {e:.1f}" for m, e in both) for name, both in errors.items()}, options.json
    )


if __name__ == "__main__":
    main()

"""`pipeline review` on faults that are planted in a cached dataset, and its time and memory on many photos."""

from pathlib import Path

import numpy as np
import support
from menu import Photos

from pipeline import api
from pipeline.config import read_settings
from pipeline.data.readers.sheet import as_csv

FLIPPED = 0.05


def planted(photos: Photos, folder: Path) -> dict[str, float]:
    generator, images = np.random.default_rng(0), photos.manifest.images
    names = [photos.manifest.spelling(label) for label in photos.manifest.labels]
    flipped = {
        row: generator.choice([d for d in photos.rows if d != names[row]])
        for row in generator.permutation(len(images))[: int(FLIPPED * len(images))]
    }
    rows = [(image, flipped.get(row, names[row])) for row, image in enumerate(images)]
    (folder / "flipped.csv").write_text(as_csv([("image", "label"), *rows]))
    found = api.review(folder / "flipped.csv", cache=photos.cache.root, settings={"backbone": photos.config.backbone})
    suggested = {doubt.image: doubt.suggested for doubt in found.doubtful}
    caught = [row for row in flipped if images[row] in suggested]
    return {
        "labels flipped": len(flipped),
        "% of those listed": 100 * len(caught) / len(flipped),
        "% of those with the true dish suggested": 100
        * float(np.mean([suggested[images[r]] == names[r] for r in caught])),
        "other photos listed": len(suggested) - len(caught),
        "groups of near-duplicates as it came": len(found.duplicates),
    }


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="such as dataset=... backbone=...")
    parser.add_argument("--photos", type=int, help="instead, time the command on this many random vectors")
    options = parser.parse_args()
    with support.scratch() as folder:
        if options.photos:
            support.random_cache(folder / "cache", "food", [options.photos], support.model("clip-shallow"), grid=1)
            result = dict(zip(("seconds", "peak GB"), support.command("review", "--cache", folder / "cache", "--json")))
        else:
            result = planted(Photos(options.cache, read_settings(assignments=options.set)), folder)
    support.show(result, options.json)


if __name__ == "__main__":
    main()

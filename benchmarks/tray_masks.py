"""Whether SAM's masks or the depth map help `locate`, on the cafeteria's validation plates.

They may sharpen the regions of a run that had no boxes. Or they may cut out single dishes, to paste training trays.
"""

from pathlib import Path

import numpy as np
import support
import torch
import torch.nn.functional as F
from PIL import Image
from trays import Plates, tray_parser

from pipeline import api
from pipeline.data.images import load_image
from pipeline.encoders.views import unpack_mask
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.model.run import Run
from pipeline.scoring.graded import map50
from pipeline.scoring.prediction import find_portions
from pipeline.workflows.evaluator import Evaluator

EACH, PASTED, SIDE = 5, 60, 224


def foregrounds(plates: Plates, images: list[Path]) -> dict[str, np.ndarray]:
    """[N, 224, 224] from 0 to 1, in each of three ways. By depth, the nearer half is the foreground."""
    table, cache = plates.table("maps", [(image, "any", "train") for image in images]), Cache(plates.options.cache)
    api.precompute(table, cache=cache.root, settings=plates.settings | {"views": ["original", "foreground", "depth"]})
    (entry,) = find_dataset(cache, {"dataset": table})[0]
    masks, depth = (
        unpack_mask(torch.from_numpy(entry.rows(cache, "masks").read("mask"))),
        entry.rows(cache, "depth").read("depth"),
    )
    return {
        "neither": np.ones(depth.shape),
        "masks": 1.0 * masks.numpy(),
        "depth": 1.0 * (depth >= np.median(depth, (1, 2), keepdims=True)),
    }


def sharpened(plates: Plates) -> dict[str, float]:
    run = plates.train(plates.options.folder / "voc", **{"locate.box_steps": 0})
    evaluator, result = Evaluator(Run.open(run), Cache(plates.options.cache)), {}
    rows, graded = evaluator.graded("val")
    logs, _, regions = map(np.concatenate, zip(*evaluator.head.stream(evaluator.source(rows))))
    finer = F.interpolate(torch.from_numpy(regions).flatten(1, 2), 56, mode="bilinear").unflatten(1, (-1, 2)).numpy()
    for name, maps in foregrounds(plates, [evaluator.manifest.images[row] for row in rows]).items():
        weights = 0.25 + 0.75 * maps[:, None, None, 2::4, 2::4]
        result[f"mAP50, regions weighed by {name}"] = map50(
            list(map(find_portions, np.exp(logs), finer * weights)), graded.portions
        )
    return result


def pasted(plates: Plates) -> dict[str, float]:
    singles = [
        row
        for dish in sorted({row[1] for row in plates.singles})
        for row in [r for r in plates.singles if r[1] == dish][:EACH]
    ]
    asked = plates.table("asked", [(*row[:2], "test") for row in plates.rows if row[2] != "test" and "|" in row[1]])
    result = {"F1, nothing pasted": plates.evaluate(plates.train(plates.table("alone", singles)), on=asked)["f1"]}
    for name, maps in foregrounds(plates, [row[0] for row in singles]).items():
        rows, generator = [], np.random.default_rng(0)
        for number in range(PASTED):
            tray, chosen = (
                Image.new("RGB", (SIDE, SIDE), (205, 205, 210)),
                generator.choice(len(singles), generator.integers(2, 5), False),
            )
            for place, corner in zip(chosen, generator.permutation([(0, 0), (0, 1), (1, 0), (1, 1)]) * SIDE // 2):
                parts = load_image(str(singles[place][0])), Image.fromarray(np.uint8(255 * maps[place]))
                picture, mask = (each.resize((SIDE // 2, SIDE // 2)) for each in parts)
                tray.paste(picture, tuple(corner.tolist()), mask)
            tray.save(path := plates.scratch / f"{name}-{number}.png")
            rows.append((path, "|".join({singles[place][1] for place in chosen}), "train"))
        api.precompute(
            table := plates.table(name, singles + rows), cache=plates.options.cache, settings=plates.settings
        )
        result[f"F1, pasted with {name}"] = plates.evaluate(plates.train(table), on=asked)["f1"]
    return result


def main() -> None:
    options = tray_parser(__doc__).parse_args()
    with support.scratch() as scratch:
        plates = Plates(options, scratch)
        support.show(sharpened(plates) | pasted(plates), options.json)


if __name__ == "__main__":
    main()

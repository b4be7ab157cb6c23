"""How often the rule for the same photo finds copies and bursts, and how often it joins photos that differ.

The photos are given as <dish>/*.jpg. A plate is one of them in a bowl, under a fixed camera. Choose on
`--split val`, and report on `test`: no photo is in both.
"""

import io
from itertools import pairwise
from pathlib import Path

import bowls
import numpy as np
import support
from PIL import Image, ImageEnhance

from pipeline.data.images import load_image
from pipeline.data.sameness import are_copies, are_frames, thumbnail_of


def saved(picture: Image.Image, side: int, quality: int) -> Image.Image:
    (picture := picture.copy()).thumbnail((side, side), Image.Resampling.BILINEAR)
    picture.save(content := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(content)


def frame(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    """The camera turns by up to 2 degrees, moves by up to 2% of the frame, and exposes up to 8% more or less."""
    turned, margin = picture.rotate(random.uniform(-2, 2), Image.Resampling.BILINEAR), 0.04 * np.array(picture.size)
    shift = random.uniform(-0.5, 0.5, 2) * margin
    moved = turned.crop((*(margin + shift), *(picture.size - margin + shift)))
    return saved(ImageEnhance.Brightness(moved).enhance(random.uniform(0.92, 1.08)), 1024, 85)


def tray(photos: list[Path], radius: int) -> Image.Image:
    picture = bowls.bare_tray(random := np.random.default_rng(0))
    for photo, centre in zip(photos, [(400, 300), (130, 130), (670, 470)]):
        bowls.serve(picture, photo, np.array(centre), radius, random)
    return picture


def cases(paths: list[Path]) -> dict[str, list[tuple[Image.Image, Image.Image]]]:
    """The paths are in order, so a photo's neighbour is mostly of its own dish."""
    random, photos = np.random.default_rng(0), [load_image(str(path)) for path in paths]
    plates, trays = [tray([path], 250) for path in paths], [tray([path, *paths[:2]], 85) for path in paths]
    return {
        "saved as the page does": [(each, saved(each, 1024, 92)) for each in photos],
        "half the size, at quality 75": [(each, saved(each, max(each.size) // 2, 75)) for each in photos],
        "200 pixels, at quality 60": [(each, saved(each, 200, 60)) for each in photos],
        "frames of a photo": [(frame(each, random), frame(each, random)) for each in photos],
        "frames of a plate": [(frame(each, random), frame(each, random)) for each in plates],
        "frames of a tray": [(frame(each, random), frame(each, random)) for each in trays],
        "cropped by 5%": [(each, each.crop((each.width // 20, each.height // 20, *each.size))) for each in photos],
        "a fifth brighter": [(each, ImageEnhance.Brightness(each).enhance(1.2)) for each in photos],
        "other photos": list(pairwise(photos)),
        "other plates": list(pairwise(plates)),
        "trays that differ in one small bowl": list(pairwise(trays)),
    }


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--count", type=int, default=300)
    options = parser.parse_args()
    paths, result = sorted(options.folder.rglob("*.jpg"))[options.split == "test" :: 2], {}
    for name, pairs in cases(paths[:: max(1, len(paths) // options.count)][: options.count]).items():
        one, other = (np.array(list(map(thumbnail_of, side)), np.float32) for side in zip(*pairs))
        copies, frames = are_copies(one, other), are_frames(one, other)
        result[name] = f"copies {100 * copies.mean():.1f}%, one burst {100 * (copies | frames).mean():.1f}%"
    support.show(result, options.json)


if __name__ == "__main__":
    main()

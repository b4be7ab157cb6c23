"""The IoU of foreground masks against known outlines, with real weights.

Shoes are UT-Zappos's, on their own white. Bowls are composed as `bowls.py` does it, one to a tray, which is seen whole
or from near. Close-ups are the middles of recipes90's photos, and should stay whole. Cut-outs are shoes on a tray.
Choose on `--split val`, and report on `test`: no photo is in both.
"""

from collections.abc import Iterator
from pathlib import Path

import bowls
import numpy as np
import support
from PIL import Image, ImageDraw
from scipy import ndimage

from pipeline.config import build, read_settings
from pipeline.encoders.views import MAP_SIZE, unpack_mask
from pipeline.features.graph import Batch, Models, Photo, Reader, prepare, upstream
from pipeline.features.maps import Masks
from pipeline.utils.hardware import Hardware

Outlined = tuple[Image.Image, Image.Image]
"""A photo, and its true mask."""
WHITE, CLOSE_UP = 240, 0.4


def shoe(path: Path, random: np.random.Generator) -> Outlined:
    photo = Image.open(path).convert("RGB")
    coloured = np.pad(np.asarray(photo).min(-1) < WHITE, 2)
    return photo, Image.fromarray(ndimage.binary_fill_holes(ndimage.binary_closing(coloured))[2:-2, 2:-2])


def cut_out(path: Path, random: np.random.Generator) -> Outlined:
    tray, outline, scale = bowls.bare_tray(random), Image.new("1", bowls.SIZE), random.uniform(2.5, 4.5)
    photo, mask = (each.resize([round(scale * side) for side in each.size]) for each in shoe(path, random))
    corner = tuple(random.integers(np.subtract(bowls.SIZE, photo.size).clip(1)).tolist())
    tray.paste(photo, corner, mask)
    outline.paste(mask, corner)
    return tray, outline


def bowl(path: Path, random: np.random.Generator) -> Outlined:
    tray, outline = bowls.bare_tray(random), Image.new("1", bowls.SIZE)
    ImageDraw.Draw(outline).ellipse(bowls.serve(tray, path, *bowls.places(1, False, random)[0], random), 1)
    return tray, outline


def near_bowl(path: Path, random: np.random.Generator) -> Outlined:
    tray, outline = bowl(path, random)
    box = np.array(outline.getbbox())
    margins = (box[2] - box[0]) * random.uniform(0.1, 0.5, 4) * [-1, -1, 1, 1]
    around = tuple((box + margins).clip(0, bowls.SIZE * 2).astype(int).tolist())
    return tray.crop(around), outline.crop(around)


def close_up(path: Path, random: np.random.Generator) -> Outlined:
    photo = Image.open(path).convert("RGB")
    photo = photo.crop(tuple(side * (1 + sign * CLOSE_UP) / 2 for sign in (-1, 1) for side in photo.size))
    return photo, Image.new("1", photo.size, 1)


def outlined(shoes: Path, food: Path, split: str, count: int) -> Iterator[tuple[str, list[Outlined]]]:
    kinds = {"shoes": (shoe, shoes), "cut-outs": (cut_out, shoes)}
    kinds |= {"bowls": (bowl, food), "near bowls": (near_bowl, food), "close-ups": (close_up, food)}
    for name, (make, folder) in kinds.items():
        half, random = sorted(folder.rglob("*.jpg"))[split == "test" :: 2], np.random.default_rng(list(name.encode()))
        yield name, [make(half[place], random) for place in random.permutation(len(half))[:count]]


def ious(masks: Masks, models: Models, examples: list[Outlined]) -> Iterator[float]:
    readers = [each for each in upstream([masks]).values() if isinstance(each, Reader)]
    for photo, outline in examples:
        found = unpack_mask(Batch(models, [masks], [prepare(Photo(photo), readers)])[masks]["mask"])[0].cpu().numpy()
        truth = np.asarray(outline.convert("L").resize((MAP_SIZE, MAP_SIZE))) > 127
        yield 100 * (found & truth).sum() / (found | truth).sum()


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("shoes", type=Path, help="UT-Zappos's folder of images")
    parser.add_argument("food", type=Path, help="recipes90's folder of images")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--count", type=int, default=60, help="photos of each kind")
    parser.add_argument("--precisions", nargs="+", default=["int8", "bfloat16", "float32"])
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    options, result = parser.parse_args(), {}
    kinds = dict(outlined(options.shoes, options.food, options.split, options.count))
    for precision in options.precisions:
        masks = Masks(build(read_settings(assignments=options.set)).masks, precision)
        models = Models(Hardware.find(precision=precision), int8=precision == "int8")
        result |= {f"{name}, {precision}": np.mean([*ious(masks, models, each)]).item() for name, each in kinds.items()}
    support.show(result, options.json)


if __name__ == "__main__":
    main()

"""`pipeline review` on faults that are planted in a cached dataset, and its time and memory on many photos."""

import io
from pathlib import Path

import numpy as np
import support
import torch
import torch.nn.functional as F
from menu import Photos
from PIL import Image, ImageEnhance

from pipeline import api
from pipeline.config import read_settings
from pipeline.data.images import load_image
from pipeline.data.readers.sheet import as_csv
from pipeline.features.pixels import PhotoEncoder
from pipeline.features.source import FeatureSpec
from pipeline.utils.hardware import Hardware
from pipeline.workflows.review import near_duplicates

FLIPPED, COPIES = 0.05, 10


def resaved(picture: Image.Image) -> bytes:
    picture.resize((picture.width * 3 // 4, picture.height * 3 // 4)).save(out := io.BytesIO(), "JPEG", quality=75)
    return out.getvalue()


EDITS = {
    "shrunk and saved again": resaved,
    "cropped by 5%": lambda picture: picture.crop((picture.width // 20, picture.height // 20, *picture.size)),
    "a fifth brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.2),
}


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
    result = {
        "labels flipped": len(flipped),
        "% of those listed": 100 * len(caught) / len(flipped),
        "% of those with the true dish suggested": 100
        * float(np.mean([suggested[images[r]] == names[r] for r in caught])),
        "other photos listed": len(suggested) - len(caught),
        "groups of near-duplicates as it came": len(found.duplicates),
    }
    encoder, spec = PhotoEncoder(photos.dataset, [photos.config], Hardware.find()), FeatureSpec(0, kind="tokens")
    tokens = torch.cat([batch[spec].half() for batch in photos.source(range(len(images))).stream([spec])])
    for name, edit in EDITS.items():
        originals = generator.permutation(len(images))[:COPIES]
        both = torch.cat(
            [tokens, encoder.source([edit(load_image(images[row])) for row in originals]).read(spec).half()]
        )
        cluster = near_duplicates(F.normalize(both[:, 0].float()), lambda rows, both=both: both[rows].float())
        result[f"% of copies found, {name}"] = 100 * float(np.mean(cluster[originals] == cluster[-COPIES:]))
    return result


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

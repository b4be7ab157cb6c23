"""A small dataset that the package draws itself, with true depth maps, so that everything runs without a download."""

import io
from pathlib import Path

from pipeline.config import Config, Settings
from pipeline.data.manifest import Label, Manifest
from pipeline.utils.files import write_bytes

DEPTH_MAPS = "depth"
SETTINGS: Settings = {
    "backbone": "siglip-b16",
    "prompts": {"batch_size": 8},
    "fusion": {"batch_size": 16},
    "debias": {"batch_size": 16},
    "hdaoe": {"batch_size": 8},
}
UNSEEN = {(0, 1): "val", (1, 0): "val", (2, 2): "val", (0, 3): "test", (1, 1): "test", (3, 2): "test"}
SEEN_PHOTOS = ("train", "train", "train", "val", "test")
UNSEEN_PHOTOS = 3


def read(config: Config, root: Path, cache: Path) -> Manifest:
    """Draws the files that `root` lacks."""
    import numpy as np

    from pipeline.data.named.scenes import ATTRIBUTES, OBJECTS, draw

    images, pairs, splits = [], [], []
    for a, attribute in enumerate(ATTRIBUTES):
        for o, object_ in enumerate(OBJECTS):
            for number, split in enumerate([UNSEEN[a, o]] * UNSEEN_PHOTOS if (a, o) in UNSEEN else SEEN_PHOTOS):
                paths = [root / folder / attribute / object_ / f"{number}.png" for folder in ("images", DEPTH_MAPS)]
                if not all(path.exists() for path in paths):
                    for path, picture in zip(paths, draw(attribute, object_, np.random.default_rng([a, o, number]))):
                        picture.save(content := io.BytesIO(), "PNG")
                        if not path.exists():
                            write_bytes(path, content.getvalue())
                images.append(str(paths[0]))
                pairs.append(Label(attribute, object_))
                splits.append(split)
    return Manifest("demo", images, pairs, splits)

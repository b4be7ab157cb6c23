"""Food-101 (Bossard, Guillaumin and Van Gool, ECCV 2014), with model-labelled compositions."""

from pathlib import Path

from pipeline.config import Config, Settings
from pipeline.data.images import list_images
from pipeline.data.manifest import Manifest, Problem, Shape
from pipeline.data.readers.class_names import compose, read_compositions
from pipeline.data.readers.sheet import read_rows
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.files import read_text

SETTINGS: Settings = {"fusion": {"alpha": 0.7}}
SHAPE = Shape(pairs=90, seen=32, held=8)
TABLE = Path(__file__).with_name("food101.csv")


def read(config: Config, root: Path, cache: Path) -> Manifest:
    folder = next((folder for folder in (root, root / "food-101") if (folder / "images").is_dir()), None)
    if not folder and config.data.download:
        folder = _download(root)
    if not folder:
        raise PipelineError(
            f"Food-101 is not in {root}. Add --download to fetch it there (5 GB, for scientific fair use only), "
            "or give --root the folder that holds images/<dish>/*.jpg."
        )
    shipped = [dish for _, (dish,) in read_rows(TABLE, {"dish": ("dish",)}, {})[1]]
    photos = {dish: list_images(folder / "images" / dish) for dish in shipped}
    pairs = read_compositions(Path(config.data.compositions or TABLE), shipped)
    manifest = compose("food101", photos, pairs, folder, SHAPE)
    lists = [path for path in (folder / "meta/train.txt", folder / "meta/test.txt") if path.is_file()]
    listed, present = sum(len(read_text(path).split()) for path in lists), sum(map(len, photos.values()))
    if present < listed:
        message = f"{folder} holds {present:,} of the {listed:,} photos that meta/ lists; those present are used."
        return manifest.noting(Problem("partial", message))
    return manifest


def _download(root: Path) -> Path:
    from torchvision.datasets import Food101

    try:
        Food101(root, download=True)
    except (OSError, RuntimeError) as error:
        raise PipelineError(f"Cannot download Food-101 to {root}: {first_line(error)}") from error
    return root / "food-101"

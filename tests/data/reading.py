"""Read a dataset as the commands do."""

from pathlib import Path

from pipeline.config import build
from pipeline.data.datasets import read_dataset, with_absolute_paths


def read(dataset="menu", **data):
    return read_dataset(build(with_absolute_paths({"dataset": dataset, "data": data})), Path("cache"))


def outcome(manifest):
    assert all(Path(image).is_file() for image in manifest.images)
    return sorted((manifest.spelling(label), split) for label, split in zip(manifest.labels, manifest.splits))

"""One dish of a menu, as a head needs it."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

from pipeline.data.manifest import OFF_MENU, Label, Manifest, spelling_key, tidy
from pipeline.features.dataset import CachedDataset
from pipeline.scoring.prediction import Dish

CORRECTIONS = "pins"
"""What a run's file of tensors calls the vectors and thumbnails of its corrections."""


def pack(array: np.ndarray, dtype: DTypeLike = "<f4") -> str:
    return base64.b64encode(array.astype(dtype).tobytes()).decode()


def unpack(text: str, dtype: DTypeLike = "<f4") -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype).copy()


@dataclass(frozen=True)
class MenuItem:
    label: Label
    name: str
    trained: Sequence[str] | None = None
    """The digests of its training photos; None if training did not know it."""
    examples: Mapping[str, str] = field(default_factory=dict)
    """The packed pooled vectors of the photos that were added, by digest. Each has all backbones side by side."""

    @cached_property
    def added(self) -> np.ndarray:
        """[K, D] those of them that it was not trained on."""
        trained = set(self.trained or ()) if self.examples else ()
        return np.array([unpack(vector) for digest, vector in self.examples.items() if digest not in trained])

    @property
    def dish(self) -> Dish:
        as_labelled = self.label.composed or spelling_key(self.name) == spelling_key(self.label.object)
        object_ = self.label.object if as_labelled else tidy(self.name)
        return Dish(self.name, self.label.attribute, object_, len(self.trained or ()) + len(self.added))


class CorrectedPhoto(NamedTuple):
    """A photo whose answer the user has given: a dish, or `NO_DISH` for "not ours"."""

    label: Label
    vector: str
    thumbnail: str = ""


def without(
    digests: Iterable[str], items: Sequence[MenuItem], corrections: Mapping[str, CorrectedPhoto]
) -> tuple[list[MenuItem], dict[str, CorrectedPhoto]]:
    """A menu as if some photos had never been added to it. A photo that is judged must not answer for itself."""
    gone = set(digests)
    kept = [replace(item, examples={d: v for d, v in item.examples.items() if d not in gone}) for item in items]
    return kept, {digest: photo for digest, photo in corrections.items() if digest not in gone}


def corrected_rows(manifest: Manifest) -> list[int]:
    """A dataset's corrections, and its photos of what is not on the menu."""
    corrected = set(manifest.corrections)
    return [
        row for row, split in enumerate(manifest.splits) if split == OFF_MENU or (row in corrected and split == "train")
    ]


def trained_corrections(dataset: CachedDataset, kept: Mapping[str, Tensor]) -> dict[str, CorrectedPhoto]:
    """By digest, from the pooled `vectors` of those rows, and their `thumbnails` if the run has them."""
    vectors = (pack(each.numpy()) for each in kept.get("vectors", ()))
    thumbnails = chain((pack(each.numpy(), np.uint8) for each in kept.get("thumbnails", ())), repeat(""))
    return {
        dataset.digests[row]: CorrectedPhoto(dataset.manifest.labels[row], vector, thumbnail)
        for row, vector, thumbnail in zip(corrected_rows(dataset.manifest), vectors, thumbnails)
    }


def trained_items(dataset: CachedDataset) -> list[MenuItem]:
    """The menu that training on a dataset gives."""
    manifest = dataset.manifest
    photos: dict[Label, list[str]] = {label: [] for label in manifest.vocabulary.labels}
    for row in manifest.rows("train"):
        for label in manifest.shown(row):
            photos[label].append(dataset.digests[row])
    return [MenuItem(label, manifest.spelling(label), digests) for label, digests in photos.items()]

"""The cache as a torch `Dataset`, for a training loop of one's own."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from pipeline.data.manifest import SPLITS
from pipeline.encoders.views import dequantize
from pipeline.features.cache import Cache
from pipeline.features.dataset import CachedFeatures
from pipeline.utils.errors import PipelineError, choose


class Item(dict[str, Any]):
    """One photo. It has a type of its own so that torch collates it through `_collate`."""


class Batch(Sequence[Item]):
    """Items that were read into one tensor for each key, and so need no stacking."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors["pair"])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        return Item({key: each[index] if each.ndim > 1 else int(each[index]) for key, each in self.tensors.items()})


def _collate(items: Sequence[Item], **_: object) -> dict[str, Tensor]:
    return items.tensors if isinstance(items, Batch) else default_collate(list(map(dict, items)))


default_collate_fn_map[Item] = _collate


class FeatureDataset(Dataset[Item]):
    """One split, in one view. It holds no open file, so it works with `num_workers`, and checks each row as it is read.

    An item has `tokens` [T, D] in float16, `pooled` [D] in float32, and its places in `attributes`, `objects` and
    `pairs` as `attribute`, `object` and `pair`. Those three lists, and `seen`, are the same for every split.
    """

    def __init__(self, cache: Cache, features: CachedFeatures, split: str, view: str) -> None:
        manifest, words = features.manifest, features.manifest.vocabulary
        choose("split", split, dict.fromkeys(SPLITS))
        if manifest.has_trays:
            raise PipelineError(
                f"Some photos of {manifest.name} show several dishes or none, so they have no one pair."
            )
        if not (rows := manifest.rows(split)):
            raise PipelineError(f"{manifest.name} has no {split} photos. `pipeline check` says what its splits hold.")
        self._rows = features.rows(cache, f"tokens-{view}")[rows]
        self.images = [manifest.images[row] for row in rows]
        self.attributes, self.objects = words.attributes, words.objects
        self.pairs = [(label.attribute, label.object) for label in words.labels]
        seen, place = set(words.seen), {label: number for number, label in enumerate(words.labels)}
        self.seen = [label in seen for label in words.labels]
        self._pair = np.array([place[manifest.labels[row]] for row in rows])
        self._words = np.array(words.number(words.labels))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        """What a `DataLoader` calls."""
        rows, places = self._rows[list(indices)], self._pair[list(indices)]
        tokens = torch.from_numpy(rows.read("tokens"))
        if tokens.dtype == torch.int8:
            tokens = dequantize(tokens, torch.from_numpy(rows.read("scale"))).half()
            pooled = torch.from_numpy(rows.read("pooled"))
        else:
            pooled = tokens[:, 0]
        attributes, objects, pairs = map(torch.as_tensor, (*self._words[places].T, places))
        return Batch(
            {"tokens": tokens, "pooled": pooled.float(), "attribute": attributes, "object": objects, "pair": pairs}
        )

    @cached_property
    def pooled(self) -> np.ndarray:
        """[N, D] in float32."""
        return self._rows.read("pooled").astype(np.float32)

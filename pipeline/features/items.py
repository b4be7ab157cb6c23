"""The cache as a torch `Dataset`, for a training loop of one's own."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from pipeline.data.manifest import SPLITS
from pipeline.encoders.views import dequantize
from pipeline.features.cache import Cache
from pipeline.features.dataset import CachedFeatures
from pipeline.utils.errors import PipelineError, choose


class FeatureDataset(Dataset[dict[str, Any]]):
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
        self._pair, self._words = np.array([place[manifest.labels[row]] for row in rows]), words.number(words.labels)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        pair = int(self._pair[index])
        tokens = torch.from_numpy(self._rows.read_one("tokens", index))
        if tokens.dtype == torch.int8:
            tokens = dequantize(tokens, torch.from_numpy(self._rows.read_one("scale", index))).half()
            pooled = torch.from_numpy(self._rows.read_one("pooled", index))
        else:
            pooled = tokens[0]
        attribute, object_ = self._words[pair]
        return {"tokens": tokens, "pooled": pooled.float(), "attribute": attribute, "object": object_, "pair": pair}

    @cached_property
    def pooled(self) -> np.ndarray:
        """[N, D] in float32."""
        return self._rows.read("pooled").astype(np.float32)

"""The frozen text tower, loaded only if some text has never been encoded."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pipeline.files import digest_value
from pipeline.frozen import text
from pipeline.frozen.backbones import find_again, load_text_tower, logit_scale
from pipeline.frozen.backbones.base import TextTower
from pipeline.frozen.description import Backbone
from pipeline.hardware import Hardware
from pipeline.store.shard import write_shard
from pipeline.store.shelf import Shelf

REMEMBERED_AT_ONCE = 20_000


class Language:
    def __init__(self, backbone: Backbone, hardware: Hardware, memory: Path | None = None, source: str | None = None):
        """Plain texts' features are kept under `memory` for other runs. `source` says where the weights now are."""
        self._recorded, self._source, self.hardware = backbone, source, hardware
        self._folder = memory and memory / digest_value([backbone.identity, hardware.half])[:16]

    @cached_property
    def backbone(self) -> Backbone:
        return find_again(self._recorded, self._source)

    @cached_property
    def tower(self) -> TextTower:
        return load_text_tower(self.backbone, self.hardware)

    def logit_scale(self) -> float:
        return logit_scale(self.backbone)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Unit features [texts, D]."""
        if not self._folder or len(texts) > REMEMBERED_AT_ONCE:
            return self._embed(texts)
        keys = [digest_value(text.spoken(entry)) for entry in texts]
        shelf = Shelf(self._folder)
        if new := {key: entry for key, entry in zip(keys, texts) if key not in shelf}:
            write_shard(self._folder, list(new), {"features": self._embed(list(new.values())).cpu().numpy()})
        return torch.from_numpy(Shelf(self._folder).rows(keys).read("features")).to(self.hardware.device)

    def _embed(self, texts: Sequence[str]) -> Tensor:
        tower = self.tower
        with self.hardware.mixed():
            return text.embed(tower, texts)

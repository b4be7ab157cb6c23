"""The features of texts. The frozen text tower is loaded only if some text has never been encoded."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pipeline.encoders import text
from pipeline.encoders.backbones import find_again, load_text_tower, logit_scale
from pipeline.encoders.base import TextTower
from pipeline.encoders.description import Backbone
from pipeline.features import shard
from pipeline.features.cache import ShardSet
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware

log = logging.getLogger(__name__)

KEPT_AT_ONCE = 20_000
"""The texts of a larger request, such as a whole open world, are encoded and not kept."""


class TextEncoder:
    """It looks in its memory first, then in a store on disk that runs share, and only then asks the tower."""

    def __init__(self, backbone: Backbone, hardware: Hardware, store: Path | None = None, source: str | None = None):
        """`source` says where the weights now are."""
        self._recorded, self._source, self.hardware = backbone, source, hardware
        self.arithmetic = replace(hardware, half=False) if backbone.causal_text else hardware
        """For features that are kept. In 16 bits, a prompt that shares a row moves by 0.002 with its neighbours."""
        self._store = store and store / digest_value([backbone.identity, self.arithmetic.half])[:16]
        self.memory: dict[str, Tensor] = {}
        """Features by the digest of their text. A run saves these, so that it predicts without the tower."""

    @cached_property
    def backbone(self) -> Backbone:
        return find_again(self._recorded, self._source)

    @cached_property
    def tower(self) -> TextTower:
        return load_text_tower(self.backbone, self.arithmetic)

    def logit_scale(self) -> float:
        return logit_scale(self.backbone)

    def refuse_long(self, prompt: str) -> None:
        """For a text that someone has just typed, and can shorten. A dataset's label is cut instead."""
        if (
            digest_value(text.as_prompt(prompt)) not in self.memory
            and len(self.tower.tokenize(text.as_prompt(prompt))) > self.tower.longest
        ):
            raise PipelineError(
                f"The prompt '{prompt[:200]}' is longer than the {self.tower.longest} tokens that the text tower "
                "reads. Shorten the label or the text."
            )

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Unit features [texts, D]."""
        if len(texts) > KEPT_AT_ONCE:
            return self._encode(texts)
        keys = [digest_value(text.as_prompt(entry)) for entry in texts]
        if new := {key: entry for key, entry in zip(keys, texts) if key not in self.memory}:
            self.memory |= (
                self._through_store(new) if self._store else dict(zip(new, self._encode([*new.values()]).cpu()))
            )
        rows = [self.memory[key] for key in keys]
        return (torch.stack(rows) if rows else torch.zeros(0, self._recorded.width)).to(self.hardware.device)

    def _through_store(self, texts: Mapping[str, str]) -> dict[str, Tensor]:
        assert self._store
        shards, found = ShardSet(self._store), {}
        if held := [key for key in texts if key in shards]:
            try:
                found = dict(zip(held, torch.from_numpy(shards.rows(held).read("features"))))
            except (PipelineError, KeyError):
                log.warning("Some encoded texts in %s are damaged, and are encoded again", self._store)
                for path in shards.paths():
                    if not shard.is_intact(path):
                        shard.remove(path)
        if new := [key for key in texts if key not in found]:
            features = self._encode([texts[key] for key in new]).cpu()
            shard.write_shard(self._store, new, {"features": features.numpy()})
            found |= dict(zip(new, features))
        return found

    def _encode(self, texts: Sequence[str]) -> Tensor:
        tower = self.tower
        with self.arithmetic.mixed():
            return text.embed(tower, texts)

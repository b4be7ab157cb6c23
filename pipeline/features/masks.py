"""Foreground masks: SAM's regions chosen by a scorer, or the user's own."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pipeline.config import Masks as MaskSettings
from pipeline.data.maps import decode_mask
from pipeline.encoders.backbones import find_backbone
from pipeline.encoders.foreground import relevance, select
from pipeline.encoders.frame import Frame
from pipeline.encoders.sam import Segmenter
from pipeline.encoders.views import MAP_SIZE, pack_mask
from pipeline.encoders.weights import find_weights
from pipeline.features.graph import Arrays, Batch, Extractor
from pipeline.features.imported import Imported
from pipeline.features.models import Frozen
from pipeline.features.text import TextEncoder
from pipeline.features.tokens import Encoding, Pixels, Tokens
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import user_cache
from pipeline.utils.hardware import Hardware

WAYS_ON = (
    "Ways on: give a local folder or checkpoint with --set masks.model=PATH or masks.scorer=DIR, import your own "
    "masks with --masks DIR, or use fewer views: --views original."
)


class Masks(Extractor):
    name = "masks"
    row_bytes = MAP_SIZE**2 // 8

    def __init__(self, settings: MaskSettings, precision: str) -> None:
        self.settings = settings
        self.weights = find_weights(settings.model, WAYS_ON)
        try:
            scorer = find_backbone(settings.scorer)
        except PipelineError as error:
            raise PipelineError(f"masks.scorer: {str(error).splitlines()[0]}\n{WAYS_ON}") from error
        if not scorer.has_text:
            raise PipelineError(f"masks.scorer needs a text tower, which {scorer.name} lacks. Use siglip-b16.")
        self.scorer = scorer
        # The scorer must see the whole photo. If it is also the backbone, one pass serves both.
        whole = Pixels(replace(scorer.frame, crop=False))
        self.needs = (Pixels(Frame(settings.resolution)), Tokens(Encoding(scorer, whole, precision)))

    def describe(self) -> dict[str, Any]:
        chosen = self.settings.model_dump(exclude={"folder", "scorer"})
        return {"version": 1, **chosen, "model": self.weights.digest}

    def compute(self, batch: Batch) -> Arrays:
        settings, models = self.settings, batch.models
        words = models.get([self.id, "words"], lambda: self._words(models.hardware))
        segmenter = Frozen(self.id, lambda: Segmenter(self.weights, settings.resolution, settings.points))
        original, scored = (batch[extractor] for extractor in self.needs)
        count = len(settings.foreground)
        relevant = relevance(scored["tokens"][:, 1:], words[:count], words[count:])
        logits, quality = batch.run("masks", segmenter, original["pixels"])
        batch.watch("masks", relevant)
        return {"mask": pack_mask(select(logits, quality, relevant, settings.threshold))}

    def _words(self, hardware: Hardware) -> Tensor:
        texts = [f"a photo of {word}" for word in (*self.settings.foreground, *self.settings.background)]
        return TextEncoder(self.scorer, hardware, user_cache() / "texts").embed(texts)


class ImportedMasks(Imported):
    name = "masks"
    decode = staticmethod(decode_mask)
    row_bytes = Masks.row_bytes

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "imported": True}

    def convert(self, values: np.ndarray) -> dict[str, np.ndarray]:
        kept = Image.fromarray(values.astype(np.uint8) * 255)
        return {"mask": np.packbits(np.asarray(kept.resize((MAP_SIZE, MAP_SIZE), Image.Resampling.BILINEAR)) > 127, -1)}

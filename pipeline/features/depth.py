"""Depth maps: from a model, or the user's own."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from pipeline.config import Depth as DepthSettings
from pipeline.data.images import Unreadable
from pipeline.data.maps import decode_depth
from pipeline.encoders.depth import DepthEstimator, find_depth_model, normalize_depth
from pipeline.encoders.frame import Frame
from pipeline.encoders.views import MAP_SIZE
from pipeline.features.graph import Arrays, Batch, Extractor
from pipeline.features.imported import Imported
from pipeline.features.models import Frozen
from pipeline.features.tokens import Pixels


class Depth(Extractor):
    name = "depth"
    row_bytes = MAP_SIZE**2

    def __init__(self, settings: DepthSettings, precision: str, format_1: bool = False) -> None:
        (self.model, resample), self.precision = find_depth_model(settings), precision
        size = self.model.resolution
        self.needs = (Pixels(Frame(size) if format_1 else Frame(size, resample=resample)),)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self.model), "weights": self.model.weights.digest, "precision": self.precision}

    def compute(self, batch: Batch) -> Arrays:
        estimator = Frozen(self.id, lambda: DepthEstimator(self.model))
        (raw,) = batch.run("depth", estimator, batch[self.needs[0]]["pixels"])
        depth = normalize_depth(raw, self.model.near)
        return {"depth": depth, "flat": (depth.amax((1, 2)) == 0).to(torch.uint8)}


class ImportedDepth(Imported):
    name = "depth"
    decode = staticmethod(decode_depth)
    row_bytes = Depth.row_bytes

    def __init__(self, settings: DepthSettings) -> None:
        self.near = "low" if settings.near == "low" else "high"

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "imported": True, "near": self.near}

    def convert(self, values: np.ndarray) -> dict[str, np.ndarray]:
        if values.min() == values.max():
            raise Unreadable("the same depth everywhere")
        return {"depth": normalize_depth(torch.from_numpy(values)[None], self.near)[0].numpy()}

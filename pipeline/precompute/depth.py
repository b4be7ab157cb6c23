"""Depth maps: from a model, or the user's own."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from pipeline.config import Depth as DepthSettings
from pipeline.data.images import Unreadable
from pipeline.frozen.depth import DepthEstimator, find_depth_model, normalize_depth
from pipeline.frozen.frame import Frame
from pipeline.frozen.views import MAP_SIZE
from pipeline.precompute.graph import Arrays, Batch, Stage
from pipeline.precompute.imported import Imported
from pipeline.precompute.tokens import Pixels


class Depth(Stage):
    name = "depth"
    row_bytes = MAP_SIZE**2

    def __init__(self, settings: DepthSettings, precision: str) -> None:
        self.model, self.precision = find_depth_model(settings), precision
        self.needs = (Pixels(Frame(self.model.resolution)),)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self.model), "weights": self.model.weights.digest, "precision": self.precision}

    def compute(self, batch: Batch) -> Arrays:
        depth = batch.models.frozen(self.id, lambda: DepthEstimator(self.model))(batch[self.needs[0]]["pixels"])
        return {"depth": depth, "flat": (depth.amax((1, 2)) == 0).to(torch.uint8)}


class ImportedDepth(Imported):
    name = "depth"
    row_bytes = Depth.row_bytes

    def __init__(self, settings: DepthSettings) -> None:
        self.near = "low" if settings.near == "low" else "high"

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "imported": True, "near": self.near}

    def convert(self, values: np.ndarray) -> dict[str, np.ndarray]:
        if values.min() == values.max():
            raise Unreadable("the same depth everywhere")
        return {"depth": normalize_depth(torch.from_numpy(values)[None], self.near)[0].numpy()}

"""T_d of SalientFusion's Eq. 5: any depth model that transformers can load."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Depth
from pipeline.errors import PipelineError
from pipeline.files import read_json
from pipeline.frozen.description import Weights
from pipeline.frozen.standardize import Standardize
from pipeline.frozen.views import MAP_SIZE
from pipeline.frozen.weights import find_weights, from_pretrained, loading

WAYS_ON = (
    "Ways on: give a local folder or another model with --set depth.model=DIR, import your own maps with "
    "--depth-maps DIR, or use fewer views: --views original,foreground."
)

# Relative models and Depth Pro predict inverse depth; metric ones predict distance.
NEAR = {"depth_anything": "high", "dpt": "high", "depth_pro": "high", "glpn": "low", "zoedepth": "low"}
# Depth Anything's own 518 px costs four times as much, for detail that a 224 px view cannot show.
RESOLUTIONS = {"depth_anything": 266, "glpn": 480}


@dataclass(frozen=True)
class DepthModel:
    weights: Weights
    resolution: int
    near: str
    mean: list[float]
    std: list[float]


def find_depth_model(settings: Depth) -> DepthModel:
    weights = find_weights(settings.model, WAYS_ON)
    with loading(settings.model, WAYS_ON):
        config = read_json(Path(weights.path) / "config.json")
        preprocessing = read_json(Path(weights.path) / "preprocessor_config.json")
        kind, size = config["model_type"], preprocessing.get("size")
        resolution = settings.resolution or RESOLUTIONS.get(kind) or (size if isinstance(size, int) else size["height"])
    known = "low" if config.get("depth_estimation_type") == "metric" else NEAR.get(kind)
    if (near := known if settings.near == "auto" else settings.near) is None:
        raise PipelineError(f"Say whether {settings.model} gives near things high or low values: --set depth.near=high")
    mean, std = preprocessing.get("image_mean", [0.0] * 3), preprocessing.get("image_std", [1.0] * 3)
    return DepthModel(weights, resolution, near, mean, std)


def normalize_depth(depth: Tensor, near: str) -> Tensor:
    """Maps [B, H, W] to uint8 [B, MAP_SIZE, MAP_SIZE], each from 0 at its farthest to 255 at its nearest."""
    depth = F.interpolate(depth[:, None].float(), MAP_SIZE, mode="bilinear", antialias=True)[:, 0]
    depth = depth if near == "high" else -depth
    low, high = depth.amin((1, 2), keepdim=True), depth.amax((1, 2), keepdim=True)
    return (255 * (depth - low) / (high - low)).nan_to_num(0).round().to(torch.uint8)


class DepthEstimator(nn.Module):
    def __init__(self, description: DepthModel) -> None:
        from transformers import AutoModelForDepthEstimation

        super().__init__()
        self.standardize = Standardize(description.mean, description.std)
        self.model = from_pretrained(AutoModelForDepthEstimation, description.weights)
        self.near = description.near

    def forward(self, pixels: Tensor) -> Tensor:
        """Pixels [B, S, S, 3] in 0..255 to maps as `normalize_depth` gives them."""
        return normalize_depth(self.model(pixel_values=self.standardize(pixels)).predicted_depth, self.near)

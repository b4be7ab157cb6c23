"""T_d of SalientFusion's Eq. 5: any depth model that transformers can load."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Depth
from pipeline.encoders.base import Standardize
from pipeline.encoders.description import Weights
from pipeline.encoders.views import MAP_SIZE
from pipeline.encoders.weights import find_weights, from_pretrained, loading
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import read_json

ADVICE = (
    "To go on, give another model or a local folder, as in --set depth.model={}, import your own maps with "
    "--depth-maps DIR, or use fewer views: --views original,foreground."
)
OTHER_MODEL = "Intel/dpt-large"

# Relative models and Depth Pro predict inverse depth; metric ones predict distance.
NEAR = {"depth_anything": "high", "dpt": "high", "depth_pro": "high", "glpn": "low", "zoedepth": "low"}
# Depth Anything's own 518 px costs four times as much, for detail that a 224 px view cannot show.
RESOLUTIONS = {"depth_anything": 266, "glpn": 480}
MOST_ASPECT = 3


@dataclass(frozen=True)
class DepthModel:
    weights: Weights
    resolution: int
    near: str
    mean: list[float]
    std: list[float]

    @property
    def suits_int8(self) -> bool:
        """Other kinds have not been tried in 8 bits, and some are too large for one graph."""
        return read_json(Path(self.weights.path) / "config.json")["model_type"] in ("dpt", "depth_anything")


@dataclass(frozen=True)
class Resizing:
    """How a model's own processor resizes a photo."""

    resample: int
    step: int | None
    """If it keeps the photo's aspect, both sides become multiples of this."""

    def size(self, width: int, height: int, resolution: int) -> tuple[int, int]:
        """The side that needs the least scaling gets the `resolution`. Only a panorama is squeezed."""
        step = self.step or 1
        scale = min((resolution / height, resolution / width), key=lambda each: abs(1 - each))
        longest = MOST_ASPECT * resolution // step
        across, down = (step * min(max(1, round(scale * side / step)), longest) for side in (width, height))
        return across, down


def find_depth_model(settings: Depth) -> tuple[DepthModel, Resizing]:
    """The model with its own processor's scaling."""
    from transformers import AutoImageProcessor

    advice = ADVICE.format("DIR" if settings.model.startswith(OTHER_MODEL) else OTHER_MODEL)
    weights = find_weights(settings.model, advice)
    with loading(settings.model, advice):
        config = read_json(Path(weights.path) / "config.json")
        processor = AutoImageProcessor.from_pretrained(weights.path, trust_remote_code=False)
        kind, multiple = config["model_type"], getattr(processor, "size_divisor", None) or 1
        resolution = settings.resolution or RESOLUTIONS.get(kind) or -(-processor.size["height"] // multiple) * multiple
    # The DPT models that take raw pixel values are those trained on metric depth.
    metric = config.get("depth_estimation_type") == "metric" or (kind == "dpt" and not processor.do_rescale)
    if (near := ("low" if metric else NEAR.get(kind)) if settings.near == "auto" else settings.near) is None:
        raise PipelineError(f"Say whether {settings.model} gives near things high or low values: --set depth.near=high")
    scale = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 6)
    moments = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
    mean, std = ([value / scale for value in values] for values in moments)
    keeps_aspect = settings.aspect == "auto" and getattr(processor, "keep_aspect_ratio", False)
    resizing = Resizing(int(processor.resample), processor.ensure_multiple_of if keeps_aspect else None)
    return DepthModel(weights, resolution, near, mean, std), resizing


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
        blank = torch.zeros(1, 3, description.resolution, description.resolution)
        self.model = from_pretrained(
            AutoModelForDepthEstimation, description.weights, probe=lambda model: model(blank).predicted_depth
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        """Pixels [B, H, W, 3] in 0..255 to the model's own output [B, H, W]."""
        return (self.model(pixel_values=self.standardize(pixels)).predicted_depth,)

"""From photos to the three views, and from views to tokens (SalientFusion's Eqs. 5 and 6)."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from PIL import Image

from pipeline.config import Tokens as TokenSettings
from pipeline.frozen.backbones import load_image_encoder
from pipeline.frozen.compact import pool_grid, quantize
from pipeline.frozen.description import Backbone
from pipeline.frozen.frame import Frame
from pipeline.frozen.views import depth_view, foreground_view, unpack_mask
from pipeline.precompute.graph import Arrays, Batch, Photo, Source, Stage


class Pixels(Source):
    """The original view."""

    name = "original"

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def describe(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self.frame)}

    def prepare(self, photo: Photo, picture: Image.Image) -> dict[str, np.ndarray]:
        return dict(zip(("pixels", "box"), self.frame.cut(picture)))


class ForegroundView(Stage):
    name = "foreground"

    def __init__(self, original: Pixels, masks: Stage) -> None:
        self.needs = (original, masks)

    def describe(self) -> dict[str, Any]:
        return {"version": 1}

    def compute(self, batch: Batch) -> Arrays:
        original, masks = (batch[stage] for stage in self.needs)
        pixels, whole = foreground_view(original["pixels"], original["box"], unpack_mask(masks["mask"]))
        return {"pixels": pixels, "whole": whole.to(torch.uint8)}


class DepthView(Stage):
    name = "depth"

    def __init__(self, original: Pixels, depth: Stage) -> None:
        self.needs = (original, depth)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "colours": "jet"}

    def compute(self, batch: Batch) -> Arrays:
        original, depth = (batch[stage] for stage in self.needs)
        return {"pixels": depth_view(original["box"], depth["depth"], original["pixels"].shape[1])}


class Encoding(Stage):
    """One pass of the backbone over a view. It is never stored: `Tokens` and `Hidden` each take their part."""

    name = "encoding"

    def __init__(self, backbone: Backbone, view: Stage, precision: str) -> None:
        self.backbone, self.view, self.precision = backbone, view, precision
        self.needs = (view,)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "backbone": self.backbone.identity, "precision": self.precision}

    def compute(self, batch: Batch) -> Arrays:
        tails = [stage.blocks for stage in batch.wanted if isinstance(stage, Hidden) and stage.needs[0].id == self.id]
        encoder = batch.models.frozen(self.backbone.identity, lambda: load_image_encoder(self.backbone))
        view = batch[self.view]
        tokens, hidden = encoder(view["pixels"], tails)
        return {"tokens": tokens.half(), **{str(k): state.half() for k, state in hidden.items()}, **_flags(view)}


class Tokens(Stage):
    """All of a view's tokens in fp16. Token 0 is stored again as `pooled`, for methods that read nothing else."""

    def __init__(self, encoding: Encoding) -> None:
        self.name, self.needs, self.backbone = f"tokens-{encoding.view.name}", (encoding,), encoding.backbone
        self.row_bytes = 2 * (2 + self.backbone.grid**2) * self.backbone.width

    def describe(self) -> dict[str, Any]:
        return {"version": 1}

    def compute(self, batch: Batch) -> Arrays:
        encoded = batch[self.needs[0]]
        return {"tokens": encoded["tokens"], "pooled": encoded["tokens"][:, 0], **_flags(encoded)}


class SmallTokens(Stage):
    """Tokens on a coarser grid, in int8, or both. `pooled` stays as it was."""

    def __init__(self, full: Tokens, settings: TokenSettings) -> None:
        self.name, self.needs = full.name, (full,)
        self.grid, self.dtype = settings.grid or full.backbone.grid, settings.dtype
        width = full.backbone.width
        self.row_bytes = 2 * width + (1 + self.grid**2) * (width + 4 if self.dtype == "int8" else 2 * width)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "grid": self.grid, "dtype": self.dtype}

    def compute(self, batch: Batch) -> Arrays:
        full = batch[self.needs[0]]
        tokens = pool_grid(full["tokens"], self.grid)
        return full | (
            dict(zip(("tokens", "scale"), quantize(tokens))) if self.dtype == "int8" else {"tokens": tokens.half()}
        )


class Hidden(Stage):
    """The backbone's state before its last `blocks` blocks, from which `--stage tail` trains."""

    def __init__(self, encoding: Encoding, blocks: int) -> None:
        self.name, self.needs, self.blocks = f"hidden-{blocks}", (encoding,), blocks
        self.row_bytes = 2 * (1 + encoding.backbone.grid**2) * encoding.backbone.hidden_width

    def describe(self) -> dict[str, Any]:
        return {"version": 1}

    def compute(self, batch: Batch) -> Arrays:
        return {"hidden": batch[self.needs[0]][str(self.blocks)]}


def _flags(arrays: Arrays) -> Arrays:
    return {"whole": arrays["whole"]} if "whole" in arrays else {}

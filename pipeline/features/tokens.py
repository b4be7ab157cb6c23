"""From photos to the three views, and from views to tokens (SalientFusion's Eqs. 5 and 6)."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from pipeline.config import Tokens as TokenSettings
from pipeline.encoders.backbones import load_image_encoder
from pipeline.encoders.description import Backbone, Frame
from pipeline.encoders.views import depth_view, foreground_view, pool_grid, quantize, unpack_mask
from pipeline.features.graph import Arrays, Batch, Extractor, Frozen, Photo, Reader, upstream


class Pixels(Reader):
    """The original view."""

    name = "original"

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def describe(self) -> dict[str, Any]:
        return {"version": 1, **self.frame.describe()}

    def prepare(self, photo: Photo, picture: Image.Image) -> dict[str, np.ndarray]:
        return dict(zip(("pixels", "box"), self.frame.cut(picture)))


class ForegroundView(Extractor):
    name = "foreground"

    def __init__(self, original: Pixels, masks: Extractor) -> None:
        self.needs = (original, masks)

    def describe(self) -> dict[str, Any]:
        return {"version": 1}

    def compute(self, batch: Batch) -> Arrays:
        original, masks = (batch[extractor] for extractor in self.needs)
        pixels, whole = foreground_view(original["pixels"], original["box"], unpack_mask(masks["mask"]))
        return {"pixels": pixels, "whole": whole.to(torch.uint8)}


class DepthView(Extractor):
    name = "depth"

    def __init__(self, original: Pixels, depth: Extractor) -> None:
        self.needs = (original, depth)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "colours": "jet"}

    def compute(self, batch: Batch) -> Arrays:
        original, depth = (batch[extractor] for extractor in self.needs)
        return {"pixels": depth_view(original["box"], depth["depth"], original["pixels"].shape[1])}


class Encoding(Extractor):
    """One pass of the backbone over a view. It is never stored: `Tokens` and `Hidden` each take their part."""

    name = "encoding"

    def __init__(self, backbone: Backbone, view: Extractor, precision: str) -> None:
        self.backbone, self.view, self.precision = backbone, view, precision
        self.needs = (view,)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "backbone": self.backbone.identity, "precision": self.precision}

    def compute(self, batch: Batch) -> Arrays:
        own = [each for each in batch.wanted if any(need.id == self.id for need in each.needs)]
        tails = [each.blocks for each in own if isinstance(each, Hidden)]
        users = (each for each in upstream(batch.wanted).values() if isinstance(each, Tokens))
        # There is one int8 graph, so that the cache, `predict` and an export give the same vectors.
        patches = self.precision == "int8" or any(each.needs[0].id == self.id for each in users)
        encoder, view = Frozen(self.backbone.identity, lambda: load_image_encoder(self.backbone)), batch[self.view]
        outputs = [output.half() for output in batch.models.run(encoder, view["pixels"], tails, patches)]
        batch.watch(f"tokens of {self.backbone.name}", *outputs)
        return dict(zip(["tokens", *map(str, tails)], outputs)) | _flags(view)


class Pooled(Extractor):
    """The pooled vector alone, which saves projecting the patches. It is never stored."""

    def __init__(self, encoding: Encoding) -> None:
        self.name, self.needs = "pooled", (encoding,)

    def describe(self) -> dict[str, Any]:
        return {}

    def compute(self, batch: Batch) -> Arrays:
        return {"pooled": batch[self.needs[0]]["tokens"][:, 0]}


class Tokens(Extractor):
    """All of a view's tokens in fp16. Token 0 is stored again as `pooled`, for methods that read nothing else."""

    def __init__(self, encoding: Encoding) -> None:
        self.name, self.needs, self.backbone = f"tokens-{encoding.view.name}", (encoding,), encoding.backbone
        self.row_bytes = 2 * (2 + self.backbone.grid**2) * self.backbone.width

    def describe(self) -> dict[str, Any]:
        return {"version": 1}

    def compute(self, batch: Batch) -> Arrays:
        encoded = batch[self.needs[0]]
        return {"tokens": encoded["tokens"], "pooled": encoded["tokens"][:, 0], **_flags(encoded)}


class SmallTokens(Extractor):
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


class Hidden(Extractor):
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

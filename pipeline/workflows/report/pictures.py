"""A dataset's photos for the page, with their views and where the fusion attends (SalientFusion's Fig. 5)."""

import base64
import io
import math
import os
from dataclasses import dataclass, field

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from pipeline.data.images import Unreadable, as_rgb, decode, read_file
from pipeline.encoders.views import depth_view, foreground_view, unpack_mask
from pipeline.methods.salientfusion.model import SalientFusion
from pipeline.utils.digests import digest_bytes
from pipeline.workflows.evaluator import Evaluator

SIDE = 320


@dataclass(frozen=True)
class Picture:
    file: str
    address: str = ""
    fault: str = ""
    views: dict[str, str] = field(default_factory=dict)


class Pictures:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.entry = evaluator, evaluator.run.entries[0]
        self._folder = os.path.commonpath([os.path.dirname(image) for image in self.entry.manifest.images])

    def __call__(self, row: int, views: bool = False) -> Picture:
        file = os.path.relpath(path := self.entry.manifest.images[row], self._folder)
        try:
            if digest_bytes(content := read_file(path)) != self.entry.digests[row]:
                raise Unreadable("its file has been replaced since the run was trained")
            photo = as_rgb(decode(content))
        except Unreadable as error:
            return Picture(file, fault=str(error))
        others = (
            {name: _address(Image.fromarray(view)) for name, view in self._views(row, photo).items()} if views else {}
        )
        photo.thumbnail((SIDE, SIDE))
        return Picture(file, _address(photo), views=others)

    def _views(self, row: int, photo: Image.Image) -> dict[str, np.ndarray]:
        evaluator, entry, views = self.evaluator, self.entry, {}
        pixels, box = (torch.tensor(part)[None] for part in entry.backbone.frame.cut(photo))

        def stored(extractor: str, array: str) -> torch.Tensor:
            return torch.from_numpy(entry.rows(evaluator.cache, extractor)[[row]].read(array))

        if "masks" in entry.keys:
            views["foreground"] = foreground_view(pixels, box, unpack_mask(stored("masks", "mask")))[0][0].numpy()
        if "depth" in entry.keys:
            views["depth"] = depth_view(box, stored("depth", "depth"), entry.backbone.frame.size)[0].numpy()
        if isinstance(method := evaluator.model.method, SalientFusion) and method.fusion:
            with torch.no_grad(), method.context.hardware.heads():
                features = next(evaluator.source(np.array([row])).stream(method.reads))
                weights = method.fusion.summary(method.by_view(features))[1][0, 1:]
            views["attention"] = _heat(pixels[0].numpy(), weights.float().cpu().numpy())
        return views


def _heat(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The photo in grey, under colours that run from its least attended patch to its most."""
    grid = ((weights - weights.min()) / max(np.ptp(weights), 1e-9)).reshape(math.isqrt(len(weights)), -1)
    heat = np.asarray(Image.fromarray(grid).resize(pixels.shape[:2], Image.Resampling.BICUBIC)).clip(0, 1)
    return (0.4 * pixels.mean(-1, keepdims=True) + 0.6 * 255 * colormaps["inferno"](heat)[..., :3]).astype(np.uint8)


def _address(picture: Image.Image) -> str:
    picture.save(out := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(out.getvalue()).decode()

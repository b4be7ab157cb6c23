"""The extractors of foreground masks and depth maps: from a model, or from the user's own files."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.config import Depth as DepthSettings
from pipeline.config import Masks as MaskSettings
from pipeline.data.images import Unreadable
from pipeline.data.maps import decode_depth, decode_mask
from pipeline.encoders.backbones import find_backbone
from pipeline.encoders.depth import MOST_ASPECT, DepthEstimator, Resizing, find_depth_model, normalize_depth
from pipeline.encoders.description import Frame
from pipeline.encoders.sam import Segmenter, relevance, select_by_words, select_subject
from pipeline.encoders.views import MAP_SIZE, pack_mask
from pipeline.encoders.weights import find_weights
from pipeline.features.graph import Arrays, Batch, Extractor, Frozen, Models, Photo, Reader
from pipeline.features.text import TextEncoder
from pipeline.features.tokens import Encoding, Pixels, Tokens
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import user_cache

ADVICE = (
    "To go on, give a local folder or checkpoint with --set masks.model=PATH or masks.scorer=DIR, import your own "
    "masks with --masks DIR, or use fewer views: --views original."
)
SUBJECT_THRESHOLD, WORDS_THRESHOLD = 0.4, 0.83
FOOD = (
    "food, a meal, a dish, meat, dessert, vegetables, bread, cake, salad, soup, noodles, rice, seafood, "
    "fried food, sauce, fruit, pastry"
).split(", ")
TABLEWARE = (
    "a plate, an empty plate, a table, cutlery, a fork, a bowl, a napkin, a tablecloth, a glass, a wall, a hand, "
    "a person, a tray, a wooden table, paper, background, a white plate, a cup, a pan"
).split(", ")


class BadMap(Unreadable):
    """The photo is sound, but its mask or depth map is not."""


class Imported(Reader):
    decode: Callable[[bytes], np.ndarray]

    @cached_property
    def imports(self) -> list[str]:
        return [self.name]

    @abstractmethod
    def convert(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """A map [H, W] over the whole photo to the extractor's arrays."""

    def prepare(self, photo: Photo, picture: Image.Image) -> dict[str, np.ndarray]:
        file = photo.maps[self.name]
        try:
            values = self.decode(file.read())
            height, width = values.shape
            # A square is taken as the whole photo squeezed, which is how many models write their maps.
            if height != width and abs(np.log(width * picture.height / (height * picture.width))) > 0.05:
                raise Unreadable(
                    f"{width} × {height}, which is not the shape of the {picture.width} × {picture.height} photo"
                )
            return self.convert(values)
        except Unreadable as fault:
            raise BadMap(f"{file.path}: {fault}") from fault


class Masks(Extractor):
    """SAM's regions, chosen by the photo alone. With words, or a scorer that reads them, they are chosen by those."""

    name = "masks"
    row_bytes = MAP_SIZE**2 // 8

    def __init__(self, settings: MaskSettings, precision: str) -> None:
        self.weights, has_words = find_weights(settings.model, ADVICE), settings.foreground or settings.background
        try:
            self.scorer = scorer = find_backbone(settings.scorer or ("siglip-b16" if has_words else "dinov2-s14"))
        except PipelineError as error:
            raise PipelineError(f"masks.scorer: {str(error).splitlines()[0]}\n{ADVICE}") from error
        if has_words and not scorer.has_text:
            raise PipelineError(f"Words need a masks.scorer with a text tower, which {scorer.name} lacks.")
        self.resolution, self.points = settings.resolution, settings.points
        self.foreground, self.background = (
            (settings.foreground or FOOD, settings.background or TABLEWARE) if scorer.has_text else ([], [])
        )
        usual = WORDS_THRESHOLD if self.foreground else SUBJECT_THRESHOLD
        self.threshold = usual if settings.threshold is None else settings.threshold
        # The scorer must see the whole photo. If it is also the backbone, one pass serves both.
        whole = Pixels(replace(scorer.frame, crop=False) if self.foreground else scorer.frame.whole)
        self.needs = (Pixels(Frame(self.resolution)), Tokens(Encoding(scorer, whole, precision)))

    def describe(self) -> dict[str, Any]:
        regions = {"model": self.weights.digest, "resolution": self.resolution, "points": self.points}
        words = {"foreground": self.foreground, "background": self.background}
        return {"version": 1, **regions, "threshold": self.threshold, **words}

    def compute(self, batch: Batch) -> Arrays:
        regions = (self.weights, self.resolution, self.points)
        # In bfloat16, a twelfth of the pixels of SAM's regions change sides.
        segmenter = Frozen([self.weights.digest, *regions[1:]], lambda: Segmenter(*regions), in_bfloat16=False)
        original, scored = (batch[extractor] for extractor in self.needs)
        logits, quality = batch.run("masks", segmenter, original["pixels"])
        if not self.foreground:
            return {"mask": pack_mask(select_subject(logits, quality, scored["tokens"], self.threshold))}
        relevant = relevance(scored["tokens"][:, 1:], *self._words(batch.models))
        batch.watch("masks", relevant)
        return {"mask": pack_mask(select_by_words(logits, quality, relevant, self.threshold))}

    def _words(self, models: Models) -> tuple[Tensor, Tensor]:
        """Unit features of the foreground's words, and of the background's."""
        texts = [f"a photo of {word}" for word in (*self.foreground, *self.background)]
        encoder = TextEncoder(self.scorer, models.hardware, user_cache() / "texts")
        words = models.get([self.id, "words"], lambda: encoder.embed(texts))
        return words[: len(self.foreground)], words[len(self.foreground) :]


class ImportedMasks(Imported):
    name = "masks"
    decode = staticmethod(decode_mask)
    row_bytes = Masks.row_bytes

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "imported": True}

    def convert(self, values: np.ndarray) -> dict[str, np.ndarray]:
        kept = Image.fromarray(values.astype(np.uint8) * 255)
        return {"mask": np.packbits(np.asarray(kept.resize((MAP_SIZE, MAP_SIZE), Image.Resampling.BILINEAR)) > 127, -1)}


class ShapedPixels(Reader):
    """A photo in its own aspect. Its pixels are laid flat and padded, so that photos of any `shape` can be stacked."""

    name = "shaped"

    def __init__(self, resizing: Resizing, resolution: int) -> None:
        self.resizing, self.resolution = resizing, resolution

    def describe(self) -> dict[str, Any]:
        return {"version": 1, "size": self.resolution, **asdict(self.resizing)}

    def prepare(self, photo: Photo, picture: Image.Image) -> dict[str, np.ndarray]:
        width, height = self.resizing.size(*picture.size, self.resolution)
        pixels = np.asarray(picture.resize((width, height), self.resizing.resample)).reshape(-1, 3)
        room = MOST_ASPECT * self.resolution * (self.resolution + (self.resizing.step or 0))
        return {"pixels": np.pad(pixels, ((0, room - len(pixels)), (0, 0))), "shape": np.array([height, width])}


class Depth(Extractor):
    name = "depth"
    row_bytes = MAP_SIZE**2

    def __init__(self, settings: DepthSettings, precision: str, format_1: bool = False) -> None:
        (self.model, resizing), self.precision = find_depth_model(settings), precision
        size = self.model.resolution
        square = Pixels(Frame(size) if format_1 else Frame(size, resample=resizing.resample))
        self.needs = (ShapedPixels(resizing, size) if resizing.step else square,)

    def describe(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self.model), "weights": self.model.weights.digest, "precision": self.precision}

    def compute(self, batch: Batch) -> Arrays:
        given = batch[self.needs[0]]
        estimator = Frozen(self.id, lambda: DepthEstimator(self.model), "shape" not in given and self.model.suits_int8)
        depth = given["pixels"].new_empty(len(given["pixels"]), MAP_SIZE, MAP_SIZE)
        for rows, pixels in _by_shape(given):
            depth[rows] = normalize_depth(batch.run("depth", estimator, pixels)[0], self.model.near)
        return {"depth": depth, "flat": (depth.amax((1, 2)) == 0).to(torch.uint8)}


def _by_shape(given: Arrays) -> Iterator[tuple[Tensor | slice, Tensor]]:
    """Some rows of a batch, and their pixels [B, H, W, 3]."""
    if "shape" not in given:
        yield slice(None), given["pixels"]
        return
    for shape in given["shape"].unique(dim=0):
        rows, (height, width) = (given["shape"] == shape).all(1), shape.tolist()
        yield rows, given["pixels"][rows, : height * width].view(-1, height, width, 3)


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

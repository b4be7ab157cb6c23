"""What is recorded of a pretrained model, and how it wants a photo resized. This needs no torch."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL import Image

LARGEST_GRAPH = 2**31
"""The bytes that one ONNX file holds."""


@dataclass(frozen=True)
class Frame:
    """A square of `size` pixels: the centre of the photo if `crop`, else the whole photo squeezed."""

    size: int
    crop: bool = False
    resample: int = int(Image.Resampling.BICUBIC)
    short_side: int | None = None
    """What the photo's shorter side is scaled to before cropping, if that is more than `size`."""

    @property
    def whole(self) -> "Frame":
        """The same square, with nothing cut off."""
        return Frame(self.size, resample=self.resample)

    def describe(self) -> dict[str, int | bool]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def from_square(self, size: int, margin: int) -> np.ndarray:
        """[size, S] the weights by which `cut` resizes either axis of a square, less a margin, for use in a graph."""
        identity = Image.fromarray(np.eye(size, dtype=np.float32)[:, margin : size - margin])
        return np.array(identity.resize((self.size, size), self.resample))

    def cut(self, picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """Pixels [S, S, 3] uint8, and the box (left, top, right, bottom) they show, as fractions of the photo."""
        short, scaled = min(picture.size), self.short_side or self.size
        width, height = (scaled * side // short if self.crop else self.size for side in picture.size)
        # torchvision rounds the crop's corner to the nearest pixel, and transformers rounds it down.
        left, top = ((int if self.short_side else round)((side - self.size) / 2) for side in (width, height))
        box = np.array([left, top, left + self.size, top + self.size]) / [width, height, width, height]
        # Resizing only the box gives the pixels of resize-then-crop, and a long thin photo cannot exhaust memory.
        source = tuple((box * np.tile(picture.size, 2)).tolist())
        return np.asarray(picture.resize((self.size, self.size), self.resample, source)), box.astype(np.float32)


@dataclass(frozen=True)
class Weights:
    name: str
    path: str
    digest: str


@dataclass(frozen=True)
class Backbone:
    """All that is known of a backbone without loading it."""

    name: str
    family: str
    weights: Weights
    frame: Frame
    mean: list[float]
    std: list[float]
    grid: int
    width: int
    hidden_width: int
    blocks: int
    text_width: int
    """The width of the text tower's token embeddings; 0 without a text tower."""
    architecture: dict[str, Any]

    @property
    def has_text(self) -> bool:
        return self.text_width > 0

    @property
    def causal_text(self) -> bool:
        """Whether a token of the text tower sees only those before it, so that prompts can share their beginnings."""
        return self.family in ("open_clip", "timm") and not self.architecture["text"].get("no_causal_mask")

    @property
    def block_weights(self) -> int:
        """How many weights its blocks have: about 12 for each pair of a block's channels."""
        return 12 * self.blocks * self.hidden_width**2

    @property
    def suits_int8(self) -> bool:
        """Whether it is a plain transformer whose int8 graph fits in one file. timm's are often convolutional."""
        return self.family != "timm" and self.block_weights < 0.8 * LARGEST_GRAPH

    @property
    def identity(self) -> list[Any]:
        """What shapes its output. Not its name or place: the same weights elsewhere are the same backbone."""
        frame = list(self.frame.describe().values())
        return [self.family, self.weights.digest, frame, self.mean, self.std, self.architecture]

"""The resize and crop that a model was trained with."""

from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Frame:
    """A square of `size` pixels: the centre of the photo if `crop`, else the whole photo squeezed."""

    size: int
    crop: bool = False
    resample: int = int(Image.Resampling.BICUBIC)

    def cut(self, picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """Pixels [S, S, 3] uint8, and the box (left, top, right, bottom) they show, as fractions of the photo."""
        short = min(picture.size)
        width, height = (self.size * side // short if self.crop else self.size for side in picture.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        box = np.array([left, top, left + self.size, top + self.size]) / [width, height, width, height]
        # Resizing only the box gives the pixels of resize-then-crop, and a long thin photo cannot exhaust memory.
        source = tuple((box * np.tile(picture.size, 2)).tolist())
        return np.asarray(picture.resize((self.size, self.size), self.resample, source)), box.astype(np.float32)

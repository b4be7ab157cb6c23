"""Extractors whose maps come from the user's files instead of a model."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
from PIL import Image

from pipeline.data.images import Unreadable
from pipeline.features.graph import Photo, Reader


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

"""Find the copies of a photo, even those that were shrunk or saved again, by comparing thumbnails.

A backbone's features will not do: two trays under one camera can be as near to each other as a photo is to its copy.
"""

import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from pipeline.data.images import Unreadable, load_image
from pipeline.utils.errors import Unwritable
from pipeline.utils.files import write_bytes

SIDE, BLOCKS = 32, 4
MEMORY = "thumbnails-1.npz"
"""In the cache. It only saves time, and another kind of thumbnail gets another number."""
MEAN_BRIGHTNESS, PEAK_BRIGHTNESS, MEAN_COLOUR = 4.0, 20.0, 6.0
"""How far the thumbnails of a photo and its copy may differ, in levels of 255. `benchmarks/gate.py` measures both."""
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Copies:
    """Among some files, which are given as a path for each digest."""

    def __init__(self, files: Mapping[str, str], cache: Path) -> None:
        self._thumbnails = _thumbnails(files, cache / MEMORY)
        self._digests = list(self._thumbnails)
        self._colours = np.array([_colours(thumbnail) for thumbnail in self._thumbnails.values()])

    def of(self, digest: str) -> set[str]:
        """The digests of a photo's copies, with its own."""
        if (thumbnail := self._thumbnails.get(digest)) is None:
            return {digest}
        distances = np.square(self._colours - _colours(thumbnail)).mean(1)
        near = (self._digests[place] for place in np.flatnonzero(distances <= MEAN_COLOUR**2))
        return {other for other in near if _same_brightness(thumbnail, self._thumbnails[other])}


def thumbnail_of(picture: Image.Image) -> np.ndarray:
    """[SIDE, SIDE, 3] in uint8."""
    return np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def _colours(thumbnail: np.ndarray) -> np.ndarray:
    """The mean colour of each block. JPEG keeps colour only coarsely."""
    return thumbnail.reshape(BLOCKS, SIDE // BLOCKS, BLOCKS, SIDE // BLOCKS, 3).mean((1, 3), np.float32).ravel()


def _same_brightness(one: np.ndarray, other: np.ndarray) -> bool:
    difference = one @ LUMA - other @ LUMA
    return bool(np.square(difference).mean() <= MEAN_BRIGHTNESS**2 and abs(difference).max() <= PEAK_BRIGHTNESS)


def _thumbnails(files: Mapping[str, str], memory: Path) -> dict[str, np.ndarray]:
    """Of each file that can be read."""
    known: dict[str, np.ndarray] = {}
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(memory) as saved:
        known = dict(zip(saved["digests"].tolist(), saved["thumbnails"]))

    def make(digest: str) -> None:
        with suppress(Unreadable):
            known[digest] = thumbnail_of(load_image(files[digest]))

    count = len(known)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(make, files.keys() - known.keys()))
    if len(known) > count and (memory.parent / "format.json").is_file():
        np.savez(content := io.BytesIO(), digests=list(known), thumbnails=list(known.values()))
        with suppress(Unwritable):
            write_bytes(memory, content.getvalue())
    return {digest: known[digest] for digest in files if digest in known}

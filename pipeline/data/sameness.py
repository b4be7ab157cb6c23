"""The one rule for whether two photos are the same. It goes by their pixels.

Features cannot say so: under a fixed camera, or when training saw only photos from the web, every photo from the
counter is near every other.

A *copy* is a photo that was shrunk or saved again. It takes a correction's answer, so it must be nearly certain. A
*burst* is some frames of one scene. They share a fold and count once, so that rule may err towards joining.
`benchmarks/sameness.py` chose the limits, which are in levels of 255.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from zipfile import BadZipFile

import numpy as np
from PIL import Image

from pipeline.data.images import Unreadable, as_rgb, decode, read_file
from pipeline.data.splitting import units
from pipeline.utils.errors import Unwritable
from pipeline.utils.files import write_bytes

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
File = str | Callable[[], bytes | None]
"""A path, or a way to get a photo's bytes."""

SIDE, BLOCK = 24, 4
THUMBNAILS = "thumbnails-3.npz"
"""In the cache. It only saves time, and another kind of thumbnail gets another number."""
COPY_BRIGHTNESS, COPY_COLOUR = 6.0, 8.0
"""How far a copy may differ in any pixel's brightness, and in any block's colour. JPEG keeps colour only coarsely."""
BURST_NOISE, BURST_DETAIL = 2.0, 0.8
"""In no block may aligned frames differ by more than this noise, plus this share of how much the block varies."""
BURST_LAYOUT = 0.8
"""Only photos whose coarse layouts have at least this correlation are aligned."""
NEAREST, ALIGNING_STEPS, MOST_GAIN, AT_ONCE = 5, 5, 1.33, 256


def thumbnail_of(picture: Image.Image) -> np.ndarray:
    """[SIDE, SIDE, 3] in uint8."""
    return np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def are_copies(one: Array, other: Array) -> Array:
    """[N] from thumbnails [N, SIDE, SIDE, 3] in floats. It takes tensors too, so that an export can hold it."""
    difference = one - other
    too_bright = abs(_brightness(difference)) > COPY_BRIGHTNESS
    off_colour = abs(_block_means(difference, BLOCK)) > COPY_COLOUR
    return too_bright.sum((1, 2)) + off_colour.sum((1, 2, 3)) == 0


def are_frames(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """[N] whether thumbnails show one scene, but for a small move of the camera and a change of exposure."""
    # Highlights burn out in the brighter one, and only the darker can be lit to match that.
    swapped = (one.mean((1, 2, 3)) < other.mean((1, 2, 3)))[:, None, None, None]
    one, other = np.where(swapped, other, one), np.where(swapped, one, other)
    moved = _aligned(other, one)
    inner = (slice(None), *[slice(BLOCK // 2, -BLOCK // 2)] * 2)  # A move brings something new in at the edges.
    one, moved = one[inner], moved[inner]
    apart = np.sqrt(_block_means(np.square(one - moved), BLOCK).mean(-1))
    variance = _block_means(np.square(one), BLOCK) - np.square(_block_means(one, BLOCK))
    return (apart <= BURST_NOISE + BURST_DETAIL * np.sqrt(variance.clip(0).mean(-1))).all((1, 2))


def _brightness(pixels: Array) -> Array:
    return 0.299 * pixels[..., 0] + 0.587 * pixels[..., 1] + 0.114 * pixels[..., 2]


def _block_means(pixels: Array, block: int) -> Array:
    blocks = int(pixels.shape[1]) // block
    return pixels.reshape(-1, blocks, block, blocks, block, 3).mean((2, 4))


def _aligned(moving: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """`moving`, warped and lit to match `fixed`. This is Lucas and Kanade's method, for an affine warp."""
    count, target = len(fixed), _brightness(fixed)
    rows, columns = np.mgrid[:SIDE, :SIDE].astype(np.float32)
    place = np.stack([np.ones_like(rows), rows / SIDE - 0.5, columns / SIDE - 0.5], -1)
    slopes = np.concatenate([slope[..., None] * place for slope in np.gradient(target, axis=(1, 2))], -1)
    basis = np.concatenate([slopes, target[..., None], np.ones_like(target)[..., None]], -1)
    basis = basis[:, 1:-1, 1:-1].reshape(count, -1, 8)
    solver = np.linalg.inv(basis.mT @ basis + np.eye(8, dtype=np.float32)) @ basis.mT
    warp, moved = np.zeros((count, 2, 3), np.float32), moving
    for _ in range(ALIGNING_STEPS):
        error = (_brightness(moved) - target)[:, 1:-1, 1:-1].reshape(count, -1, 1)
        warp = (warp - (solver @ error)[:, :6].reshape(count, 2, 3)).clip(-SIDE / 8, SIDE / 8)
        down, across = np.einsum("nak,yxk->anyx", warp, place)
        moved = _sampled(moving, rows + down, columns + across)
    gains = np.median((fixed + 1) / (moved + 1), (1, 2), keepdims=True)
    return (moved * gains.clip(0.9, MOST_GAIN)).clip(max=255)


def _sampled(pictures: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each picture at its own places [N, SIDE, SIDE], by bilinear interpolation."""
    (down, top), (across, left) = (np.modf(each.clip(0, SIDE - 1.001)) for each in (rows, columns))
    corner = (np.arange(len(pictures))[:, None, None] * SIDE + top.astype(int)) * SIDE + left.astype(int)
    pixels, down, across = pictures.reshape(-1, 3), down[..., None], across[..., None]
    upper, lower = (pixels[at] * (1 - across) + pixels[at + 1] * across for at in (corner, corner + SIDE))
    return upper * (1 - down) + lower * down


class Thumbnails:
    """Of some files, which are given by digest. One that cannot be read is like no other."""

    def __init__(self, files: Mapping[str, File], cache: Path) -> None:
        known = _remembered(files, cache / THUMBNAILS)
        self._digests = sorted(files.keys() & known.keys())
        self._place = {digest: place for place, digest in enumerate(self._digests)}
        self._pixels = np.array([known[digest] for digest in self._digests], np.uint8).reshape(-1, SIDE, SIDE, 3)
        self._colours = _block_means(self._pixels, BLOCK).reshape(-1, 3 * (SIDE // BLOCK) ** 2).astype(np.float32)

    def __contains__(self, digest: str) -> bool:
        return digest in self._place

    def copies_of(self, digest: str) -> set[str]:
        """The digests of a photo's copies, with its own."""
        if (own := self._place.get(digest)) is None:
            return {digest}
        near = np.flatnonzero(abs(self._colours - self._colours[own]).max(1) <= COPY_COLOUR)
        copies = are_copies(self._pixels[near].astype(np.float32), self._pixels[[own]].astype(np.float32))
        return {self._digests[place] for place in near[copies]}

    def bursts(self, digests: Sequence[str]) -> list[str]:
        """For each photo, the least digest of its burst."""
        layouts = self._colours - self._colours.mean(1, keepdims=True)
        layouts /= np.linalg.norm(layouts, axis=1, keepdims=True) + 1e-3
        links: list[list[int]] = []
        for start in range(1, len(layouts), AT_ONCE):
            later = np.arange(start, min(start + AT_ONCE, len(layouts)))
            alike = layouts[later] @ layouts[: later[-1]].T
            alike[:, start:][np.arange(start, later[-1]) >= later[:, None]] = -1
            nearest = np.argpartition(-alike, min(NEAREST, later[-1]) - 1)[:, :NEAREST]
            rows, ranks = np.nonzero(np.take_along_axis(alike, nearest, 1) >= BURST_LAYOUT)
            if len(pairs := np.c_[later[rows], nearest[rows, ranks]]):
                one, other = self._pixels[pairs.T].astype(np.float32)
                links += pairs[are_copies(one, other) | are_frames(one, other)].tolist()
        linked = [self._digests[place] for pair in links for place in pair]
        first = dict(zip(linked, units(linked, [str(end // 2) for end in range(len(linked))])))
        return [first.get(digest, digest) for digest in digests]


def _remembered(files: Mapping[str, File], memory: Path) -> dict[str, np.ndarray]:
    known: dict[str, np.ndarray] = {}
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(memory) as saved:
        known = dict(zip(saved["digests"].tolist(), saved["thumbnails"]))

    def make(digest: str) -> None:
        with suppress(Unreadable):
            file = files[digest]
            known[digest] = thumbnail_of(as_rgb(decode(read_file(file) if isinstance(file, str) else file() or b"")))

    count = len(known)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(make, files.keys() - known.keys()))
    if len(known) > count and (memory.parent / "format.json").is_file():
        np.savez(content := io.BytesIO(), digests=list(known), thumbnails=list(known.values()))
        with suppress(Unwritable):
            write_bytes(memory, content.getvalue())
    return known

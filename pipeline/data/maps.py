"""The user's own masks and depth maps."""

import io
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.config import Config
from pipeline.data.images import MAX_PIXELS, SUFFIXES, Unreadable, decode, list_images, upright
from pipeline.utils.errors import PipelineError, some

NPY = b"\x93NUMPY"
UNLABELLED, UNLABELLED_COLOUR = 255, (224, 224, 192)
"""What PASCAL VOC, and the tools that follow it, draw on pixels of no class."""


def match_maps(folder: str, images: Iterable[str], kind: str) -> dict[str, str]:
    """Each photo's file in `folder`: the one whose path there ends like the photo's, whatever its extension."""
    if not os.path.isdir(folder):
        raise PipelineError(f"The folder of {kind}, {folder}, does not exist.")
    files: dict[tuple[str, ...], list[str]] = {}
    for path in list_images(folder, SUFFIXES | {".npy"}):
        files.setdefault(_parts(Path(path).relative_to(folder).with_suffix("")), []).append(path)
    matches: dict[str, str] = {}
    owners: dict[str, str] = {}
    for image in dict.fromkeys(images):
        *parents, name = _parts(Path(image))
        tails = [(*parents[i:], last) for i in range(len(parents) + 1) for last in (name, os.path.splitext(name)[0])]
        if not (found := next((files[tail] for tail in tails if tail in files), None)):
            continue
        if len(found) > 1:
            raise PipelineError(f"{image} has two {kind}: {found[0]} and {found[1]}. Remove one.")
        if owners.setdefault(found[0], image) != image:
            raise PipelineError(
                f"{found[0]} fits both {owners[found[0]]} and {image}. Arrange the {kind} in the photos' folders, "
                "or name each after the whole file name, as in photo.jpg.png."
            )
        matches[image] = found[0]
    return matches


def _parts(path: Path) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)


def imported_maps(config: Config, images: list[str]) -> dict[str, dict[str, str]]:
    """For each stage that is imported, the file of every photo."""
    found = {}
    for stage, view, folder, kind, flag in (
        ("masks", "foreground", config.masks.folder, "masks", "--masks"),
        ("depth", "depth", config.depth.folder, "depth maps", "--depth-maps"),
    ):
        if folder and view in config.views:
            found[stage] = match_maps(folder, images, kind)
            if absent := [image for image in images if image not in found[stage]]:
                raise PipelineError(
                    f"{folder} has no {kind} for {len(absent)} photos: {some(absent, 3)}. The folder given with "
                    f"{flag} needs a file for each photo, at the same relative path, with any image extension or .npy."
                )
    return found


def decode_depth(content: bytes) -> np.ndarray:
    """Depth [H, W] in fp32, from an image of any bit depth or a .npy file."""
    values = _array(content) if content.startswith(NPY) else _channels(upright(decode(content)))
    if values.ndim == 3 and np.ptp(values, axis=-1).mean() > 8:
        raise Unreadable("coloured, so its depths cannot be recovered; save it with one channel")
    return values.max(-1) if values.ndim == 3 else values


def decode_mask(content: bytes) -> np.ndarray:
    """Which pixels [H, W] are foreground. docs/features.md lists the codings."""
    if content.startswith(NPY):
        return _foreground(_array(content))
    picture = upright(decode(content))
    if picture.has_transparency_data and (alpha := np.asarray(picture.convert("RGBA"))[..., 3]).min() < 255:
        return _foreground(alpha)
    values, lossy = _channels(picture), content.startswith(b"\xff\xd8")
    coloured = values.ndim == 3 and np.ptp(values, axis=-1).max() > (32 if lossy else 0)
    if picture.mode == "P" and (coloured or values.max() == 0):
        # Numbers are classes. A palette that a paint program chose may put black anywhere, and then colours count.
        classes, black = np.asarray(picture), values.max(-1) == 0
        if not black.any() or not classes[black].any() or black.all():
            return (classes != 0) & (
                (classes != UNLABELLED) | (classes.max(where=classes < UNLABELLED, initial=0) == 0)
            )
    if not coloured:
        return _foreground(values.max(-1) if values.ndim == 3 else values)
    # One colour for each class, on black, or else on white.
    slack = 48 if lossy else 0
    ground = values.max(-1) <= slack
    ground = ground if ground.any() else values.min(-1) >= 255 - slack
    return ~ground & (values != UNLABELLED_COLOUR).any(-1)


def _foreground(values: np.ndarray) -> np.ndarray:
    """Small whole numbers are classes, perhaps beside an "unlabelled" value. Anything else is a soft mask."""
    if (values == values.round()).all():
        classes = values[(values > 0) & ~np.isin(values, (UNLABELLED, 65535))]
        # The soft edge of a white shape has bright greys too, which classes do not.
        if classes.size and classes.max() <= 127 and (values.max() <= 127 or classes.size > 0.2 * (values > 0).sum()):
            return (values > 0) & (values <= 127)
    return values > max(values.max() / 2, 0)


def _channels(picture: Image.Image) -> np.ndarray:
    several = len(picture.getbands()) > 1 or picture.mode == "P"
    return _finite(np.array(picture.convert("RGB") if several else picture, dtype=np.float32))


def _array(content: bytes) -> np.ndarray:
    try:
        values = np.load(io.BytesIO(content), allow_pickle=False).squeeze().astype(np.float32)
    except Exception as error:  # A broken header can raise anything from a SyntaxError to a MemoryError.
        raise Unreadable("not an array of numbers") from error
    if values.ndim != 2 or not 0 < values.size <= MAX_PIXELS:
        raise Unreadable(f"an array of shape {values.shape}, not one channel within {MAX_PIXELS:,} pixels")
    return _finite(values)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Unreadable("holds NaN or infinite values")
    return values

"""The user's own masks and depth maps."""

import io
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pipeline.config import Config
from pipeline.data.images import MAX_PIXELS, SUFFIXES, Unreadable, list_images, peek, upright
from pipeline.errors import PipelineError, some


def match_maps(folder: str, images: Iterable[str], kind: str) -> dict[str, str]:
    """Each photo's file in `folder`: the one whose path there ends like the photo's, whatever its extension."""
    if not os.path.isdir(folder):
        raise PipelineError(f"The folder of {kind}, {folder}, does not exist.")
    files: dict[tuple[str, ...], list[str]] = {}
    for path in list_images(folder, SUFFIXES | {".npy"}):
        files.setdefault(Path(path).relative_to(folder).with_suffix("").parts, []).append(path)
    matches: dict[str, str] = {}
    owners: dict[str, str] = {}
    for image in dict.fromkeys(images):
        *parents, name = Path(image).parts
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


def decode_map(content: bytes, use_alpha: bool) -> np.ndarray:
    """One channel [H, W] in fp32, from an image of any bit depth or a .npy file."""
    if content.startswith(b"\x93NUMPY"):
        try:
            values = np.load(io.BytesIO(content), allow_pickle=False).squeeze().astype(np.float32)
        except (ValueError, EOFError, TypeError, MemoryError) as error:
            raise Unreadable("not an array of numbers") from error
    else:
        picture = upright(peek(content))
        alpha = np.asarray(picture.convert("RGBA"))[..., 3] if use_alpha and picture.has_transparency_data else None
        values = np.array(picture.convert("RGB") if len(picture.getbands()) > 1 else picture, dtype=np.float32)
        if alpha is not None and alpha.min() < 255:
            values = alpha.astype(np.float32)
        elif values.ndim == 3:
            if not use_alpha and np.ptp(values, axis=-1).mean() > 8:
                raise Unreadable("coloured, so its depths cannot be recovered; save it with one channel")
            values = values.max(-1)
    if values.ndim != 2 or not 0 < values.size <= MAX_PIXELS:
        raise Unreadable(f"an array of shape {values.shape}, not one channel within {MAX_PIXELS:,} pixels")
    if not np.isfinite(values).all():
        raise Unreadable("holds NaN or infinite values")
    return values

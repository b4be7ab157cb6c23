"""Bring a photo with a colour profile into sRGB, which is what the models were trained on."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

SPACES = {"RGB": "RGB", "RGBA": "RGB", "P": "RGB", "L": "L", "LA": "L", "CMYK": "CMYK"}
"""For each of Pillow's modes, the one in which its profile applies."""
SAME = 2
"""A profile that moves no colour by more than so many levels of 255 is sRGB under another name."""


def transform_of(picture: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if it is in sRGB already. A profile that is broken, or is for another mode, is ignored."""
    profile, space = picture.info.get("icc_profile"), SPACES.get(picture.mode)
    return _transform(profile, space) if isinstance(profile, bytes) and profile and space else None


@lru_cache(8)
def _transform(profile: bytes, space: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(ImageCms.PyCMSError, OSError, ValueError):
        # Threads share the transform, which is safe only without its cache.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), space, "RGB", flags=ImageCms.Flags.NOCACHE
        )
        levels = np.random.default_rng(0).integers(0, 256, 1024 * len(space), np.uint8)
        sample = Image.frombytes(space, (1024, 1), levels.tobytes())
        moved = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
        return transform if abs(moved).max() > SAME else None
    return None


def in_srgb(picture: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    """It keeps any transparency."""
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    converted = transform.apply((picture.convert("RGBA") if alpha else picture).convert(transform.input_mode))
    if alpha:
        converted.putalpha(alpha)
    return converted

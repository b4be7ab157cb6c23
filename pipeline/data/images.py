"""Open photos as people really save them."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pipeline.errors import PipelineError, first_line

MAX_PIXELS = 80_000_000
MAX_BYTES = 512 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# HEIC is listed so that a phone's photos are reported as unreadable rather than passed over.
SUFFIXES = {
    f".{suffix}"
    for suffix in [
        "jpg",
        "jpeg",
        "jfif",
        "jpe",
        "png",
        "webp",
        "gif",
        "bmp",
        "tif",
        "tiff",
        "avif",
        "ppm",
        "pgm",
        "heic",
        "heif",
    ]
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is stricter


class Unreadable(PipelineError):
    """One file cannot be used. The message is the reason, without the file's name."""


def list_images(folder: Path | str, suffixes: set[str] = SUFFIXES) -> list[str]:
    """The photos at any depth under a folder, sorted, without hidden files and archive litter."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and not here.is_relative_to(Path(parent, name).resolve())
        ]
        names = (name for name in files if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes)
        found += [os.path.join(parent, name) for name in names]
    return sorted(found)


def read_file(path: str) -> bytes:
    try:
        if not os.path.isfile(path):
            raise Unreadable("not a file" if os.path.exists(path) else "no such file")
        if os.path.getsize(path) > MAX_BYTES:
            raise Unreadable(f"larger than the limit of {MAX_BYTES // 2**20} MB")
        return Path(path).read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from error


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise Unreadable(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise Unreadable(f"not an image in a format that can be read ({', '.join(FORMATS)})") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise Unreadable(f"damaged image: {first_line(error)}") from error


def peek(content: bytes) -> Image.Image:
    """Read an image's header only. Its format is taken from its bytes, not its name."""
    if not content:
        raise Unreadable("empty file")
    with _decoding():
        return _within_limit(Image.open(io.BytesIO(content), formats=FORMATS))


def upright(picture: Image.Image) -> Image.Image:
    """The decoded picture, turned as its EXIF orientation says."""
    with _decoding():
        _within_limit(picture).load()
        return ImageOps.exif_transpose(picture) if picture.getexif().get(0x0112, 1) != 1 else picture


def as_rgb(picture: Image.Image) -> Image.Image:
    """An upright 8-bit RGB picture, with anything transparent on white."""
    picture = upright(picture)
    if picture.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these to white instead of scaling them.
        values = np.nan_to_num(np.asarray(picture, dtype=np.float32))
        peak = (
            65535 if picture.mode.startswith("I;16") else next(p for p in (1, 255, 65535, np.inf) if values.max() <= p)
        )
        picture = Image.fromarray((values * (255 / min(peak, 2**31))).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    with _decoding():
        return picture if picture.mode == "RGB" else picture.convert("RGB")


def load_image(path: str) -> Image.Image:
    return as_rgb(peek(read_file(path)))


def _within_limit(picture: Image.Image) -> Image.Image:
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise Unreadable(f"{picture.width} × {picture.height} is outside the limit of {MAX_PIXELS:,} pixels")
    return picture

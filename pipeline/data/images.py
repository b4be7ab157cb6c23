"""Open photos as people really save them."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from pipeline.data.metadata import without_metadata
from pipeline.errors import PipelineError, first_line

MAX_PIXELS = 80_000_000
MAX_BYTES = 512 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# HEIC is listed so that a phone's photos are reported as unreadable rather than passed over.
SUFFIXES = {f".{suffix}" for suffix in "jpg jpeg jfif jpe png webp gif bmp tif tiff avif ppm pgm heic heif".split()}
LITTER = re.compile(
    r"\..*|__MACOSX|[@#$](eaDir|Recycle|recycle\.bin|Recently-Snapshot|snapshots?|tmp|__thumb|Transcode|sharebin)"
    r"|RECYCLE[RD]|System Volume Information|lost\+found|(Network Trash|Temporary Items).*|~snapshot",
    re.IGNORECASE,
)
"""Hidden files, and the folders that archivers, NAS boxes and recycle bins leave among photos."""
TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2))))
"""What undoes each EXIF orientation."""


class Unreadable(PipelineError):
    """One file cannot be used. The message is the reason, without the file's name."""


class TooLarge(Unreadable):
    """It is past a limit of bytes or pixels."""


def walk(folder: Path | str) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk` through links, in sorted order, without litter and without going round in circles."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = sorted(
            name
            for name in folders
            if not LITTER.fullmatch(name) and not here.is_relative_to(Path(parent, name).resolve())
        )
        yield parent, folders, [name for name in files if not name.startswith(".")]


def list_images(folder: Path | str, suffixes: set[str] = SUFFIXES) -> list[str]:
    """The photos at any depth under a folder, sorted."""
    paths = (os.path.join(parent, name) for parent, _, files in walk(folder) for name in files)
    return sorted(path for path in paths if os.path.splitext(path)[1].lower() in suffixes)


def read_file(path: str) -> bytes:
    try:
        if not os.path.isfile(path):
            raise Unreadable("not a file" if os.path.exists(path) else "no such file")
        if os.path.getsize(path) > MAX_BYTES:
            raise TooLarge(f"larger than the limit of {MAX_BYTES // 2**20} MB")
        return Path(path).read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from error


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise TooLarge(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise Unreadable(f"not an image in a format that can be read ({', '.join(FORMATS)})") from error
    except Unreadable:
        raise
    except Exception as error:  # What a decoder raises depends on which byte is wrong.
        raise Unreadable(f"damaged image: {first_line(error)}") from error


def peek(content: bytes) -> Image.Image:
    """Read an image's header only. Its format is taken from its bytes, not its name."""
    if not content:
        raise Unreadable("empty file")
    if len(content) > MAX_BYTES:
        raise TooLarge(f"larger than the limit of {MAX_BYTES // 2**20} MB")
    with _decoding():
        pixels, exif = without_metadata(content)
        picture = _within_limit(Image.open(io.BytesIO(pixels), formats=FORMATS))
        picture.info.update(exif.items())
        return picture


def upright(picture: Image.Image) -> Image.Image:
    """The decoded picture, turned as its EXIF orientation says."""
    with _decoding():
        _within_limit(picture).load()
        turn = None
        with suppress(Exception):  # Broken metadata costs the orientation at most.
            turn = TURNS.get(int(picture.getexif().get(0x0112, 1)))
        return picture if turn is None else picture.transpose(turn)


def as_rgb(picture: Image.Image) -> Image.Image:
    """An upright 8-bit RGB picture, with anything transparent on white."""
    picture = upright(picture)
    with _decoding():
        if picture.mode.startswith(("I", "F")):
            picture = Image.fromarray(_as_8_bits(np.nan_to_num(np.asarray(picture, np.float32)), picture.mode == "F"))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")


def _as_8_bits(values: np.ndarray, fractional: bool) -> np.ndarray:
    """Cameras keep 10, 12 or 14 bits in a 16-bit file without saying so. The brightest pixel shows how many."""
    peaks = [1.0] * fractional + [2.0**bits - 1 for bits in (8, 10, 12, 14, 16)]
    peak = next((peak for peak in peaks if values.max() <= peak), values.max())
    return (values * (255 / peak)).round().clip(0, 255).astype(np.uint8)


def load_image(path: str) -> Image.Image:
    return as_rgb(peek(read_file(path)))


def _within_limit(picture: Image.Image) -> Image.Image:
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise TooLarge(f"{picture.width} × {picture.height} is outside the limit of {MAX_PIXELS:,} pixels")
    return picture

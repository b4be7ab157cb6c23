"""Open photos as people really save them."""

import io
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from pipeline.data.metadata import in_srgb, transform_of, without_metadata
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.files import LFS_POINTER

MAX_PIXELS = 80_000_000
"""Of what is decoded. A large JPEG is decoded at a half, a quarter or an eighth of its size."""
MAX_SIDE, MAX_MEMORY = 1_000_000, 1_600_000_000
ENOUGH_PIXELS = 2**24
"""A photo with more is shrunk as early as can be. No model reads that many."""
PIXEL_BYTES = {"WEBP": 17, "AVIF": 13, "HEIF": 9, "TIFF": 8}
"""What a decoder needs for each pixel, where that is more than the picture's own 4 bytes."""
MAX_BYTES = 512 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
SUFFIXES = {f".{suffix}" for suffix in "jpg jpeg jfif jpe png webp gif bmp tif tiff avif ppm pgm heic heif hif".split()}
LITTER = re.compile(
    r"\..*|__MACOSX|[@#$](eaDir|Recycle|recycle\.bin|Recently-Snapshot|snapshots?|tmp|__thumb|Transcode|sharebin)"
    r"|RECYCLE[RD]|System Volume Information|lost\+found|(Network Trash|Temporary Items).*|~snapshot",
    re.IGNORECASE,
)
"""Hidden files, and the folders that archivers, NAS boxes and recycle bins leave among photos."""
TURNS = dict(zip(range(2, 9), map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2))))
"""What undoes each EXIF orientation."""
SIDEWAYS = [TURNS[orientation] for orientation in range(5, 9)]
END = b"\xff\xd9"


class Unreadable(PipelineError):
    """One file cannot be used. The message is the reason, without the file's name."""


class TooLarge(Unreadable):
    """It is past a limit of bytes or pixels."""


def walk(
    folder: Path | str, onerror: Callable[[OSError], None] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """`os.walk` through links, in sorted order, without litter and without going round in circles."""
    for parent, folders, files in os.walk(folder, onerror=onerror, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = sorted(
            name
            for name in folders
            if not LITTER.fullmatch(name) and not here.is_relative_to(Path(parent, name).resolve())
        )
        yield parent, folders, [name for name in files if not name.startswith(".")]


def list_images(folder: Path | str, suffixes: set[str] = SUFFIXES) -> list[str]:
    """The photos at any depth under a folder, sorted. It stops at a folder that it cannot look into."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise PipelineError(f"The folder {error.filename} cannot be read: {error.strerror}.") from error

    found = []
    for path in (os.path.join(parent, name) for parent, _, files in walk(folder, refuse) for name in files):
        if (suffix := os.path.splitext(path)[1].lower()) in suffixes:
            found.append(path)
        elif suffix not in SUFFIXES and os.path.islink(path) and not os.path.exists(path):
            raise PipelineError(
                f"{path} is a link to {os.readlink(path)}, which is not there. Mount that, or delete the link."
            )
    return sorted(found)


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
        raise Unreadable(f"not an image in a format that can be read ({', '.join(FORMATS)}, HEIC)") from error
    except Unreadable:
        raise
    except ModuleNotFoundError as error:
        raise Unreadable("HEIC, which needs `pip install pillow-heif`") from error
    except Exception as error:  # What a decoder raises depends on which byte is wrong.
        raise Unreadable(f"damaged image: {first_line(error)}") from error


def peek(content: bytes, most_pixels: int = MAX_PIXELS, most_memory: int = MAX_MEMORY) -> Image.Image:
    """Read an image's header only. Its format is taken from its bytes, not its name."""
    if not content:
        raise Unreadable("empty file")
    if content.startswith(LFS_POINTER):
        raise Unreadable("a Git LFS pointer: run `git lfs pull`")
    if len(content) > MAX_BYTES:
        raise TooLarge(f"larger than the limit of {MAX_BYTES // 2**20} MB")
    with _decoding():
        pixels, exif = without_metadata(content)
        picture = _open(pixels)
        picture.info.update(exif.items(), stored_size=(size := picture.size))
        memory = 0.0
        if isinstance(picture, JpegImageFile):
            if picture.info.get("progressive"):  # It keeps every coefficient, at whatever size it is decoded.
                samples = [across * down for _, across, down, _ in picture.layer]
                memory = 2 * math.prod(size) * sum(samples) / max(samples)
            scale = next((k for k in (1, 2, 4) if math.prod(size) <= k * k * min(most_pixels, ENOUGH_PIXELS)), 8)
            picture.draft(None, (max(1, size[0] // scale), max(1, size[1] // scale)))
        _within_limit(picture, most_pixels)
        if memory + math.prod(picture.size) * PIXEL_BYTES.get(picture.format or "", 4) > most_memory:
            raise TooLarge(f"{size[0]} × {size[1]} takes over {most_memory / 1e6:.0f} MB to decode in this format")
        return picture


_READING_HEADER = threading.Lock()


def _open(content: bytes) -> Image.Image:
    """Pillow would refuse a JPEG by its full size, and knows HEIC only if a plugin changes the whole process."""
    if content.startswith(b"\xff\xd8"):
        with _READING_HEADER:  # `peek` has limits of its own, for the size at which it is decoded.
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                return JpegImageFile(io.BytesIO(content))
            finally:
                Image.MAX_IMAGE_PIXELS = limit
    if content[4:8] == b"ftyp" and b"avi" not in content[8:32]:
        from pillow_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(content))
    return Image.open(io.BytesIO(content), formats=FORMATS)


def decode(content: bytes, *limits: int) -> Image.Image:
    """The picture as it is stored, within the `limits` of `peek`."""

    def attempt(ending: bytes = b"") -> Image.Image:
        with _decoding():
            (picture := peek(content + ending, *limits)).load()
        return picture

    try:
        return attempt()
    except Unreadable:
        # A JPEG that lacks only its end marker is whole: nothing that is put before that marker changes a pixel.
        if (
            content.startswith(b"\xff\xd8")
            and (whole := attempt(END)).tobytes() == attempt(b"\xaa\x5d" * 64 + END).tobytes()
        ):
            return whole
        raise


def turn_of(picture: Image.Image) -> Image.Transpose | None:
    """What its EXIF orientation asks for. Broken metadata costs the orientation at most."""
    with suppress(Exception):
        return TURNS.get(int(picture.getexif().get(0x0112, 1)))
    return None


def upright_size(picture: Image.Image) -> tuple[int, int]:
    """The width and height of the whole photo, however small it was decoded."""
    width, height = picture.info.get("stored_size", picture.size)
    turned = picture.format == "TIFF"  # Pillow gives a TIFF's size upright already.
    return (height, width) if turn_of(picture) in SIDEWAYS and not turned else (width, height)


def upright(picture: Image.Image) -> Image.Image:
    return picture if (turn := turn_of(picture)) is None else picture.transpose(turn)


def as_rgb(picture: Image.Image) -> Image.Image:
    """An upright 8-bit sRGB picture, with anything transparent on white."""
    with _decoding():
        _within_limit(picture).load()
        step, turn = math.ceil(math.sqrt(picture.width * picture.height / ENOUGH_PIXELS)), turn_of(picture)
        if picture.mode != "RGB" or picture.has_transparency_data or step > 1 or transform_of(picture):
            picture = _converted(picture, step)
        return picture if turn is None else picture.transpose(turn)


def _converted(picture: Image.Image, step: int) -> Image.Image:
    """In RGB, and `step` times smaller. Going by strips saves holding several copies of a large picture."""
    (width, height), deep = picture.size, picture.mode.startswith(("I", "F"))
    rows, result = step * max(1, 2**20 // width // step), Image.new("RGB", (-(-width // step), -(-height // step)))
    boxes = [(0, top, width, min(height, top + rows)) for top in range(0, height, rows)]

    def values(box: tuple[int, int, int, int]) -> np.ndarray:
        return np.nan_to_num(np.asarray(picture.crop(box), np.float32))

    peak = _white(max(values(box).max() for box in boxes), picture.mode == "F") if deep else 0
    transform = transform_of(picture)
    for box in boxes:
        strip = (
            Image.fromarray((values(box) * (255 / peak)).round().clip(0, 255).astype(np.uint8))
            if deep
            else picture.crop(box)
        )
        strip = in_srgb(strip, transform) if transform else strip
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        result.paste(strip.convert("RGB").reduce(step), (0, box[1] // step))
    return result


def _white(brightest: float, fractional: bool) -> float:
    """Cameras keep 10, 12 or 14 bits in a 16-bit file without saying so. The brightest pixel shows how many."""
    peaks = ([1.0] if fractional else []) + [2.0**bits - 1 for bits in (8, 10, 12, 14, 16)]
    return next((peak for peak in peaks if brightest <= peak), brightest)


def load_image(path: str) -> Image.Image:
    return as_rgb(decode(read_file(path)))


def _within_limit(picture: Image.Image, most: int = MAX_PIXELS) -> Image.Image:
    if not (0 < picture.width * picture.height <= most and max(picture.size) <= MAX_SIDE):
        raise TooLarge(
            f"{picture.width} × {picture.height} is outside the limit of {most:,} pixels, and {MAX_SIDE:,} a side"
        )
    return picture

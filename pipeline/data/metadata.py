"""A photo's metadata. It is kept apart from the pixels, which it must not spoil. Its profile gives their colours."""

import io
import re
import zlib
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

PNG = b"\x89PNG\r\n\x1a\n"
PNG_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
JPEG_MARKER = re.compile(rb"\xff+([^\x00\xff])")
JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}
JPEG_COLOUR_CODING = ((b"JFIF\0", 14), (b"Adobe", 12))
"""How the two segments start that say how colours are coded, and their length when whole."""
JPEG_PROFILE = b"ICC_PROFILE\0"
MOST_SEGMENTS, LARGEST_PROFILE = 100_000, 2**24


def without_metadata(content: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The file with only what its pixels need, and its EXIF, XMP and colour profile, as in Pillow's `info`."""
    if content.startswith(PNG):
        return _png(content)
    return _jpeg(content) if content.startswith(b"\xff\xd8") else (content, {})


def _png(content: bytes) -> tuple[bytes, dict[str, bytes]]:
    kept, info, place = [PNG], {}, len(PNG)
    for _ in range(MOST_SEGMENTS):
        kind, end = content[place + 4 : place + 8], place + 12 + int.from_bytes(content[place : place + 4])
        if end > len(content):
            break
        if kind in PNG_PIXELS:
            kept.append(content[place:end])
        elif kind == b"eXIf":
            info["exif"] = b"Exif\0\0" + content[place + 8 : end - 4]
        elif kind == b"iCCP":
            with suppress(zlib.error):
                packed = content[place + 8 : end - 4].partition(b"\0")[2][1:]
                info["icc_profile"] = zlib.decompressobj().decompress(packed, LARGEST_PROFILE)
        elif content.startswith(b"XML:com.adobe.xmp", place + 8):
            info["xmp"] = content[place + 8 : end - 4]
        place = end
    # The rest of a file that was cut short may still hold pixels.
    return b"".join([*kept, content[place:] if kind in PNG_PIXELS else b""]), info


def _jpeg(content: bytes) -> tuple[bytes, dict[str, bytes]]:
    kept, profile, place = [content[:2]], [], 2
    info: dict[str, bytes] = {}
    for _ in range(MOST_SEGMENTS):
        if not (marker := JPEG_MARKER.match(content, place)) or marker[1] == b"\xda":  # The pixels start here.
            break
        start = marker.end() + 2
        end = start + max(0, int.from_bytes(content[start - 2 : start]) - 2)
        body = content[start:end]
        coding = any(body.startswith(name) and len(body) >= size for name, size in JPEG_COLOUR_CODING)
        if marker[1][0] not in JPEG_METADATA or coding:
            kept.append(content[place:end])
        elif body.startswith((b"Exif\0\0", b"http://ns.adobe.com/xap/")):
            info.setdefault("exif" if body.startswith(b"Exif") else "xmp", body)
        elif body.startswith(JPEG_PROFILE):  # Each part has its number, and how many there are.
            profile.append(body.removeprefix(JPEG_PROFILE))
        place = end
    info |= {"icc_profile": b"".join(part[2:] for part in sorted(profile))} if profile else {}
    return b"".join([*kept, content[place:]]), info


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

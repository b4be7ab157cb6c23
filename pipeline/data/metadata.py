"""Take a photo's metadata apart from its pixels, so that broken metadata cannot make it unreadable."""

import re
import zlib
from contextlib import suppress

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

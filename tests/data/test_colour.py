"""Photos with a colour profile or a TIFF's orientation."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from pipeline import api
from pipeline.data.images import as_rgb, decode, peek, upright_size
from pipeline.model.run import Run
from pipeline.serving.live import LiveExport
from tests import tiny

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3_IN_XYZ = {b"rXYZ": (0.5151, 0.2412, -0.0011), b"gXYZ": (0.2920, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.7841)}
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])


def display_p3():
    """sRGB's profile, with other primaries."""
    profile = bytearray(SRGB)
    for tag, values in P3_IN_XYZ.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in values))
    return bytes(profile)


def saved(picture, form, **options):
    if form == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(picture).save(out := io.BytesIO(), quality=100, **options)
    else:
        picture.save(out := io.BytesIO(), form, quality=100, **options)
    return out.getvalue()


@pytest.mark.parametrize(
    ("form", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), *((f, "RGB") for f in ("WEBP", "TIFF", "AVIF", "HEIF"))],
)
def test_display_p3_becomes_what_its_matrix_says(form, mode):
    colour = np.array([204, 102, 51])
    linear = P3_TO_SRGB @ ((colour / 255 + 0.055) / 1.055) ** 2.4
    expected, picture = 255 * (1.055 * linear ** (1 / 2.4) - 0.055), Image.new("RGB", (32, 32), tuple(colour))
    for profile, wanted in ((display_p3(), expected), (SRGB, colour), (b"broken" * 50, colour)):
        found = as_rgb(decode(saved(picture.convert(mode), form, icc_profile=profile)))
        assert found.getpixel((9, 9)) == pytest.approx(wanted, abs=3)
        assert as_rgb(found).tobytes() == found.tobytes()
    assert abs(expected - colour).max() > 15


def test_only_photos_whose_colours_change_are_encoded_again_and_the_gate_still_knows_them(models, monkeypatch):
    photos = sorted(tiny.save_menu(Path("photos")).glob("*/*.png"))
    for path, profile in zip(photos, [display_p3()] * 20 + [SRGB] * 6):
        Image.open(path).save(path, icc_profile=profile)
    settings = {"backbone": models / "siglip", "precision": "float32", "best.quick": True}
    with monkeypatch.context() as before:
        for module in ("images", "fingerprints"):
            before.setattr(f"pipeline.data.{module}.transform_of", lambda _: None)
        before.setattr("pipeline.workflows.learn.command.VERSION", "earlier")
        first = Run.open(api.learn("photos", "model", settings=settings).run)
    Path("cache/fingerprints.json").unlink()
    assert api.evaluate("model", cache="lost")["top1"] == 100
    second = api.learn("photos", "model", settings=settings)
    assert (second.encoded, second.replaced, second.before) == (20, True, 100)
    assert Run.open(second.run).dataset.digests == first.dataset.digests
    copy, live = saved(as_rgb(Image.open(photos[0])), "PNG"), LiveExport(Path("model"), 10**6)
    assert live.read(photos[0].read_bytes()).pixels.tolist() == live.read(copy).pixels.tolist()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_is_as_upright_as_a_png(orientation, compression):
    (exif := Image.Exif())[0x0112] = orientation
    picture = Image.open(tiny.draw(Path("a.png")))
    expected = as_rgb(decode(saved(picture, "PNG", exif=exif)))
    picture.save(out := io.BytesIO(), "TIFF", exif=exif, compression=compression)
    assert upright_size(peek(out.getvalue())) == upright_size(decode(out.getvalue())) == expected.size
    assert as_rgb(decode(out.getvalue())).tobytes() == expected.tobytes()

"""Photos, masks and depth maps as people save them."""

import io
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from pipeline.data.images import TooLarge, Unreadable, as_rgb, decode, list_images, load_image, peek, upright_size
from pipeline.data.maps import decode_depth, decode_mask, match_maps
from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.mutate import flipped, mutations

PIXELS = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
SHAPE = np.pad(np.ones((6, 8), bool), 3)
OUTLINE = np.pad(np.ones((8, 10), bool), 2) & ~SHAPE


def saved(picture, kind="PNG", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def decoded(content):
    return np.asarray(as_rgb(peek(content)))


def exif(orientation=1):
    block = Image.Exif()
    block.update({0x0112: orientation, 0x010F: "maker", 0x011A: 72.0, 0x0128: 2})
    return block.tobytes()


def chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def test_odd_images_load_like_the_clean_one(shared):
    folder = shared / "odd-images"
    clean = load_image(str(folder / "clean.png"))
    for path in folder.iterdir():
        if path.name.startswith("bad-"):
            with pytest.raises(Unreadable):
                load_image(str(path))
        else:
            expected = clean.convert("L").convert("RGB") if path.name.startswith("grey") else clean
            # Averaging blocks of pixels undoes the GIF's dithering.
            found, expected = (np.asarray(picture.reduce(5), float) for picture in (load_image(str(path)), expected))
            assert np.abs(found - expected).mean() < 4, path.name


def test_transparency_is_white_and_deep_grey_is_scaled():
    assert as_rgb(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert as_rgb(Image.fromarray(np.full((2, 2), 257 * 100, np.uint16))).getpixel((0, 0)) == (100, 100, 100)


def test_too_many_pixels_are_refused_from_the_header():
    Image.new("1", (9000, 9000)).save(out := io.BytesIO(), "PNG")
    with pytest.raises(Unreadable, match="80,000,000 pixels"):
        peek(out.getvalue()[:200])


def test_a_map_is_never_unpickled_and_never_shared_by_two_photos(tmp_path):
    np.save(out := io.BytesIO(), np.array([{}], dtype=object))
    with pytest.raises(Unreadable, match="not an array of numbers"):
        decode_depth(out.getvalue())
    tiny.draw(tmp_path / "maps/1.png")
    with pytest.raises(PipelineError, match="fits both"):
        match_maps("maps", ["/a/1.jpg", "/b/1.jpg"], "masks")


def test_the_ordinary_files_are_read_right(shared):
    clean = load_image(str(shared / "odd-images/clean.png"))
    for path in (shared / "ordinary/photos").iterdir():
        expected = clean.convert("L").convert("RGB") if path.name.startswith("grey") else clean
        assert np.abs(np.asarray(load_image(str(path)), float) - np.asarray(expected)).mean() < 4, path.name
    path = shared / "ordinary/masks/palette-with-void-outline.png"
    np.testing.assert_array_equal(decode_mask(path.read_bytes()), ~np.isin(Image.open(path), (0, 255)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_as_pillow_does(kind, orientation):
    content = saved(PIXELS, kind, exif=exif(orientation))
    np.testing.assert_array_equal(decoded(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@given(data=st.data())
def test_broken_metadata_costs_at_most_the_orientation(kind, data):
    content = saved(PIXELS, kind, exif=exif(6))
    start = content.index(exif(6)[6:])
    for _ in range(3):
        content = data.draw(flipped(content, start, start + len(exif(6)) - 6))
    plain = Image.fromarray(decoded(saved(PIXELS, kind)))
    assert any(np.array_equal(decoded(content), form) for form in (plain, *map(plain.transpose, Image.Transpose)))


@pytest.mark.parametrize("place", [33, -12])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(5_000_000))),
        chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(5_000_000))),
        chunk(b"tEXt", b"k\0v")[:-1] + b"!",
        chunk(b"pHYs", b"1"),
    ],
    ids=["large profile", "large text", "wrong checksum", "short chunk"],
)
def test_no_chunk_of_metadata_costs_a_png(extra, place):
    content = saved(PIXELS)
    np.testing.assert_array_equal(decoded(content[:place] + extra + content[place:]), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
@given(data=st.data())
def test_any_damage_gives_a_picture_or_a_reason(kind, data):
    try:
        assert decoded(data.draw(mutations(saved(PIXELS, kind)))).shape[2] == 3
    except Unreadable as fault:
        assert str(fault).startswith(("damaged image", "not an image", "empty file")) or "limit" in str(fault)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_grey_of_any_depth_in_a_16_bit_file(bits):
    deep = (PIXELS[..., 0] / 255 * (2**bits - 1)).round().astype(np.uint16)
    np.testing.assert_array_equal(decoded(saved(deep))[..., 0], PIXELS[..., 0])


def paletted(classes, palette):
    picture = Image.fromarray(classes.astype(np.uint8))
    picture.putpalette([value for index in range(256) for value in palette.get(index, (9, 9, 9))])
    return picture


def coloured(ground, *layers):
    pixels = np.full((*SHAPE.shape, 3), ground, np.uint8)
    for where, colour in layers:
        pixels[where] = colour
    return pixels


LEFT = SHAPE & (np.arange(14) < 6)
MASKS = {
    "0 and 1": SHAPE.astype(np.uint8),
    "0 and 255": SHAPE.astype(np.uint8) * 255,
    "1 bit": SHAPE,
    "16 bits": SHAPE.astype(np.uint16) * 65535,
    "soft": (SHAPE * 250 + OUTLINE * np.arange(14) * 9 + LEFT * -80).astype(np.uint8),
    "classes and unlabelled": (SHAPE * 3 + LEFT * 4 + OUTLINE * 255).astype(np.uint8),
    "16-bit classes and unlabelled": (SHAPE * 3 + OUTLINE * 65535).astype(np.uint16),
    "palette and unlabelled": paletted(
        SHAPE * 15 + OUTLINE * 255, {0: (0, 0, 0), 15: (192, 128, 128), 255: (224, 224, 192)}
    ),
    "palette with black last": paletted(~SHAPE, {0: (255, 255, 255), 1: (0, 0, 0)}),
    "a colour for each class": coloured(0, (SHAPE, (255, 0, 0)), (LEFT, (0, 0, 64)), (OUTLINE, (224, 224, 192))),
    "colours on white": coloured(255, (SHAPE, (255, 0, 0)), (LEFT, (0, 128, 0))),
    "alpha": np.dstack([PIXELS[:, :14], SHAPE.astype(np.uint8) * 255]),
}


@pytest.mark.parametrize("coding", MASKS)
def test_a_mask_in_any_coding(coding):
    np.testing.assert_array_equal(decode_mask(saved(MASKS[coding])), SHAPE)


def test_litter_is_not_data(tmp_path):
    litter = ["@eaDir/1.jpg", "#recycle", "$RECYCLE.BIN/S-1-5", "@Recycle", ".Trash-1000", "#snapshot/x", ".@__thumb"]
    for folder in (*litter, "#1 burger", "@home"):
        tiny.draw(tmp_path / folder / "a.jpg")
    assert list_images(tmp_path) == [str(tmp_path / name / "a.jpg") for name in ("#1 burger", "@home")]


@pytest.mark.parametrize("name", ["no-end-marker.jpg", "photo.heic"])
def test_photos_from_phones_load_like_the_clean_one(shared, name):
    found, clean = (
        np.asarray(load_image(str(shared / path)), float)
        for path in (f"ordinary/phones/{name}", "odd-images/clean.png")
    )
    assert abs(found - clean).mean() < 6


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_and_nothing_more(progressive):
    Image.open(tiny.draw(Path("a.png"))).save(out := io.BytesIO(), "JPEG", progressive=progressive)
    assert decode(out.getvalue()[:-2]).tobytes() == decode(out.getvalue()).tobytes()
    with pytest.raises(Unreadable, match="damaged"):
        decode(out.getvalue()[:-60])


def test_a_jpeg_of_200_megapixels_is_decoded_small_and_upright():
    picture, exif = Image.new("L", (16320, 12240), 200), Image.Exif()
    picture.paste(0, (0, 0, 8160, 12240))
    exif[0x0112] = 6
    picture.save(out := io.BytesIO(), "JPEG", exif=exif)
    found = as_rgb(stored := decode(out.getvalue(), 50_000_000))
    assert (found.size, upright_size(stored)) == ((3060, 4080), (12240, 16320))
    assert (found.getpixel((1500, 100)), found.getpixel((1500, 4000))) == ((0, 0, 0), (200, 200, 200))


@pytest.mark.parametrize("mode", ["RGBA", "I;16", "P"])
def test_a_large_picture_is_shrunk_to_the_same_colours(mode, monkeypatch):
    picture = Image.linear_gradient("L").resize((1500, 1500)).convert(mode)
    expected = np.asarray(as_rgb(picture).reduce(3))
    monkeypatch.setattr("pipeline.data.images.ENOUGH_PIXELS", 500**2)
    np.testing.assert_array_equal(as_rgb(picture), expected)


def test_what_would_take_too_much_memory_is_refused_by_its_header():
    Image.new("1", (1, 2_000_000)).save(thin := io.BytesIO(), "PNG")
    Image.new("RGB", (100, 100)).save(webp := io.BytesIO(), "WEBP")
    for content, limits in ((thin, ()), (webp, (10**6, 100_000))):
        with pytest.raises(TooLarge):
            peek(content.getvalue(), *limits)

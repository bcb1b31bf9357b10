"""The same picture gives the same array, whatever its format, mode, depth, compression and turn."""

import io
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fal_flower.data.readers.decoding import decode
from fal_flower.support.errors import InputError
from tests.fal_flower.data.picture_files import png, ppm, tiff

RGB = np.random.default_rng(0).integers(256, size=(6, 10, 3))
PICTURES = {
    "L": RGB[..., :1],
    "LA": np.dstack([RGB[..., 0], RGB[..., 1] // 128 * 255]),
    "RGB": RGB,
    "RGBA": np.dstack([RGB, RGB[..., 1] // 128 * 255]),
}
# How a camera stores an upright picture, for each value of the EXIF tag.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: partial(np.rot90, k=-1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def read(content, pixel_max=0):
    Path("picture").write_bytes(content)
    return decode("picture", "picture", pixel_max)


def check(content, picture, pixel_max=0, orientation=1):
    transparent = picture.shape[2] in (2, 4)
    expected = np.where(picture[..., -1:], picture[..., :-1], 255) if transparent else picture
    found = read(content, pixel_max)
    np.testing.assert_array_equal(found.pixels.transpose(1, 2, 0), np.uint8(expected), strict=True)
    assert sum("turned" in change for change in found.changes) == (orientation > 1)
    assert sum("over white" in change for change in found.changes) == transparent


def saved(picture, kind, mode=None, **options):
    image, file = Image.fromarray(np.uint8(picture).squeeze()), io.BytesIO()
    (image.quantize() if mode == "P" else image.convert(mode)).save(file, kind, **options)
    return file.getvalue()


def deepened(picture, white, opaque=65535):
    values = np.rint(picture * (white / 255)).astype(np.int64)
    if picture.shape[2] in (2, 4):
        values[..., -1] = picture[..., -1] // 255 * opaque
    return values


TURNABLE = [
    ("PNG", {}),
    ("WEBP", {"lossless": True}),
    *(("TIFF", {"compression": name}) for name in ("raw", "tiff_lzw", "tiff_deflate", "packbits")),
]


@pytest.mark.parametrize(("kind", "options"), TURNABLE)
@pytest.mark.parametrize("mode", [*PICTURES, "P", "CMYK", "1"])
def test_bytes_in_every_orientation(kind, options, mode):
    picture = RGB[..., :1] // 128 * 255 if mode == "1" else PICTURES.get(mode, RGB)
    mode = "RGB" if mode == "CMYK" and kind != "TIFF" else mode
    for turn, stored in STORED.items():
        check(saved(stored(picture), kind, mode, exif=exif(turn), **options), picture, 0, turn)


@pytest.mark.parametrize(("kind", "mode"), [*product(["BMP", "GIF"], "LP"), ("BMP", "RGB")])
def test_formats_with_no_orientation(kind, mode):
    check(saved(PICTURES.get(mode, RGB), kind, mode), PICTURES.get(mode, RGB))


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_in_every_orientation(progressive):
    """Flat blocks of 8 x 8 pixels lose nothing at full quality."""
    picture = RGB[:2, :3, :1].repeat(8, 0).repeat(8, 1)
    for (turn, stored), mode in product(STORED.items(), ["L", "RGB", "CMYK"]):
        options = {"quality": 100, "progressive": progressive, "exif": exif(turn)}
        check(saved(stored(picture), "JPEG", mode, **options), picture, 0, turn)


@pytest.mark.parametrize("mode", PICTURES)
@pytest.mark.parametrize("white", [65535, 16383, 4095, 255])
def test_16_bit_png(mode, white):
    for turn, stored in STORED.items():
        content = png(stored(deepened(PICTURES[mode], white)), 16, exif(turn).tobytes()[6:])
        check(content, PICTURES[mode], white % 65535, turn)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("white", [65535, 4095])
@pytest.mark.parametrize(("deflate", "planar"), list(product([False, True], repeat=2)))
def test_16_bit_tiff(mode, white, deflate, planar):
    for (turn, stored), dtype in product(STORED.items(), ["<u2", ">u2"]):
        values = stored(deepened(PICTURES[mode], white))
        content = tiff(values, dtype, deflate=deflate, planar=planar, orientation=turn)
        if deflate and planar and white == 4095 and mode != "L":
            with pytest.raises(InputError, match="only the top 8 bits"):
                read(content, white)
        else:
            check(content, PICTURES[mode], white % 65535, turn)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<i4", ">i4", "<u4", "<f4", ">f4"])
def test_other_types_of_grey_tiff(dtype, deflate):
    grey = PICTURES["L"]
    values = grey / 255 if "f" in dtype else deepened(grey, np.iinfo(dtype).max)
    for turn, stored in STORED.items():
        check(tiff(stored(values), dtype, deflate=deflate, orientation=turn), grey, 0, turn)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("<u2", 65535), ("<f4", 1)])
def test_tiff_whose_zero_is_white(dtype, white, deflate):
    values = (255 - PICTURES["L"]) * white / 255
    check(tiff(values, dtype, deflate=deflate, tags={262: [0]}), PICTURES["L"])


def test_signed_bytes_are_not_taken_for_bright_ones():
    with pytest.raises(InputError, match="so that black is 0"):
        read(tiff(PICTURES["L"] - 128, "i1"))


@pytest.mark.parametrize(("mode", "plain"), list(product(["L", "RGB"], [False, True])))
@pytest.mark.parametrize(
    ("declared", "white", "pixel_max"),
    [(255, 255, 0), (1023, 1023, 0), (4095, 4095, 4095), (65535, 65535, 0), (65535, 4095, 4095)],
)
def test_ppm(mode, plain, declared, white, pixel_max):
    check(ppm(deepened(PICTURES[mode], white), declared, plain=plain), PICTURES[mode], pixel_max)


@pytest.mark.parametrize(
    ("mode", "bits"), [*product("L", [1, 2, 4, 8, 16]), ("RGB", 8), ("RGB", 16)]
)
def test_png_with_one_transparent_colour(mode, bits):
    step = 255 // (2 ** min(bits, 8) - 1)
    picture = PICTURES[mode] // step * step
    values = deepened(picture, 2**bits - 1)
    check(png(values, bits), picture)
    opacity = 255 * (picture != picture[0, 0]).any(2)
    check(png(values, bits, key=values[0, 0]), np.dstack([picture, opacity]))


def test_half_transparent_pixels_agree_at_every_depth():
    picture = np.dstack([RGB, RGB[::-1, :, 0]])
    expected = read(png(picture, 8)).pixels
    values = np.dstack([deepened(RGB, 4095), picture[..., 3] * 257])
    np.testing.assert_array_equal(read(png(values, 16), 4095).pixels, expected)
    np.testing.assert_array_equal(read(png(picture * 257, 16)).pixels, expected)

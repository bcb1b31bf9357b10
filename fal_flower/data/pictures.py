"""Decode pictures of mixed sizes and modes into one array."""

from collections.abc import Iterable
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from fal_flower.data.arrays import resized
from fal_flower.data.images import Pixels
from fal_flower.data.limits import MAX_PICTURE_PIXELS, check_size
from fal_flower.support.errors import InputError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def decode_all(files: Iterable[tuple[str, str | IO[bytes]]], count: int, side: int) -> Pixels:
    """Decode `count` named files. The result is grey if they all are, and RGB otherwise."""
    result: Pixels | None = None
    for row, (name, file) in enumerate(files):
        pixels = resized(_decode(name, file)[None], side)[0]
        if result is None:
            first = name
            check_size(f"{count:,} images like {name} (see image-size)", (count, *pixels.shape))
            result = np.zeros((count, *pixels.shape), np.uint8)
        if pixels.shape[1:] != result.shape[2:]:
            raise InputError(
                f"the images differ in size: {first} is {result.shape[3]} x {result.shape[2]} and "
                f"{name} is {pixels.shape[2]} x {pixels.shape[1]}; set image-size to resize them"
            )
        if len(pixels) > result.shape[1]:
            check_size(f"{count:,} images like {name} (see image-size)", (count, *pixels.shape))
            result = result.repeat(3, axis=1)
        result[row] = pixels
    assert result is not None
    return result


def _decode(name: str, file: str | IO[bytes]) -> Pixels:
    try:
        with Image.open(file, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PICTURE_PIXELS:
                raise ValueError(f"it has over {MAX_PICTURE_PIXELS:,} pixels")
            return _channels(ImageOps.exif_transpose(picture))
    except Exception as error:  # Pillow's decoders fail in many ways on a damaged file
        raise InputError(f"cannot read the image {name}: {error}. Convert or remove it") from None


def _channels(picture: Image.Image) -> Pixels:
    if picture.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255
        return np.asarray(np.rint(np.asarray(picture) / 257), np.uint8)[None]
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    if Image.getmodebase(picture.mode) == "L":
        return np.asarray(picture.convert("L"))[None]
    rgb = np.asarray(picture.convert("RGB")).transpose(2, 0, 1)
    return rgb[:1] if (rgb == rgb[0]).all() else rgb

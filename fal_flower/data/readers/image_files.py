"""Decode pictures of mixed sizes, modes and depths into one array."""

import re
from collections.abc import Iterable
from typing import IO, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from fal_flower.data.examples import Pixels
from fal_flower.data.image_arrays import SET_PIXEL_MAX, resized
from fal_flower.data.limits import MAX_PICTURE_PIXELS, check_size
from fal_flower.data.readers.reading import Reading
from fal_flower.support.errors import InputError
from fal_flower.support.wording import listed

File: TypeAlias = str | IO[bytes]

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# The last few cannot be read. They are listed so that they are named, not skipped as strays.
_NAME = re.compile(r".*\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[pgb]m|heic|avif|dcm)", re.I | re.S)


class Picture(NamedTuple):
    pixels: Pixels
    """C x H x W bytes."""
    brightest: float
    white: float
    """Both are in the file's own units."""
    pages: int


def is_picture(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def decode_all(files: Iterable[tuple[str, File]], count: int, reading: Reading) -> Pixels:
    """Decode `count` named files. The result is grey if they all are, and RGB otherwise."""
    config, result, stacks = reading.config, None, []
    brightest: dict[float, tuple[float, str]] = {}
    for row, (name, file) in enumerate(files):
        picture = decode(name, file, config.pixel_max)
        brightest[picture.white] = max(
            brightest.get(picture.white, (0, "")), (picture.brightest, name)
        )
        stacks += [name] * (picture.pages > 1)
        pixels = resized(picture.pixels[None], config.image_size)[0]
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
    for white, (most, name) in brightest.items():
        if not config.pixel_max and 0 < most <= (white / 4 if white > 255 else white / 255):
            raise InputError(
                f"images such as {name} can hold values up to {white:g}, but reach only {most:g}, "
                f"so they would be read as nearly black; {SET_PIXEL_MAX}"
            )
    if stacks:
        reading.warnings.append(
            f"Only the first page of several is read from {listed('file', stacks, most=3)}. To use "
            f"them all, save each as an image of its own"
        )
    assert result is not None
    return result


def decode(name: str, file: File, pixel_max: float) -> Picture:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PICTURE_PIXELS:
                raise ValueError(f"it has over {MAX_PICTURE_PIXELS:,} pixels")
            # A camera's JPEG may carry a preview, which is no page.
            pages = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            values, white = _values(image)
    except Exception as error:  # Pillow's decoders fail in many ways on a damaged file
        raise InputError(f"cannot read the image {name}: {error}. Convert or remove it") from None
    if pixel_max and (pixel_max < white or values.dtype.kind == "f"):
        white = pixel_max
    low, high = values.min().item(), values.max().item()
    if not 0 <= low <= high <= white:
        fix = SET_PIXEL_MAX if low >= 0 else "shift or window them so that black is 0"
        raise InputError(
            f"the image {name} holds values from {low:g} to {high:g}, beyond 0 to {white:g}; {fix}"
        )
    if white != 255 or values.dtype != np.uint8:
        values = np.rint(values / (white / 255)).astype(np.uint8)
    return Picture(values, high, white, pages)


def _values(image: Image.Image) -> tuple[Pixels, float]:
    """Return the channels, and the value that the file's type makes white."""
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    inverted = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    picture = ImageOps.exif_transpose(image)
    if picture.mode == "F":
        return np.asarray(picture)[None], 1
    if picture.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        white, values = 2**bits - 1, np.asarray(picture)[None]
        return white - values if inverted else values, white
    if picture.has_transparency_data:
        paper = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(paper, picture.convert("RGBA"))
    if Image.getmodebase(picture.mode) == "L":
        return np.asarray(picture.convert("L"))[None], 255
    rgb = np.asarray(picture.convert("RGB")).transpose(2, 0, 1)
    return rgb[:1] if (rgb == rgb[0]).all() else rgb, 255

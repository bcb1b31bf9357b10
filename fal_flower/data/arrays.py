"""Bring arrays of images and labels into the clean form, or say why that would be a guess."""

import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fal_flower.data.images import Images, Pixels, is_whole
from fal_flower.data.limits import check_size
from fal_flower.support.errors import InputError

_ROUNDING = 1e-6
_CHUNK = 1024
_RESIZED_AT_ONCE = 2**18  # values


def clean(pixels: NDArray[Any], labels: NDArray[Any], name: str) -> Images:
    """`name` says in errors where the arrays came from."""
    pixels = _channels_first(pixels, name)
    if labels.ndim == 2 and labels.shape == (1, len(pixels)):
        labels = labels[0]
    if labels.shape[:1] != pixels.shape[:1]:
        raise InputError(f"{name} has {len(pixels)} images but labels of shape {labels.shape}")
    return Images(np.ascontiguousarray(_scaled(pixels, name)), clean_labels(labels, name))


def clean_labels(labels: NDArray[Any], name: str) -> NDArray[np.str_]:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf":
        hot = labels == 1
        if not ((hot | (labels == 0)).all() and (hot.sum(1) == 1).all()):
            raise InputError(
                f"the labels of {name} have {labels.shape[1]} columns but are not one-hot; "
                f"give exactly one class for each image"
            )
        labels = hot.argmax(1)
    if labels.ndim != 1 or labels.dtype.kind not in "biufSU":
        raise InputError(
            f"the labels of {name} are {labels.dtype} of shape {labels.shape}; "
            f"give one whole number or string for each image"
        )
    distinct, inverse = np.unique(labels, return_inverse=True)
    return np.array([_label(value, name) for value in distinct.tolist()])[inverse]


def resized(pixels: Pixels, side: int) -> Pixels:
    """Resize to a square, with Pillow's anti-aliased bilinear filter. A side of 0 keeps all."""
    if not side or pixels.shape[2:] == (side, side):
        return pixels
    shape = (*pixels.shape[:2], side, side)
    check_size(f"the data at image-size={side}", shape, pixels.itemsize)
    result = np.empty(shape, pixels.dtype)
    count = max(1, _RESIZED_AT_ONCE // (pixels.shape[1] * max(*pixels.shape[2:], side) ** 2))
    for first in range(0, len(pixels), count):
        narrowed = _resized_rows(pixels[first : first + count], side)
        result[first : first + count] = _resized_rows(narrowed.mT, side).mT
    return result if result.dtype == np.uint8 else result.clip(0, 1, out=result)


def _resized_rows(pixels: Pixels, width: int) -> Pixels:
    """The filter treats rows and columns in turn, so all rows can go as one tall picture."""
    tall = Image.fromarray(pixels.reshape(-1, pixels.shape[3]))
    tall = tall.resize((width, tall.height), Image.Resampling.BILINEAR)
    return np.asarray(tall).reshape(*pixels.shape[:3], width)


def _label(value: Any, name: str) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        # macOS and Linux spell accents differently, and folder 07 is class 7.
        word = unicodedata.normalize("NFC", value.strip())
        word = word.encode(errors="backslashreplace").decode()
        if not word:
            raise InputError(f"{name} has an empty label; label that image or remove it")
        return str(int(word)) if is_whole(word) else word
    if not float(value).is_integer():
        raise InputError(f"{name} has the label {value}; classes are whole numbers or strings")
    return str(int(value))


def _channels_first(pixels: NDArray[Any], name: str) -> NDArray[Any]:
    if not pixels.size:
        raise InputError(f"{name} holds no images")
    if pixels.ndim == 3:
        return pixels[:, None]
    if pixels.ndim == 4:
        for sizes in ((1, 3), (1, 2, 3, 4)):
            first, last = pixels.shape[1] in sizes, pixels.shape[3] in sizes
            if first != last:
                return pixels if first else pixels.transpose(0, 3, 1, 2)
    raise InputError(
        f"cannot tell the layout of {name}, of shape {pixels.shape}; reshape it to N x H x W, "
        f"N x H x W x C or N x C x H x W, with 1 to 4 channels and larger sides"
    )


def _scaled(pixels: NDArray[Any], name: str) -> Pixels:
    if pixels.dtype.kind == "b":
        return pixels.astype(np.uint8) * np.uint8(255)
    if pixels.dtype.kind not in "iuf":
        raise InputError(f"{name} holds {pixels.dtype}; images must be uint8, or floats in [0, 1]")
    low, high = pixels.min(), pixels.max()
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} holds NaN or infinity; remove or repair those images")
    span = f"{name} holds {pixels.dtype} values from {low:g} to {high:g}"
    if pixels.dtype.kind != "f":
        if low < 0 or high > 255 or high == 1:
            raise InputError(f"{span}, not 0 to 255; scale them to floats in [0, 1]")
        return pixels.astype(np.uint8, copy=False)
    if low < -_ROUNDING:
        raise InputError(
            f"{span}, so it looks already normalised. rho is in pixel units: undo the "
            f"normalisation (x * std + mean) and save floats in [0, 1]"
        )
    if high > 1 + _ROUNDING:
        raise InputError(
            f"{span}, beyond [0, 1]; divide by the brightest possible value (255, for most images)"
        )
    return _as_bytes_if_exact(pixels)


def _as_bytes_if_exact(pixels: NDArray[Any]) -> Pixels:
    """Floats that are bytes divided by 255 become those bytes, and so the same data."""
    tolerance = 255 * max(float(np.finfo(pixels.dtype).eps) / 2, _ROUNDING)
    result = np.empty(pixels.shape, np.uint8)
    for first in range(0, len(pixels), _CHUNK):
        scaled = pixels[first : first + _CHUNK].astype(np.float32) * 255
        whole = np.rint(scaled)
        if np.abs(scaled - whole).max() > tolerance:
            return np.asarray(pixels.clip(0, 1), np.float32)
        result[first : first + _CHUNK] = whole
    return result

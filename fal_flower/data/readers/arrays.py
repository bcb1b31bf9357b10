"""One array of inputs, read as the kind that `input-kind` states."""

from typing import Any

from numpy.typing import NDArray

from fal_flower.config.input_kinds import RANGED, stated_range
from fal_flower.data import signal_arrays
from fal_flower.data.examples import Labelled, Shape
from fal_flower.data.image_arrays import clean_images
from fal_flower.data.labels import labels_of
from fal_flower.data.readers.reading import Reading
from fal_flower.support.errors import InputError

_ELONGATED = 8
_OTHER_KINDS = {
    2: "If each row is a signal, set input-kind=signal; if it is features, input-kind=table",
    3: "If they are signals, as channels x length, set input-kind=signal",
    4: "If they are volumes, set input-kind=volume",
    5: "If they are volumes, set input-kind=volume",
}


def read_array(raw: NDArray[Any], labels: NDArray[Any], name: str, reading: Reading) -> Labelled:
    """`name` says in messages where the arrays came from."""
    if reading.config.input_kind == "table":
        return _read_table(raw, labels, name, reading)
    inputs = read_inputs(raw, name, reading)
    kind = signal_arrays.kind_of(inputs.shape[1:])
    return Labelled(inputs, labels_of(len(inputs), kind, labels, name))


def read_inputs(raw: NDArray[Any], name: str, reading: Reading) -> NDArray[Any]:
    config = reading.config
    if config.input_kind in RANGED:
        return _read_ranged(raw, name, reading)
    doubt = _other_kind(raw.shape) if config.input_kind == "auto" else ""
    try:
        images = clean_images(raw, name, config.pixel_max)
    except InputError as error:
        if not (doubt := doubt or _OTHER_KINDS.get(raw.ndim, "") * (raw.ndim == 3)):
            raise
        raise InputError(f"{error}. {doubt}") from None
    if doubt:
        size = " x ".join(map(str, images.shape[2:]))
        reading.warnings.append(
            f"The inputs are read as images of {size}. {doubt}; otherwise, set input-kind=image"
        )
    return images


def _read_ranged(raw: NDArray[Any], name: str, reading: Reading) -> NDArray[Any]:
    raw = signal_arrays.channels_first(raw, reading.config.input_kind, name)
    extremes = signal_arrays.finite_extremes(raw, name)
    ends = stated_range(reading.config) or signal_arrays.range_of_type(raw.dtype, extremes, name)
    reading.ranges[name] = ends
    outside = signal_arrays.count_outside(raw, ends)
    reading.warnings += signal_arrays.clipping_warnings(outside, raw.size, extremes, name)
    return signal_arrays.scaled(raw, ends)


def _read_table(raw: NDArray[Any], labels: NDArray[Any], name: str, reading: Reading) -> Labelled:
    from fal_flower.data.readers.tables.reader import read_features

    if raw.ndim != 2:
        raise InputError(
            f"{name} has the shape {raw.shape}, and input-kind=table takes N x F; reshape it, or "
            f"change input-kind"
        )
    return read_features(raw, labels_of(len(raw), "row", labels, name), name, reading).train


def _other_kind(shape: Shape) -> str:
    """Advise on an array whose shape is an unlikely one for images."""
    sides = sorted(shape[1:])
    like_images = (len(shape) == 3 and sides[1] < _ELONGATED * sides[0]) or (
        len(shape) == 4 and min(shape[1], shape[3]) <= 4
    )
    return "" if like_images else _OTHER_KINDS.get(len(shape), "")

"""Read replies, and refuse any that could poison the global model or its scores."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.lib import format as npy
from numpy.typing import NDArray

from strategies.mean import State
from strategies.weighting import Report

_MAX_FIGURE = 1e30  # so that sums over clients stay finite


class BadReplyError(ValueError):
    """A reply that must not be used."""


class NonFiniteError(BadReplyError):
    """A reply that holds NaN or infinity, as when training diverges."""


def to_state(record: ArrayRecord) -> State:
    """Return read-only views of the record's arrays."""
    return {name: _view(array) for name, array in record.items()}


def _view(array: Array) -> NDArray[Any]:
    """`Array.numpy` parses every .npy header afresh: for a small model, most of a server's work."""
    data = array.data
    if not data.startswith(npy.magic(1, 0)):
        return array.numpy()
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _header(data[8:start])
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")


@lru_cache(maxsize=1024)
def _header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return npy.read_array_header_1_0(BytesIO(text))


def to_record(state: State) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in state.items()})


def read_report(client: int, content: RecordDict) -> Report:
    examples = _figure(content, "num-examples", _MAX_FIGURE)
    loss = _figure(content, "adversarial-loss", _MAX_FIGURE)
    # A total variation is at most 1, give or take float32 rounding.
    drift = _figure(content, "drift", 1.001) if "drift" in content["metrics"] else None
    return Report(client, int(examples), loss, drift)


def read_scores(content: RecordDict, names: Iterable[str]) -> dict[str, float]:
    return {
        name: _figure(content, name, 1 if name.endswith("accuracy") else _MAX_FIGURE)
        for name in names
    }


def check_update(content: RecordDict, expected: Mapping[str, np.ndarray]) -> None:
    """Require finite arrays with exactly the names, shapes and dtypes of the global model."""
    try:
        update = to_state(content.array_records["arrays"])
    except (KeyError, TypeError, ValueError, EOFError) as error:
        raise BadReplyError(f"its arrays cannot be read: {error!r}") from error
    if odd := sorted(update.keys() ^ expected.keys()):
        raise BadReplyError(f"its arrays are not the model's: {', '.join(odd[:3])}")
    for name, array in update.items():
        if (array.dtype, array.shape) != (expected[name].dtype, expected[name].shape):
            found, wanted = (f"{a.dtype}{list(a.shape)}" for a in (array, expected[name]))
            raise BadReplyError(f"{name} is {found}, not {wanted}")
        if not np.isfinite(array).all():
            raise NonFiniteError(f"{name} holds NaN or infinity")
        if name.endswith("running_var") and (array < 0).any():
            raise BadReplyError(f"{name} holds a negative variance")


def _figure(content: RecordDict, name: str, most: float) -> float:
    metrics = content.metric_records.get("metrics")
    value = None if metrics is None else metrics.get(name)
    if not isinstance(value, int | float):
        raise BadReplyError(f"it has no number {name!r} in its 'metrics' record")
    if not math.isfinite(value) or value > _MAX_FIGURE:
        raise NonFiniteError(f"its {name} is {value}")
    if not 0 <= value <= most:
        raise BadReplyError(f"its {name} is {value}, which is impossible")
    return float(value)

"""How messages cross a SuperLink: stamped with our version, and with all arrays in one.

Flower spends several HTTP requests on every array.
"""

from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from safetensors import SafetensorError
from safetensors.numpy import load

from fal_flower import __version__
from fal_flower.runs.checkpoint import encode
from fal_flower.support.errors import InputError

STAMP, _PACKED = "fal-flower", "packed"


def packed(content: RecordDict) -> RecordDict:
    records = content.array_records
    stamp = ConfigRecord({"version": __version__, "records": list(records)})
    result = RecordDict({**content.config_records, **content.metric_records, STAMP: stamp})
    if records:
        arrays = {f"{key}/{n}": a.numpy() for key, own in records.items() for n, a in own.items()}
        result[_PACKED] = ArrayRecord({_PACKED: Array(np.frombuffer(encode(arrays), np.uint8))})
    return result


def check_stamp(content: RecordDict) -> ConfigRecord:
    stamp = content.config_records.get(STAMP, ConfigRecord())
    if (version := stamp.get("version")) != __version__:
        raise InputError(
            f"it has fal-flower {__version__}, and the other end {version or 'an older one'!s}; "
            f"install the same version everywhere"
        )
    return stamp


def unpacked(content: RecordDict) -> RecordDict:
    stamp = check_stamp(content)
    try:
        arrays: dict[str, dict[str, Array]] = {key: {} for key in stamp["records"]}  # type: ignore[union-attr, misc]
        if arrays:
            for path, array in load(
                content.array_records[_PACKED][_PACKED].numpy().tobytes()
            ).items():
                key, _, name = path.partition("/")
                arrays[key][name] = Array(array)
        others: dict[str, Any] = {**content.config_records, **content.metric_records}
        del others[STAMP]
        return RecordDict({**others, **{key: ArrayRecord(own) for key, own in arrays.items()}})
    except (SafetensorError, KeyError, TypeError, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"the message's arrays cannot be read: {error!r}") from None

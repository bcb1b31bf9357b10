"""Carry the caller's objects to the engine and its workers, through the engine's private folder."""

import copyreg
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from fal_flower import plugins
from fal_flower.config.schema import Config
from fal_flower.plugins import objects
from fal_flower.support.errors import InputError

_PARTS, _DATA = "parts.pickle", "data.pickle"


def pack(configs: Sequence[Config], scratch: Path) -> None:
    """The data goes apart, since each worker gets only the shards that it serves."""
    parts = {value for config in configs for value in plugins.references(config).values()}
    for name, wanted in ((_PARTS, parts), (_DATA, {config.dataset for config in configs})):
        chosen = {key: value for key, value in objects.HELD.items() if key in wanted}
        with (scratch / name).open("wb") as file:
            try:
                _Pickler(file).dump(chosen)
            except (pickle.PicklingError, TypeError, RuntimeError) as error:
                raise InputError(
                    f"{' or '.join(chosen)} cannot be sent to a worker: {error}. Give a function "
                    f"that builds it, or use engine='inline'"
                ) from error


def unpack(scratch: Path) -> bytes:
    """Hold the objects in this process, and return the parts as workers take them."""
    with (scratch / _DATA).open("rb") as file:
        objects.HELD.update(pickle.load(file))
    parts = (scratch / _PARTS).read_bytes()
    objects.HELD.update(pickle.loads(parts))
    return parts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also takes the two kinds of module that refuse to be pickled."""

    def reducer_override(self, obj: Any) -> Any:
        if hasattr(type(obj), "named_parameters"):
            import torch

            if isinstance(obj, torch.jit.ScriptModule):
                saved = io.BytesIO()
                torch.jit.save(obj, saved)
                return torch.jit.load, (io.BytesIO(saved.getvalue()),)
            if torch.nn.utils.parametrize.is_parametrized(obj):
                return copyreg.__newobj__, (type(obj),), vars(obj)  # type: ignore[attr-defined]
        return super().reducer_override(obj)

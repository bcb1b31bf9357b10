"""The hash by which the run folders of version 0.1.0 know an object. It must never change.

It gives one hash to many objects, so it serves only to find those runs.
"""

import dis
import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch

from fal_flower.support.sources import is_own, source_hash

_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, PurePath, np.generic)
_PLAIN_TORCH = (torch.dtype, torch.device)
_INCIDENTAL = {"__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "_abc_impl"}
_FORMER_MODULES = {
    "clients.model_state": "clients.borrow",
    "fal_flower.plugins.logged_metrics": "fal_flower.support.logged",
}


def legacy_hash(value: object) -> str:
    digest = hashlib.sha256()
    seen: dict[int, object] = {}  # the values too, so that no id is used again
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), memoryview):
            digest.update(item)
        elif isinstance(item, _PLAIN + _PLAIN_TORCH):
            digest.update(repr(item).encode())
        elif isinstance(item, tuple) or id(item) not in seen:
            seen[id(item)] = item
            waiting += _parts(item)
    return digest.hexdigest()[:8]


def _parts(item: Any) -> list[object]:
    match item:
        case torch.Tensor() if torch.nn.parameter.is_lazy(item) or item.is_meta:
            return ["unset"]
        case torch.Tensor():
            tensor = item.detach().cpu().to_dense()
            values = tensor.dequantize() if tensor.is_quantized else tensor
            raw = values.contiguous().view(-1).view(torch.uint8).numpy()
            return [item.dtype, *item.shape, item.requires_grad, raw]
        case np.ndarray() if not item.dtype.hasobject:
            return [str(item.dtype), *item.shape, np.ascontiguousarray(item).reshape(-1).data]
        case pd.DataFrame():
            return [*map(str, item.columns), pd.util.hash_pandas_object(item, False).to_numpy()]
        case Mapping():
            return [len(item), *item.keys(), *item.values()]
        case list() | tuple() | np.ndarray():
            return [len(item), *item]
        case set() | frozenset():
            return [*sorted(map(legacy_hash, item))]
        case torch.jit.ScriptModule():
            return [getattr(item, "code", ""), dict(item.state_dict()), list(item.children())]
        case partial():
            return [item.func, item.args, item.keywords]
        case property():
            return [item.fget]
        case staticmethod() | classmethod():
            return [item.__func__]
        case MethodType():
            return [item.__func__, item.__self__]
        case ModuleType():
            own = is_own(item.__name__) and item.__name__ != "__main__"
            return [item.__name__, own and source_hash(item.__name__)]
        case CodeType():
            return [item.co_code, item.co_consts, item.co_names]
        case FunctionType():
            return _function_parts(item)
        case type() if is_own(item.__module__):
            members = {name: v for name, v in vars(item).items() if name not in _INCIDENTAL}
            return [item.__name__, item.__bases__, members]
        case type():
            return [_home(item), item.__qualname__]
    return [type(item), getattr(item, "__name__", None), dict(getattr(item, "__dict__", {}))]


def _function_parts(function: FunctionType) -> list[object]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if not is_own(function.__globals__.get("__name__")):
        return [_home(function), function.__qualname__, cells]
    used = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used]


def _home(item: type | FunctionType) -> str:
    return _FORMER_MODULES.get(item.__module__, item.__module__)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)

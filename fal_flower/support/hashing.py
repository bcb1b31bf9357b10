"""A hash of a Python object's weights, data and code, the same in every process.

A pickle would not do: it holds memory addresses and the names of a notebook's cells, and only the
name of a function. The object is written out as a tree, in which each node gives its kind and its
length, so that no two trees have the same bytes.
"""

import copyreg
import hashlib
import re
import sys
import threading
from collections import ChainMap
from collections.abc import Iterator, MappingView
from functools import reduce
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeAlias
from weakref import ReferenceType

import numpy as np
import pandas as pd
import torch
from torch.utils.hooks import RemovableHandle

from fal_flower.support import bytecode
from fal_flower.support.sources import has_own_source, is_library, is_own, source_hash

_PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes}
_WITHOUT_SETTINGS = (type(threading.Lock()), type(threading.RLock()), RemovableHandle)
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
# A class's remarks, and what Python and pydantic derive from the rest, with addresses in it.
_INCIDENTAL = re.compile(
    r"__(doc|module|firstlineno|slotnames|annotat\w+|signature|pydantic_(?!fields__)\w+)__|_abc_impl"
)

_Seen: TypeAlias = ChainMap[int, tuple[int, object]]
"""By id, the place of each object, and the object too, so that no id is used again."""


class UnreadableError(Exception):
    """The object holds something whose contents Python does not show, such as a generator."""


class _Bytes(NamedTuple):
    content: memoryview


def object_hash(value: object) -> str:
    """Return 16 hexadecimal digits, or raise `UnreadableError` with the name of the type at fault.

    >>> object_hash((1, 23)) == object_hash((31, 2))
    False
    """
    return _digest(value, ChainMap()).hex()[:16]


def _digest(value: object, seen: _Seen) -> bytes:
    digest, waiting, count = hashlib.sha256(), [value], len(seen)

    def write(kind: str, content: bytes | memoryview) -> None:
        digest.update(f"{kind} {len(content)} ".encode())
        digest.update(content)

    while waiting:
        item = waiting.pop()
        if type(item) is _Bytes:
            write("bytes", item.content)
        elif type(item) in _PLAIN:
            write("plain", (hex(item) if type(item) is int else ascii(item)).encode())
        elif id(item) in seen:
            write("again", str(seen[id(item)][0]).encode())
        else:
            if type(item) not in (tuple, frozenset, CodeType):  # Python shares these as it likes
                seen[id(item)], count = (count, item), count + 1
            try:
                parts = _parts(item, seen)
            except UnreadableError:
                raise
            except Exception as error:  # an object's own methods can fail in any way
                raise UnreadableError(type(item).__name__) from error
            write("node", str(len(parts)).encode())
            waiting += reversed(parts)
    return digest.digest()


def _parts(item: Any, seen: _Seen) -> list[object]:
    """Return the kind of the object, and then all that it holds."""
    if type(item) in (list, tuple):
        if set(map(type, item)) <= {str, float}:  # a column of a table, in one piece
            return ["flat", ascii(item)]
        return [type(item).__name__, *item]
    if type(item) in (dict, MappingProxyType):
        return ["dict", *item.keys(), *item.values()]
    if isinstance(item, set | frozenset):  # their order changes from process to process
        members = sorted(_digest(member, seen.new_child()) for member in item)
        return ["set", type(item), _attributes(item), *members]
    return _data_parts(item) or _code_parts(item) or _instance_parts(item)


def _data_parts(item: Any) -> list[object] | None:
    match item:
        case torch.Tensor() if torch.nn.parameter.is_lazy(item):
            return ["lazy", type(item)]
        case torch.Tensor():
            about = type(item), str(item.dtype), str(item.layout), item.requires_grad, *item.shape
            return ["tensor", about, vars(item), None if item.is_meta else _tensor_bytes(item)]
        case np.ndarray() if type(item) in (np.ndarray, np.memmap):
            return ["array", str(item.dtype), item.shape, _array_content(item)]
        case np.generic():
            return ["scalar", np.array(item)]
        case memoryview():
            return ["view", item.format, item.shape, item.tobytes()]
        case pd.DataFrame():
            columns = [column.array for _, column in item.items()]
            return ["frame", item.columns, item.index, columns, item.attrs]
        case pd.Series():
            return ["series", item.name, item.index, item.array, item.attrs]
        case pd.Index():
            values = item.to_flat_index().array
            return ["index", list(item.names), values, getattr(item, "freqstr", None)]
        case pd.Categorical():
            return ["categories", item.categories, item.ordered, item.codes]
        case pd.api.extensions.ExtensionArray():
            exact = isinstance(item, pd.arrays.NumpyExtensionArray)
            return ["column", str(item.dtype), np.array(item, None if exact else object)]
    return None


def _tensor_bytes(tensor: torch.Tensor) -> _Bytes:
    values = tensor.detach().cpu().to_dense()
    values = values.dequantize() if values.is_quantized else values
    flat = torch.empty(values.numel(), dtype=values.dtype).copy_(values.flatten())
    return _Bytes(flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b""))


def _array_content(array: np.ndarray) -> object:
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.tolist() if array.dtype.hasobject else _Bytes(flat.view(np.uint8).data)


def _code_parts(item: Any) -> list[object] | None:
    if original := _uncompiled(item):
        return ["compiled", *original]
    if type(item).__module__ == "torch._ops":
        return ["operator", repr(item)]
    match item:
        case type() | FunctionType() if _is_published(item):
            return ["name", item.__module__, item.__qualname__]
        case type():
            return ["class", item.__name__, type(item), item.__bases__, _members(item)]
        case FunctionType():
            return ["function", *_function_parts(item)]
        case MethodType() | BuiltinFunctionType() if _is_global_method(item):
            return ["global", type(item.__self__), item.__name__]
        case MethodType():
            return ["method", item.__func__, item.__self__]
        case BuiltinFunctionType() if not isinstance(item.__self__, type) and item.__module__:
            return ["name", item.__module__, item.__name__]
        case ModuleType():
            own = is_own(item.__name__) and item.__name__ != "__main__"
            made = item.__name__ not in sys.modules
            return [
                "module",
                item.__name__,
                own and source_hash(item.__name__),
                made and _members(item),
            ]
        case CodeType():
            return ["code", *bytecode.behaviour(item)]
        case CellType():
            return ["cell", *([] if item == CellType() else [item.cell_contents])]
        case GetSetDescriptorType():
            return ["descriptor", item.__objclass__, item.__name__]
        case property():
            return ["property", item.fget, item.fset, item.fdel]
        case staticmethod() | classmethod():
            return ["wrapper", type(item), item.__func__]
        case torch.jit.ScriptModule() | torch.jit.ScriptFunction():
            return ["script", *_script_parts(item)]
    return None


def _uncompiled(item: Any) -> list[object]:
    """Return what `torch.compile` or Numba was given, since their wrappers hold random ids."""
    if str(type(item).__module__).startswith("numba.") and hasattr(item, "py_func"):
        return [item.py_func, item.targetoptions]
    if isinstance(item, torch.nn.Module) and "_orig_mod" in dict(item.named_children()):
        return [item._orig_mod]
    if isinstance(item, FunctionType) and item.__globals__.get("__package__") == "torch._dynamo":
        return [vars(item)["__wrapped__"]] if "__wrapped__" in vars(item) else []
    return []


def _is_published(item: type | FunctionType) -> bool:
    """Whether its name says all, since a library defines it so. One made at run time may vary."""
    if isinstance(item, type) and item.__flags__ & _IMMUTABLE_TYPE:
        return True
    path, module = item.__qualname__.split("."), sys.modules.get(item.__module__)
    found: object = reduce(lambda owner, name: getattr(owner, name, None), path, module)
    return found is item and is_library(item.__module__)


def _is_global_method(method: Any) -> bool:
    """`random.random` is a method of a generator that every process seeds anew."""
    module = type(method.__self__).__module__
    return is_library(module) and getattr(sys.modules[module], method.__name__, None) is method


def _members(owner: type | ModuleType) -> dict[str, object]:
    members = {n: value for n, value in vars(owner).items() if not _INCIDENTAL.fullmatch(n)}
    if isinstance(owner, ModuleType):
        return {name: value for name, value in members.items() if not name.startswith("__")}
    if getattr(members.get("step"), "hooked", False):  # torch's doing, on first use
        members["step"] = members["step"].__wrapped__
    return members


def _function_parts(function: FunctionType) -> list[object]:
    code, space = function.__code__, function.__globals__
    bound = [function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)]
    if is_library(space.get("__name__")):
        return [space["__name__"], code.co_qualname, code.co_name == "<lambda>" and code, *bound]
    used = {name: space[name] for name in bytecode.global_names(code) if name in space}
    imported = filter(has_own_source, bytecode.imported_modules(code, space.get("__package__")))
    # A module's file does not show what was assigned later, as in `settings.WIDTH = 64`.
    settings = [
        {name: vars(module)[name] for name in bytecode.names(code) if name in vars(module)}
        for module in used.values()
        if isinstance(module, ModuleType) and is_own(module.__name__)
    ]
    return [code, *bound, used, list(map(source_hash, imported)), settings]


def _script_parts(script: Any) -> Iterator[object]:
    if graph := getattr(script, "inlined_graph", None):
        # Without the places in the source, and the numbers that tell classes of one name apart.
        text = re.sub(r" # .*|\.___torch_mangle_\d+", "", str(graph))
        yield text
        constants = graph.findAllNodes("prim::Constant")
        yield [
            n.t("value") for n in constants if n.hasAttribute("value") and n.kindOf("value") == "t"
        ]
        read = re.findall(r'GetAttr\[name="(\w+)"', text)
        for module in script.modules() if isinstance(script, torch.nn.Module) else ():
            yield {name: getattr(module, name) for name in read if hasattr(module, name)}
    if isinstance(script, torch.nn.Module):
        yield from (dict(script.state_dict(keep_vars=True)), list(script.children()))


def _instance_parts(item: Any) -> list[object]:
    """Ask the object what it holds as pickle does, which fails if it has state that it hides."""
    match item:
        case torch.nn.Module():  # a parametrised one refuses to be pickled
            return ["network", type(item), _with_ranked_hooks(vars(item)), _slots(item)]
        case ReferenceType():
            return ["reference", item()]
        case MappingView():
            return ["items", type(item), *item]  # type: ignore[misc]
        case _ if item is sys.stdout or item is sys.stderr:
            return ["terminal"]
        case _ if isinstance(item, _WITHOUT_SETTINGS):
            return ["token", type(item)]
    reducer = copyreg.dispatch_table.get(type(item))
    reduced = reducer(item) if reducer else item.__reduce_ex__(4)
    if isinstance(reduced, str):  # a singleton, or a wrapper such as `functools.cache`
        return ["singleton", type(item), reduced, _attributes(item)]
    contents = [list(items or ()) for items in reduced[3:5]]
    # The user's `__getstate__` may leave out what matters here.
    own = None if is_library(type(item).__module__) else _attributes(item)
    return ["instance", type(item), reduced[:3], contents, own]


def _with_ranked_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """torch numbers a hook by how many the process has registered before it."""
    tables = {
        name: table
        for name, table in attributes.items()
        if name.startswith("_") and "_hooks" in name and isinstance(table, dict)
    }
    keys = list(dict.fromkeys(key for table in tables.values() for key in table))
    return attributes | {
        name: {keys.index(key): hook for key, hook in table.items()}
        for name, table in tables.items()
    }


def _attributes(item: object) -> list[object]:
    return [dict(getattr(item, "__dict__", {})), _slots(item)]


def _slots(item: object) -> object:
    state = object.__getstate__(item)
    return state[1] if isinstance(state, tuple) else None

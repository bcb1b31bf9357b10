"""Put the preparation of raw data in front of a model's ONNX graph."""

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from fal_flower.data.columns import Column
from fal_flower.data.inputs import Input
from fal_flower.data.missing import SPELLINGS
from fal_flower.runs.manifest import Manifest
from fal_flower.serving.preparation import trained_on_pictures

OPSET = 20
"""The first that has regular expressions."""

_FLOAT, _DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
_WHOLE = re.compile(r"-?[0-9]+")
_SPACE = r"[ \x{a0}\x{1680}\x{2000}-\x{200a}\x{202f}\x{205f}\x{3000}]"  # as a sheet trims
_PILLOW_UNIT = 2.0**22  # its filter's weights are whole multiples of one over this
_NEARLY_WHOLE = 255e-6
_HEIGHT, _WIDTH = 2, 3


class _Builder:
    """Collect nodes. A string names a value, and anything else becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self.graph = onnx.GraphProto()
        self._names = (f"{prefix}raw/{number}" for number in count())

    def input(self, name: str, kind: int, shape: Sequence[int | str] = ()) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
        return name

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        name, names = name or next(self._names), list(map(self._named, inputs))
        self.graph.node.append(helper.make_node(operator, names, [name], **attributes))
        return name

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        constant = numpy_helper.from_array(np.asarray(value), next(self._names))
        self.graph.initializer.append(constant)
        return constant.name


def with_preparation(model: onnx.ModelProto, manifest: Manifest) -> onnx.ModelProto:
    """Return a graph that takes raw data, where `model` takes it prepared."""
    wanted, prefix, output = manifest.input, "model/", "logits"
    taken = {column.name for column in wanted.columns}
    while output in taken or any(name.startswith(prefix) for name in taken):
        prefix, output = f"_{prefix}", f"{output}_" if output in taken else output
    model, op = compose.add_prefix(model, prefix, rename_functions=False), _Builder(prefix)
    if wanted.kind == "table":
        prepared = _table(op, wanted)
    elif wanted.kind == "image":
        prepared = _image(op, wanted, as_bytes=trained_on_pictures(manifest))
    else:
        assert wanted.value_range is not None
        prepared = _shares(op, op.input("input", _FLOAT, wanted.shape), *wanted.value_range)
    graph = model.graph
    op("Cast", prepared, to=_FLOAT, name=graph.input[0].name)
    op.graph.node.extend(graph.node)
    graph.output[0].name = op("Identity", graph.output[0].name, name=output)
    del graph.node[:], graph.input[:]
    graph.MergeFrom(op.graph)
    return model


def inputs_of(model: onnx.ModelProto) -> dict[str, np.dtype[Any]]:
    return {
        each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        for each in model.graph.input
    }


def _shares(op: _Builder, raw: str, low: Any, high: Any) -> str:
    """Scale to [0, 1], in float64 as training does."""
    span = np.where(high > low, np.subtract(high, low), 1.0)
    return op("Clip", op("Div", op("Sub", op("Cast", raw, to=_DOUBLE), low), span), 0.0, 1.0)


def _table(op: _Builder, wanted: Input) -> str:
    """Scale all the numbers at once, and then put each value in its place."""
    numbers: dict[int, Column] = {}
    cells, parts, places = [], [], list[int]()
    for place, column in wanted.places():
        is_text = column.kind == "category" and not _holds_codes(column)
        cell = op(
            "Unsqueeze", op.input(column.name, TensorProto.STRING if is_text else _FLOAT), [1]
        )
        if column.kind == "number":
            numbers[place] = column
            cells.append(cell)
        else:
            flags = _text_flags(op, cell, column) if is_text else _code_flags(op, cell, column)
            parts.append(op("Cast", op("Concat", *flags, axis=1), to=_DOUBLE))
            places += range(place, place + len(column.categories) + column.gaps)
    if numbers:
        raw = op("Concat", *cells, axis=1)
        low, high = np.array([(c.low, c.high) for c in numbers.values()], float).T
        empty = op("IsNaN", raw)
        parts += [op("Where", empty, 0.0, _shares(op, raw, low, high))]
        parts += [op("Cast", empty, to=_DOUBLE)]
        places += [*numbers, *(place + 1 if c.gaps else -1 for place, c in numbers.items())]
    order = np.argsort(places)[places.count(-1) :]
    return op("Gather", op("Concat", *parts, axis=1), order, axis=1)


def _holds_codes(column: Column) -> bool:
    """Whether every category is a number that float32 keeps as it is written, as 007 is not."""
    return all(
        re.fullmatch(r"-?[0-9]{1,7}(\.[0-9]+)?", code)
        and np.format_float_positional(np.float32(code), trim="-") == code
        for code in column.categories
    )


def _code_flags(op: _Builder, cell: str, column: Column) -> list[str]:
    flags = [op("Equal", cell, np.array(column.categories, np.float32))]
    return [*flags, op("IsNaN", cell)] if column.gaps else flags


def _text_flags(op: _Builder, cell: str, column: Column) -> list[str]:
    def matches(pattern: str) -> str:
        return op("RegexFullMatch", cell, pattern=f"{_SPACE}*(?:{pattern}){_SPACE}*")

    patterns = [_spellings(each, declared=column.declared) for each in column.categories]
    flags = list(map(matches, patterns))
    if not column.gaps:
        return flags
    missing = matches(f"(?i:{'|'.join(map(re.escape, sorted(SPELLINGS)))})")
    return [*flags, op("And", missing, op("Not", matches("|".join(patterns))))]


def _spellings(category: str, *, declared: bool) -> str:
    """Return a pattern for the cells that a table's reader takes for the category.

    >>> [_spellings(each, declared=False) for each in ("1", "true", "a+")]
    ['1(?:[.,]0)?', '(?i:true)', 'a\\\\+']
    """
    if _WHOLE.fullmatch(category):
        return f"{category}(?:[.,]0)?"
    if declared or category in ("true", "false"):
        words = rf"(?:\s|{_SPACE})+".join(map(re.escape, category.split()))
        return f"(?i:{words})"
    return re.escape(category)


def _image(op: _Builder, wanted: Input, *, as_bytes: bool) -> str:
    """Work in units of 1/255. Whole ones are bytes, which resizing rounds after each axis."""
    channels, *sides = wanted.shape
    size = ("height", "width") if wanted.image_size else sides
    shape = [*size, channels] if channels > 1 else [*size]
    raw = op.input("input", _FLOAT if wanted.pixel_max else TensorProto.UINT8, shape)
    x = op("Cast", raw, to=_DOUBLE)
    x = op("Transpose", x, perm=[0, 3, 1, 2]) if channels > 1 else op("Unsqueeze", x, [1])
    whole: Any = True
    if wanted.pixel_max:
        x = op("Clip", op("Div", x, wanted.pixel_max / 255), 0.0, 255.0)
        rounded = op("Round", x)
        if not as_bytes:
            furthest = op("ReduceMax", op("Abs", op("Sub", x, rounded)), keepdims=0)
            whole = op("LessOrEqual", furthest, _NEARLY_WHOLE)
        x = op("Where", whole, rounded, x)
    # No Transpose, which onnxruntime 1.22 to 1.25 fuse into a MatMul that lacks float64.
    for axis in (_WIDTH, _HEIGHT) if wanted.image_size else ():
        weights = _bilinear_weights(op, x, axis, wanted.image_size)
        x = op("MatMul", x, weights) if axis == _WIDTH else op("MatMul", weights, x)
        x = op("Where", whole, op("Floor", op("Add", x, 0.5)), x)
    return op("Clip", op("Div", x, 255.0), 0.0, 1.0)


def _bilinear_weights(op: _Builder, x: str, axis: int, size: int) -> str:
    """Return the matrix by which Pillow resizes an axis. ONNX's `Resize` rounds otherwise.

    That of the width multiplies an image from the right, and that of the height from the left.
    """
    old, new = (0, 1) if axis == _WIDTH else (1, 0)
    length = op("Cast", op("Gather", op("Shape", x), axis), to=_DOUBLE)
    scale = op("Div", length, float(size))
    sources = op("Unsqueeze", op("Range", 0.5, length, 1.0), [new])
    targets = op("Mul", np.expand_dims(np.arange(size) + 0.5, old), scale)
    distance = op("Abs", op("Sub", sources, targets))
    tent = op("Max", op("Sub", 1.0, op("Div", distance, op("Max", scale, 1.0))), 0.0)
    weights = op("Div", tent, op("ReduceSum", tent, [old]))
    return op("Div", op("Floor", op("Add", op("Mul", weights, _PILLOW_UNIT), 0.5)), _PILLOW_UNIT)

"""Vector code for Numba, written as plain Python.

Numba has no vector type. An `@inlined` function runs once, while its caller is being compiled, on
stand-ins that write an LLVM instruction for each thing done to them. So its lists, comprehensions
and `range` loops cost nothing afterwards, and only `loop` makes a loop in the machine code.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Self, get_args

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16

_INTEGER = ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_BUILDER: ContextVar[Any] = ContextVar("builder")


def _write(instruction: str, *operands: Any, **options: Any) -> Any:
    return getattr(_BUILDER.get(), instruction)(*operands, **options)


class Value:
    """An integer, a vector of floats, or a mask with a bit for each lane."""

    def __init__(self, code: Any) -> None:
        self.code = code

    def _with(self, other: "Value | float", on_integers: str, on_vectors: str) -> "Value":
        operands = self.code, _code(other, self.code.type)
        if self.code.type == _INTEGER:
            return Value(_write(on_integers, *operands))
        return Value(_write(on_vectors, *operands, flags=["contract"]))  # allows fused multiply-add

    def __add__(self, other: "Value | float") -> "Value":
        return self._with(other, "add", "fadd")

    def __sub__(self, other: "Value | float") -> "Value":
        return self._with(other, "sub", "fsub")

    def __mul__(self, other: "Value | float") -> "Value":
        return self._with(other, "mul", "fmul")

    def __rtruediv__(self, other: float) -> "Value":
        return Value(_write("fdiv", _code(other, _VECTOR), self.code))

    __radd__, __rmul__ = __add__, __mul__

    def at_most(self, limit: int) -> "Value":
        return where(self > limit, Value(_code(limit, self.code.type)), self)

    def __lt__(self, other: int) -> "Value":
        return Value(_code(other, _INTEGER)) > self

    def __gt__(self, other: "Value | float") -> "Value":
        """NaN counts as greater, so that a maximum passes it on."""
        compare = "icmp_signed" if self.code.type == _INTEGER else "fcmp_unordered"
        return Value(_write(compare, ">", self.code, _code(other, self.code.type)))


def _code(value: Value | float, kind: Any) -> Any:
    return value.code if isinstance(value, Value) else ir.Constant(kind, value)


ZERO = Value(ir.Constant(_VECTOR, None))


def _shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(lanes))
    return Value(_write("shuffle_vector", a.code, b.code, order))


def deal(a: Value, b: Value) -> tuple[Value, Value]:
    """Lay two vectors end to end, and return the even lanes and the odd ones."""
    return _shuffle(a, b, range(0, 2 * LANES, 2)), _shuffle(a, b, range(1, 2 * LANES, 2))


def halves(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the first halves of two vectors, end to end, and their second halves."""
    lanes = [*range(LANES // 2), *range(LANES, LANES + LANES // 2)]
    return _shuffle(a, b, lanes), _shuffle(a, b, [lane + LANES // 2 for lane in lanes])


def _repeated(number: Any) -> Value:
    first = Value(_write("insert_element", ZERO.code, number, _code(0, _INTEGER)))
    return _shuffle(first, first, [0] * LANES)


def where(condition: Value, a: Value, b: Value) -> Value:
    return Value(_write("select", condition.code, a.code, b.code))


def as_exponent(vector: Value) -> Value:
    """Return the floats whose sign and exponent are the last nine bits of each lane."""
    bits = ir.VectorType(ir.IntType(32), LANES)
    shifted = _write("shl", _write("bitcast", vector.code, bits), ir.Constant(bits, 23))
    return Value(_write("bitcast", shifted, _VECTOR))


Index = Value | int


class Array:
    """A contiguous array. Nothing checks its bounds."""

    item: ClassVar[Any]

    def __init__(self, start: Any, shape: Sequence[Value]) -> None:
        self._start, self.shape = _write("bitcast", start, self.item.as_pointer()), shape

    def at(self, *indices: Index) -> Self:
        """Return what NumPy's `array[indices]` would be a view of."""
        offset = Value(_code(0, _INTEGER))
        for axis, size in enumerate(self.shape):
            offset = offset * size + (indices[axis] if axis < len(indices) else 0)
        return type(self)(_write("gep", self._start, [offset.code]), self.shape[len(indices) :])

    def unless(self, condition: Value, other: Self) -> Self:
        return type(self)(_write("select", condition.code, other._start, self._start), self.shape)

    def _place(self, indices: Index | tuple[Index, ...]) -> Any:
        return self.at(*indices if isinstance(indices, tuple) else (indices,))._start

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Value:
        return Value(_write("load", self._place(indices), align=1))

    def __setitem__(self, indices: Index | tuple[Index, ...], value: Value) -> None:
        _write("store", value.code, self._place(indices), align=1)


class Vectors(Array):
    """float32, whose last axis is the lanes and takes no index."""

    item = _VECTOR


class Masks(Array):
    """uint16."""

    item = ir.VectorType(ir.IntType(1), LANES)


class Integers(Array):
    """int64."""

    item = _INTEGER


class Floats(Array):
    """float32. Reading one gives it in every lane."""

    item = ir.FloatType()

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Value:
        return _repeated(super().__getitem__(indices).code)

    def onwards(self) -> Vectors:
        """See the floats from here on as vectors."""
        return Vectors(self._start, [Value(_code(1, _INTEGER))])


class Sum:
    """A vector that a `loop` adds to, which stays in a register."""

    def __init__(self) -> None:
        self._place = cgutils.alloca_once_value(_BUILDER.get(), ZERO.code)

    def add(self, term: Value) -> None:
        _write("store", (self.value + term).code, self._place)

    @property
    def value(self) -> Value:
        return Value(_write("load", self._place))


def loop(stop: Value, step: int = 1) -> Iterator[Value]:
    bounds = (_code(bound, _INTEGER) for bound in (0, stop, step))
    with cgutils.for_range_slice(_BUILDER.get(), *bounds) as (index, _):
        yield Value(index)


def cases(value: Value, possible: Sequence[int]) -> Iterator[int]:
    """Compile the body of a `for` once for each `possible` integer, and run the one that holds."""
    for case in possible:
        with _write("if_then", _write("icmp_signed", "==", value.code, _code(case, _INTEGER))):
            yield case


def inlined(function: Callable[..., None]) -> Callable[..., None]:
    """Let kernels call `function`. Its annotations say how it sees their arrays."""
    signature = inspect.signature(function)

    def typed(_: Any, *kinds: Any) -> Any:
        def write(context: Any, builder: Any, _: Any, codes: Any) -> Any:
            _BUILDER.set(builder)
            given = zip(signature.parameters.values(), kinds, codes, strict=True)
            function(*(_stand_in(context, p.annotation, kind, code) for p, kind, code in given))
            return context.get_dummy_value()

        return types.none(*kinds), write

    # Numba reads the number of arguments from here.
    names = ("_", *signature.parameters)
    vars(typed)["__signature__"] = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    made: Callable[..., None] = intrinsic(typed)
    return made


def _stand_in(context: Any, wanted: Any, kind: Any, code: Any) -> Value | Array | None:
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, types.Number):
        return _repeated(code) if kind == types.float32 else Value(code)
    if kind.layout != "C":
        raise TypeError("kernels take contiguous arrays")
    array = context.make_array(kind)(context, _BUILDER.get(), code)
    shape = [Value(size) for size in cgutils.unpack_tuple(_BUILDER.get(), array.shape)]
    view: type[Array] = (*get_args(wanted), wanted)[0]  # `Vectors | None` is seen as `Vectors`
    return view(array.data, shape[:-1] if view is Vectors else shape)

"""Compare a block of the fast path with torch: its output, its gradients and its statistics.

The inputs and weights are made up from a fixed seed. So a verdict depends on settings and shapes
alone, is the same in every process, and is reached once in each.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Generator, Tensor, fx, nn
from torch.nn.functional import pad

from clients.fast.batch import to_torch
from clients.fast.ending import Ending
from clients.fast.lanes.tape import InLanes

Operation: TypeAlias = Callable[..., Any]

_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_TOLERANCE = 1e-3  # rounding comes to about 1e-6
_TIE = 1e-3
_REMEMBERED = 4096

_faults: dict[str, str] = {}


@dataclass(frozen=True)
class Form:
    """Stands for a batch of examples of this `shape`, which does or does not go into `lanes`."""

    lanes: bool
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """Some `layers` of a model, and the ReLU and pool `after` them, which are run as one.

    Each is a module or a function. `fast` makes their replacement from the `layers`, and takes
    what comes `after` to be the `ending`. A `frozen` block gives its weights no gradient.
    """

    name: str
    fast: Callable[..., Operation]
    layers: tuple[Any, ...]
    frozen: bool
    after: tuple[Any, ...] = ()
    ending: Ending = Ending()  # noqa: RUF009

    def exact(self, *args: Any, **kwargs: Any) -> Any:
        first, *rest = self.layers + self.after
        result = first(*args, **kwargs)
        for layer in rest:
            result = layer(result)
        return result


def fault_of(block: Block, args: Any, kwargs: Any) -> str:
    """Say what is wrong with the block for these arguments, in which a `Form` is a batch."""
    layers = block.layers + block.after
    parts = [(settings_of(layer), getattr(layer, "training", None)) for layer in layers]
    mkldnn: Any = torch.backends.mkldnn
    rounding = mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision
    key = repr((parts, block.frozen, block.ending, args, kwargs, rounding))
    if (fault := _faults.get(key)) is None:
        if len(_faults) >= _REMEMBERED:
            _faults.clear()
        # A new thread is in none of the caller's modes, such as `no_grad` and `autocast`.
        with ThreadPoolExecutor(1) as thread:
            fault = _faults[key] = thread.submit(_fault, block, args, kwargs).result()
    return fault


def settings_of(layer: Any) -> object:
    """Return all that one of torch's layers reads, but for its mode and its tensors' values."""
    if not isinstance(layer, nn.Module):
        return layer
    constants = list(map(vars(layer).get, getattr(type(layer), "__constants__", ())))
    shapes = [(name, *tensor.shape) for name, tensor in _tensors(layer).items()]
    return type(layer).__name__, constants, shapes


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    held: dict[str, Any] = vars(layer) | layer._parameters | layer._buffers
    return {name: held[name] for name in _TENSORS if held.get(name) is not None}


def _fault(block: Block, args: Any, kwargs: Any) -> str:
    forms: list[Any] = []
    fx.node.map_aggregate((args, kwargs), forms.append)
    lanes = any(isinstance(form, Form) and form.lanes for form in forms)
    try:
        exact = _Trial(block, args, kwargs, torch.float64)
        y, clear = exact.in_torch()
        slopes = torch.randn(y.shape, generator=exact.rng, dtype=y.dtype) * clear
        wanted = exact.results(y, slopes)
        ours = _Trial(block, args, kwargs, torch.float32 if lanes else torch.float64)
        if (found := ours.fast(lanes)).shape != y.shape:
            return "the shape of its fast output differs from torch's"
        for name, value in ours.results(found, slopes).items():
            if not _close(value, wanted[name]):
                return f"its fast {name} differs from torch's"
    except MemoryError:  # which is no property of the block
        raise
    except Exception as error:
        return f"its check raised {type(error).__name__} ({str(error).partition(chr(10))[0]})"
    return ""


def _close(found: Tensor, exact: Tensor) -> bool:
    """The made-up values are near 1, so a far smaller result is what cancellation has left."""
    size = max(float(exact.double().norm()), 0.1 * math.sqrt(exact.numel()))
    return found.shape == exact.shape and bool(found.double().dist(exact) <= _TOLERANCE * size)


class _Trial:
    """A copy of a block with its arguments. Each has the same values, in its own `dtype`."""

    def __init__(self, block: Block, args: Any, kwargs: Any, dtype: torch.dtype) -> None:
        self.rng, self._dtype = Generator().manual_seed(0), dtype
        self._sources: dict[str, Tensor] = {}
        self._statistics: dict[str, Tensor] = {}
        self._block = block
        self._block = replace(block, layers=tuple(map(self._layer, block.layers)))
        self._arguments = fx.node.map_aggregate((args, kwargs), self._argument)

    def in_torch(self) -> tuple[Tensor, Tensor | bool]:
        """Return the output, and where no rounding could change the ReLU's or the pool's choice."""
        block, (args, kwargs) = self._block, self._given(Tensor.clone)
        y = replace(block, after=()).exact(*args, **kwargs)
        clear = _is_clear(y.detach(), block.ending) if block.after else True
        for layer in block.after:
            y = layer(y)
        return y, clear

    def fast(self, lanes: bool) -> Tensor:
        args, kwargs = self._given(InLanes.entering if lanes else Tensor.clone)
        y: Tensor = to_torch(self._block.fast(*self._block.layers)(*args, **kwargs))
        return y

    def results(self, y: Tensor, slopes: Tensor) -> dict[str, Tensor]:
        sources = list(self._sources.values())
        total = (y * slopes.to(y)).sum()  # to pass `slopes` itself would make torch import SymPy
        gradients = torch.autograd.grad(total, sources, materialize_grads=True)
        named = dict(zip(self._sources, gradients, strict=True))
        return {"output": y.detach(), **named, **self._statistics}

    def _given(self, prepare: Callable[[Tensor], Any]) -> Any:
        return fx.node.map_aggregate(self._arguments, partial(_if_tensor, prepare))

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Form):
            return value
        examples = 5 if value.lanes else 2  # with 5, some lanes are filled and some are not
        x = self._normal(examples, *value.shape).requires_grad_()
        name = "input gradient"
        self._sources[f"{name} {len(self._sources) + 1}" if name in self._sources else name] = x
        return x

    def _layer(self, layer: Any) -> Any:
        if not isinstance(layer, nn.Module):
            return layer
        twin = copy(layer)
        for name, tensor in _tensors(layer).items():
            value = vars(twin)[name] = self._tensor(name, tensor.shape)
            if name not in ("weight", "bias"):
                self._statistics[name] = value
            elif not self._block.frozen:
                self._sources[f"{name} gradient"] = value.requires_grad_()
        return twin

    def _tensor(self, name: str, shape: torch.Size) -> Tensor:
        if name == "num_batches_tracked":
            return torch.ones(shape, dtype=torch.int64)
        values = self._normal(*shape)
        if name == "running_var":
            return values.abs_().add_(0.5)
        return values.div_(math.sqrt(math.prod(shape[1:])))

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.rng, dtype=torch.float32).to(self._dtype)


def _if_tensor(function: Callable[[Tensor], Any], value: Any) -> Any:
    return function(value) if isinstance(value, Tensor) else value


def _is_clear(x: Tensor, ending: Ending) -> Tensor:
    """Return, for each window, whether its largest value, or else the floor, leads clearly."""
    windows, first = x[..., None], -1 - len(ending.pool)
    for side in ending.pool:
        windows = windows.unfold(first, side, side)  # which adds an axis at the end
    windows = windows.flatten(first)
    best, second = pad(windows, (0, 1), value=ending.floor).topk(2).values.unbind(-1)
    return best - second > _TIE

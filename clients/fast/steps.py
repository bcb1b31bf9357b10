"""Run a step of the fast path only where it has been seen to compute what torch computes."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from clients.fast.batch import in_lanes, suits_lanes, to_torch
from clients.fast.comparison import Block, Form, Operation, fault_of
from clients.fast.fallbacks import note_fallback
from clients.fast.lanes.tape import InLanes
from clients.fast.lanewise import batches_in, in_torch


@dataclass
class Step:
    """A `block` that `has_kernel` is rewritten for any batch, and others for batches in lanes."""

    block: Block
    has_kernel: bool = True
    _faults: dict[object, str] = field(default_factory=dict)

    def fast(self) -> Operation:
        """Return the block's replacement, for the weights as they stand now."""
        return self.block.fast(*self.block.layers)

    def run(self, fast: Operation, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], InLanes | Tensor):
            key: object = _shape(args[0])  # the usual case, at a fraction of the cost
        else:
            key = repr(fx.node.map_aggregate((args, kwargs), _key))
        if (fault := self._faults.get(key)) is None:
            fault = self._faults[key] = self._check(args, kwargs)
        if not fault:
            return fast(*args, **kwargs)
        note_fallback(f"torch runs {self.block.name}, because {fault}")
        return in_torch(self.block.exact, *args, **kwargs)

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        batches = batches_in(args, kwargs)
        if self.has_kernel or (batches and all(map(in_lanes, batches))):
            return fault_of(self.block, *fx.node.map_aggregate((args, kwargs), _form))
        return ""  # torch runs it as it is


def _shape(batch: Any) -> tuple[Any, ...]:
    """Return whether the batch is in lanes, whether it could be, and the shape of an example."""
    if in_lanes(batch):
        return True, True, batch.channels, *batch.image
    x = to_torch(batch)
    return False, suits_lanes(x), *x.shape[1:]


def _form(value: Any) -> Any:
    if not isinstance(value, InLanes | Tensor):
        return value
    _, lanes, *shape = _shape(value)
    return Form(lanes, tuple(shape))


def _key(value: Any) -> Any:
    return _shape(value) if isinstance(value, InLanes | Tensor) else value

"""Check that a trace holds all that the model does. Code can tell a tracer from a tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from clients.bounds.network import Network
from clients.bounds.rules import UnboundedError
from clients.probes import randomness

_QUERIES = ("size", "dim", "__get__", "__len__")


@torch.no_grad()
def checked_network(model: nn.Module, sample: Tensor) -> Network:
    """Trace `model`, which is in eval mode."""
    network = Network(model, sample)
    x = torch.rand(2, *sample.shape[1:], generator=Generator().manual_seed(0)).to(sample.device)
    if any(randomness(model, x)):
        raise UnboundedError("it is random in eval mode")
    if fault := trace_fault(model, network, x):
        raise UnboundedError(fault)
    return network


def trace_fault(model: nn.Module, trace: Callable[[Tensor], Tensor], x: Tensor) -> str:
    """Say how the trace differs from the model, in its calls or its result, or return nothing."""
    (own, own_calls), (traced, traced_calls) = _observe(model, x), _observe(trace, x)
    if own_calls == traced_calls and torch.equal(own.nan_to_num(), traced.nan_to_num()):
        return ""
    hidden = ", ".join(dict.fromkeys(name for name in own_calls if name not in traced_calls))
    return (
        f"its trace computes something other than the model does"
        f"{hidden and f', and leaves out {hidden}'}. Code that tests a value's type, such as "
        f"torchvision's v2 transforms, cannot be traced"
    )


def _observe(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, list[str]]:
    x = x.clone()
    with _Calls(x) as calls:
        return function(x), calls.names


class _Calls(TorchFunctionMode):
    """Notes each call of torch that is given `x`, or a value computed from it."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.names: list[str] = []
        self._varying = {x}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = _tensors(result)
        if _tensors((args, kwargs)) & self._varying and (made or func.__name__ not in _QUERIES):
            self._varying |= made
            self.names.append(func.__name__)
        return result


def _tensors(nested: Any) -> set[Tensor]:
    leaves: list[Any] = []
    fx.node.map_aggregate(nested, leaves.append)
    return {leaf for leaf in leaves if isinstance(leaf, Tensor)}

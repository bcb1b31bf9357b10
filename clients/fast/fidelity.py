"""Check that a trace is faithful to its model.

A trace silently loses `no_grad` blocks, custom backward passes, what `+=` does to an alias, and
choices made in Python.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, fx, nn

from clients.fast.tracing import MismatchError, UntraceableError, operation_of, run, trace
from clients.model_state import restored, same_draws, trainable, unobserved
from clients.probes import generator_states

Forward: TypeAlias = Callable[[Tensor], Tensor]

_SILENT = 1e-3  # a tensor of no larger values may be a closed gate


def checked_trace(model: nn.Module, sample: Tensor) -> fx.Graph:
    """The trace runs the model's own layers here, so the two round alike on any device."""
    with same_draws(sample.device):
        before = generator_states(model, sample.device)
        graph = trace(model)
        if not model.training and generator_states(model, sample.device) != before:
            raise UntraceableError("it draws random numbers in eval mode")
    traced = partial(run, [(node, operation_of(model, node)) for node in graph.nodes])
    _compare(partial(_passes, model), traced, model, sample, tolerance=1e-3)
    return graph


def check_logits(model: nn.Module, bind: Callable[[], Forward], sample: Tensor) -> None:
    """A rewritten pass rounds in its own way, which a ReLU can magnify in a gradient."""

    def logits(forward: Forward, x: Tensor) -> list[Tensor]:
        with unobserved(model, x.device):
            return [forward(x)]

    _compare(logits, lambda x: bind()(x), model, sample, tolerance=1e-2)


def _compare(
    probe: Callable[[Forward, Tensor], list[Tensor]],
    ours: Forward,
    model: nn.Module,
    sample: Tensor,
    tolerance: float,
) -> None:
    dither = torch.rand(sample.shape, generator=torch.Generator().manual_seed(0))
    x = sample.lerp(dither.to(sample), 0.5).contiguous()  # which leaves no pixel at 0
    try:
        with _gates_open(model):
            pairs = list(zip(probe(ours, x), probe(model, x), strict=True))
    except Exception as error:
        raise MismatchError(f"its trace fails ({error})") from None
    for found, exact in pairs:
        size = exact.float().square().sum().sqrt()
        if found.shape != exact.shape or not found.float().dist(exact.float()) <= tolerance * size:
            raise MismatchError("its trace computes something else")


@contextmanager
def _gates_open(model: nn.Module) -> Iterator[None]:
    """A branch whose scale begins at zero would hide its faults until training had opened it."""
    floats = [t.data for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    closed = [tensor for tensor in floats if tensor.numel() and tensor.abs().max() < _SILENT]
    with restored(closed):
        for tensor in closed:
            tensor.fill_(0.5 / (tensor[0].numel() if tensor.dim() > 1 else 1))
        yield


def _passes(model: nn.Module, forward: Forward, x: Tensor) -> list[Tensor]:
    """Return what a pass computes and changes, and leave the model as it was."""
    x = x.detach().requires_grad_()
    sources = [x, *trainable(model)] if model.training else [x]
    buffers = [buffer.data for buffer in model.buffers()]
    with same_draws(x.device), restored(buffers), torch.enable_grad():
        logits = forward(x)
        gradients = torch.autograd.grad(logits.sin().sum(), sources, materialize_grads=True)
        return [
            logits.detach(),
            *gradients,
            *(buffer.nan_to_num(0, 0, 0) for buffer in model.buffers()),
        ]

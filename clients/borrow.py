"""Context managers that put back what they borrow from a model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def restored(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Restore by copy: subtracting a perturbation again would leave rounding errors behind."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, value in saved:
                tensor.copy_(value)


@contextmanager
def unobserved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Make a pass that leaves no trace: no graph, no running statistics, no random draws."""
    gpus = [device] if device.type == "cuda" else []
    # Through `.data`, since an earlier pass may still need these buffers for its backward pass.
    buffers = [buffer.data for buffer in model.buffers()]
    with torch.no_grad(), restored(buffers), torch.random.fork_rng(gpus, device_type="cuda"):
        yield
    torch.clear_autocast_cache()  # it would hand the next pass weights that have no gradient


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each layer its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def named_trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return list(named_trainable(model).values())

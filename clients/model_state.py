"""Ways to use a model and leave it as it was."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn


@contextmanager
def restored(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Restore by copy: subtracting a perturbation again would leave rounding errors behind."""
    changing = list(tensors)
    saved = [torch.empty_like(tensor) for tensor in changing]
    _copy(saved, changing)
    try:
        yield
    finally:
        _copy(changing, saved)


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """A GPU copies them all in a few launches."""
    if targets:
        torch._foreach_copy_(targets, sources)


def same_draws(device: torch.device) -> AbstractContextManager[None]:
    """Put torch's global generators back afterwards, so that they draw the same again."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


@contextmanager
def unobserved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Make a pass that leaves no trace: no graph, no running statistics, no random draws."""
    # Through `.data`, since an earlier pass may still need these buffers for its backward pass.
    buffers = [buffer.data for buffer in model.buffers()]
    with torch.no_grad(), restored(buffers), same_draws(device):
        yield
    torch.clear_autocast_cache()  # it would hand the next pass weights that have no gradient


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each layer its own mode back.

    Both go through `train`, which a layer may override, as adapters do to fold themselves.
    """
    modes = [(module, module.training) for module in model.modules()]
    if all(_has_plain_mode(module) for module, _ in modes):
        yield from _with_modes_off(modes)
        return
    rates = [(module, module.dropout) for module, _ in modes if isinstance(module, nn.RNNBase)]
    model.eval()
    for layer, _ in rates:  # the same function, but cuDNN has a backward pass for this mode alone
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for layer, rate in rates:
            layer.training, layer.dropout = False, rate
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


def _has_plain_mode(module: nn.Module) -> bool:
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return is_torchs and not (
        isinstance(module, nn.RNNBase) or {"train", "eval"} & vars(module).keys()
    )


def _with_modes_off(modes: list[tuple[nn.Module, bool]]) -> Iterator[None]:
    """Skip `Module.__setattr__`, which costs a small network a twentieth of its step."""
    for module, _ in modes:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module, mode in modes:
            vars(module)["training"] = mode


def frozen_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that keep statistics, within the parts that have no trainable parameter."""
    if (weights := list(model.parameters())) and not any(w.requires_grad for w in weights):
        return [layer for layer in model.modules() if list(layer.buffers(recurse=False))]
    return [layer for child in model.children() for layer in frozen_layers(child)]


def load_arrays(model: nn.Module, arrays: Iterable[NDArray[Any]]) -> None:
    """Copy parameters and buffers into the model, in `state_dict` order."""
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.as_tensor, arrays), strict=True)))


def set_training_modes(model: nn.Module) -> None:
    model.train()
    if not all(weight.requires_grad for weight in model.parameters()):
        for layer in frozen_layers(model):
            layer.eval()


def clone(model: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses the computed weights that pruning and `weight_norm` leave about."""
    held = (value for module in model.modules() for value in vars(module).values())
    computed = [value for value in held if isinstance(value, Tensor) and not value.is_leaf]
    copy = deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})
    for weight in copy.parameters():
        if not weight.is_leaf:  # TorchScript's copies stay attached to their originals
            weight.detach_().requires_grad_()
    return copy


def named_trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def aliases(model: nn.Module) -> dict[str, str]:
    """Map each further name of a tied tensor to its first."""
    first: dict[Tensor, str] = {}
    names = {n: first.setdefault(t, n) for n, t in model.state_dict(keep_vars=True).items()}
    return {name: original for name, original in names.items() if name != original}


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return list(named_trainable(model).values())


def without_gradients(model: nn.Module) -> nn.Module:
    """Do `model.requires_grad_(False)`, which TorchScript lacks."""
    for parameter in model.parameters():
        parameter.requires_grad_(False)
    return model

"""Choose the fast forward pass where it agrees with the model's own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from clients.attacks import input_gradient
from clients.borrow import eval_mode
from clients.fast.rewrite import Rewritten
from clients.objectives import Classifier

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TOLERANCE = 1e-3
# A model of these alone runs none of the user's code, so its trace needs no checking.
_STOCK = {nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Flatten, nn.Linear}


class Freezer:
    """Hand out eval-mode views of `model` for attacks. `sample` is a batch that it accepts."""

    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        self._model = model
        self._rewritten: Rewritten | None = None
        self._channels_last = False
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            return
        if any(getattr(module, hooks) for module in model.modules() for hooks in _HOOKS):
            return
        with eval_mode(model):
            if sample.dim() == 4 and all(type(module) in _STOCK for module in model.modules()):
                self._rewritten, self._channels_last = Rewritten(model), True
            elif rewritten := _rewrite_if_faithful(model, sample[:2]):
                self._rewritten = rewritten
                self._channels_last = _accepts_channels_last(model, sample[:2])

    @property
    def is_fast(self) -> bool:
        return self._rewritten is not None

    def lay_out(self, x: Tensor) -> Tensor:
        """Return a batch in the memory layout in which the model runs fastest."""
        return _channels_last(x) if self._channels_last else x.contiguous()

    @contextmanager
    def frozen(self) -> Iterator[Classifier]:
        """Yield the model in eval mode. The view is valid until the weights change."""
        with eval_mode(self._model):
            yield self._model if self._rewritten is None else self._rewritten.bind()


def _channels_last(x: Tensor) -> Tensor:
    # Unlike `contiguous`, `clone` also sets the strides of a one-channel image.
    return x.clone(memory_format=torch.channels_last)


def _rewrite_if_faithful(model: nn.Module, sample: Tensor) -> Rewritten | None:
    try:
        rewritten = Rewritten(model)
        found = _probe(rewritten.bind(), _channels_last(sample))
    except Exception:  # tracing runs the user's code on proxies, and that can fail in any way
        return None
    # A trace silently loses `no_grad` blocks, custom backward passes and Python-side state.
    for fast, plain in zip(found, _probe(model, sample.contiguous()), strict=True):
        if fast.shape != plain.shape or not torch.dist(fast, plain) <= _TOLERANCE * _size(plain):
            return None
    return rewritten


def _size(tensor: Tensor) -> Tensor:
    return tensor.square().sum().sqrt()


def _probe(model: Classifier, sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return logits and an input gradient, on a dithered sample in which no max-pool ties."""
    dither = torch.rand(sample.shape, generator=torch.Generator().manual_seed(0))
    logits = []

    def loss(x: Tensor) -> Tensor:
        logits.append(model(x))
        return logits[0].sin().sum()

    gradient = input_gradient(loss, sample.lerp(dither.to(sample), 0.5))
    return logits[0].detach(), gradient


def _accepts_channels_last(model: nn.Module, sample: Tensor) -> bool:
    try:
        with torch.no_grad():
            model(_channels_last(sample))
    except RuntimeError:  # `x.view(len(x), -1)`, most often
        return False
    return True

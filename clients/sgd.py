"""A client's optimiser, and how much work it does in a round."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from clients.model_state import named_trainable


class TorchOptimizer(Protocol):
    """What is needed of a `torch.optim.Optimizer`."""

    param_groups: list[dict[str, Any]]
    state: defaultdict[Tensor, Any]

    def step(self) -> object: ...


def steady(progress: float) -> float:
    return 1.0


@dataclass(frozen=True)
class LocalSGD:
    """The settings of a client's optimiser for one round. The defaults are the paper's.

    A nonzero `steps` replaces `epochs`. `schedule` maps progress through the round, from 0 to 1, to
    a multiplier of `lr`. `optimizer(parameters, lr)` replaces SGD, and so `momentum` and
    `weight_decay`. `keep_moments` carries the optimiser's state over from one round to the next.
    """

    epochs: int = 3
    batch_size: int = 64
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 1e-4
    _: KW_ONLY
    steps: int = 0
    schedule: Callable[[float], float] = steady
    optimizer: Callable[[list[nn.Parameter], float], TorchOptimizer] | None = None
    keep_moments: bool = False


class Optimiser:
    """The optimiser that `settings` asks for, made each round from the `moments` of the last."""

    def __init__(
        self, model: nn.Module, settings: LocalSGD, moments: Mapping[str, Tensor] | None = None
    ) -> None:
        self._named = named_trainable(model)
        self._weights, self._settings, self._taken = [*self._named.values()], settings, 0
        self._inner: TorchOptimizer = (
            settings.optimizer(self._weights, settings.lr)
            if settings.optimizer
            else _PlainSGD(self._weights, settings)
        )
        self._rates = [group["lr"] for group in self._inner.param_groups]
        for key, moment in (moments or {}).items():
            kind, _, name = key.partition("/")
            weight = self._named[name]
            device = weight.device if moment.dim() else "cpu"  # where torch counts its steps
            self._inner.state[weight][kind] = moment.to(device, copy=True)

    def moments(self) -> dict[str, Tensor]:
        """Return the state to keep, by `KIND/PARAMETER`."""
        if not self._settings.keep_moments:
            return {}
        return {
            f"{kind}/{name}": moment
            for name, weight in self._named.items()
            for kind, moment in self._inner.state[weight].items()
            if moment is not None
        }

    @property
    def lr(self) -> float:
        """The rate of the next step."""
        return self._settings.lr * self._share()

    def _share(self) -> float:
        # A step's place is its middle, so a schedule that begins or ends at 0 wastes no step.
        return self._settings.schedule((self._taken + 0.5) / (self._settings.steps or 1))

    def step(self) -> None:
        """Apply the gradients, and clear them."""
        for group, rate in zip(self._inner.param_groups, self._rates, strict=True):
            group["lr"] = rate * self._share()
        self._inner.step()
        self._taken += 1
        for weight in self._weights:
            weight.grad = None


class _PlainSGD:
    """`torch.optim.SGD`'s update, without the class, which takes seconds to import a compiler."""

    def __init__(self, weights: list[nn.Parameter], settings: LocalSGD) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": weights, "lr": settings.lr}]
        self._settings = settings
        self.state = defaultdict[Tensor, Any](dict)

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        gradients = {w: w.grad for w in group["params"] if w.grad is not None}
        velocity = [self.state[weight].get("momentum_buffer") for weight in gradients]
        sgd(
            list(gradients),
            list(gradients.values()),
            velocity,
            foreach=True,
            lr=group["lr"],
            momentum=self._settings.momentum,
            weight_decay=self._settings.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
        for weight, own in zip(gradients, velocity, strict=True):
            self.state[weight]["momentum_buffer"] = own

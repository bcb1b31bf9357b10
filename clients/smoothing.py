"""Smoothing steps. Each fills `.grad` and leaves the weights as it found them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Generator, Tensor, nn
from torch.autograd import backward

from clients.model_state import restored, trainable


class BatchLoss(Protocol):
    def __call__(self, *, counted: bool = True) -> Tensor:
        """Return the training loss of a fixed adversarial batch, at the weights as they stand.

        A pass that only probes the weights is not `counted` in the loss the client reports.
        """


AttackBatch: TypeAlias = Callable[[], BatchLoss]
Smoothing: TypeAlias = Callable[[nn.Module, AttackBatch, Generator], None]


@dataclass(frozen=True)
class SurrogateSmoothing:
    """The plain step of SSA (Eq. 5) and OPSA: the loss's gradient at the attacked inputs."""

    def __call__(self, model: nn.Module, attack_batch: AttackBatch, rng: Generator) -> None:
        backward(attack_batch()())


@dataclass(frozen=True)
class RandomizedSmoothing:
    """RSA's step (Eq. 6): the mean adversarial gradient over `noise_samples` noisy weight draws.

    Each draw is theta + `gamma` u, where theta is all the trainable parameters together and u is
    uniform on the unit sphere. Every draw is attacked afresh, unless `shared_attack` reuses one
    attack on the unperturbed weights. For the certificate of this name, see `certify_model`.
    """

    gamma: float
    noise_samples: int = 1
    shared_attack: bool = False

    def __post_init__(self) -> None:
        if not (self.gamma >= 0 and self.noise_samples >= 1):
            raise ValueError("RSA needs gamma >= 0 and noise_samples >= 1")

    def __call__(self, model: nn.Module, attack_batch: AttackBatch, rng: Generator) -> None:
        weights = trainable(model)
        shared = attack_batch() if self.shared_attack else None
        for draws_left in reversed(range(self.noise_samples)):
            # Only the last draw keeps its BatchNorm statistics, so they advance once a step.
            with restored(weights), restored(model.buffers() if draws_left else ()):
                _shift_on_sphere(weights, self.gamma, rng)
                backward((shared or attack_batch())() / self.noise_samples)


@dataclass(frozen=True)
class AdversarialWeightPerturbation:
    """AWP's step (Wu et al. 2020): the gradient after the worst small change to the weights.

    Each weight matrix w with gradient g is moved to w + `scale` |w| g / |g|.
    """

    scale: float = 0.01

    def __call__(self, model: nn.Module, attack_batch: AttackBatch, rng: Generator) -> None:
        loss = attack_batch()
        matrices = [weight for weight in trainable(model) if weight.dim() >= 2]
        with restored(model.buffers()):
            gradients = torch.autograd.grad(loss(counted=False), matrices, materialize_grads=True)
        with restored(matrices):
            with torch.no_grad():
                for weight, gradient in zip(matrices, gradients, strict=True):
                    direction = gradient / torch.linalg.vector_norm(gradient).clamp(min=1e-20)
                    weight.add_(self.scale * torch.linalg.vector_norm(weight) * direction)
            backward(loss())


def _shift_on_sphere(weights: Sequence[Tensor], radius: float, rng: Generator) -> None:
    sizes = [weight.numel() for weight in weights]
    noise = torch.randn(sum(sizes), generator=rng, device=weights[0].device)
    noise *= radius / noise.square().sum().sqrt()
    parts = [part.view(w.shape) for w, part in zip(weights, noise.split(sizes), strict=True)]
    with torch.no_grad():
        torch._foreach_add_(list(weights), parts)

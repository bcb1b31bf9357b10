"""A search for adversarial examples that never attacks a broken example again."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Generator, Tensor, nn

from clients.attacks import PGD, confined
from clients.examples import Examples
from clients.fast.freezer import Freezer
from clients.objectives import Classifier
from fal_flower.audit.methods import Method

BATCH_SIZE = 128

_KEPT = 200  # adversarial images, for the picture


@torch.no_grad()
def predict(model: nn.Module, examples: Examples) -> Tensor:
    starts = range(0, len(examples), BATCH_SIZE)
    return torch.cat([model(examples[i : i + BATCH_SIZE].x).argmax(1) for i in starts])


class Search:
    """`robust` begins as the examples worth attacking, and loses each one that an attack breaks."""

    def __init__(
        self,
        model: nn.Module,
        examples: Examples,
        robust: Tensor,
        norm: str,
        rng: Generator,
        movable: list[int] | None = None,
    ) -> None:
        self.model, self.examples, self.robust = model, examples, robust.clone()
        self._movable = movable
        self.found: dict[int, Tensor] = {}
        self._norm, self._rng, self._freezer = norm, rng, Freezer(model, examples[:2].x)

    @property
    def accuracy(self) -> float:
        return int(self.robust.sum()) / len(self.robust)

    def run(self, methods: Iterable[Method], rho: float) -> "Search":
        with self._freezer.frozen() as frozen:
            for method in methods:
                for _ in range(method.restarts):
                    self.apply(partial(self._first_errors, frozen, method, rho))
        return self

    def apply(self, attack: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Attack what is left. The model itself, not its fast copy, judges the result."""
        for rows in filter(len, self.robust.nonzero()[:, 0].split(BATCH_SIZE)):
            x, y = self.examples[rows]
            x_adv = attack(x, y).contiguous()
            with torch.no_grad():
                broken = self.model(x_adv).argmax(1) != y
            self.robust[rows[broken]] = False
            if len(self.found) < _KEPT:
                self.found.update(zip(rows[broken].tolist(), x_adv[broken], strict=True))

    def _first_errors(
        self, frozen: Classifier, method: Method, rho: float, x: Tensor, y: Tensor
    ) -> Tensor:
        """Return each example's first misclassified iterate, or else its last."""
        x = self._freezer.lay_out(x)
        with torch.no_grad():
            clean = frozen(x)
        errors, erred = x.clone(), torch.zeros_like(y, dtype=torch.bool)

        def loss(x_adv: Tensor) -> Tensor:
            logits = frozen(x_adv)
            fresh = (logits.argmax(1) != y) & ~erred
            errors[fresh] = x_adv.detach()[fresh]
            erred.logical_or_(fresh)
            return method.loss(logits, y, clean).sum()

        attack = PGD(rho, self._norm, method.steps, method.step_size, method.start)
        last = confined(attack, self._movable, x.device)(loss, x, self._rng)
        return torch.where(erred.view(-1, *[1] * (x.dim() - 1)), errors, last)

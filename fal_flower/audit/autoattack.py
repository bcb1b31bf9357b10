"""Standard AutoAttack (Croce and Hein 2020), through the pyautoattack package."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from clients.streams import Streams
from fal_flower.audit.search import BATCH_SIZE
from fal_flower.support.errors import InputError

_NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1"}


def autoattacks(
    model: nn.Module, rho: float, norm: str, classes: int, streams: Streams
) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Return the standard attacks that work with this many classes, by name."""
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise InputError(
            "--full needs pyautoattack; install fal-flower with its `autoattack` extra"
        ) from None
    suite: Any = AutoAttack(
        model, eps=rho, norm=_NORMS[norm], seed=streams.seed, device=streams.device
    )
    for part in (suite.apgd_targeted, suite.fab):
        part.n_target_classes = min(part.n_target_classes, classes - 1)
    # The DLR loss reads three logits, and its targeted form four.
    dlr = ["apgd-t"] if classes >= 4 else ["apgd-dlr"] if classes == 3 else []

    def attack(name: str, x: Tensor, y: Tensor) -> Tensor:
        suite.attacks_to_run = [name]
        with streams.as_global(name):  # AutoAttack reseeds the global generator
            x_adv: Tensor = suite.run_standard_evaluation(x, y, batch_size=BATCH_SIZE)[0]
        return x_adv

    names = ["apgd-ce", *dlr, "fab-t", "square"]
    return {f"autoattack-{name}": partial(attack, name) for name in names}

"""Try whether a model is random, and whether one example changes its results for another."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

AGREEMENT = 1e-4  # a GPU may add in another order each time

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Randomness(NamedTuple):
    draws: bool
    """A pass draws random numbers, even if they seldom or never change the logits."""
    varies: bool
    """The logits changed between a few passes, whatever the cause."""


@torch.no_grad()
def randomness(model: nn.Module, x: Tensor) -> Randomness:
    before = generator_states(model, x.device)
    first = model(x.clone())
    draws = generator_states(model, x.device) != before
    repeats = all(first.allclose(model(x.clone()), 1e-5, 1e-7, equal_nan=True) for _ in range(3))
    return Randomness(draws, varies=not repeats)


def generator_states(model: nn.Module, device: torch.device) -> bytes:
    """Those of torch, Python and NumPy: the global ones, and any that a layer holds."""
    held = [value for module in model.modules() for value in vars(module).values()]
    torchs = [torch.get_rng_state()]
    torchs += [value.get_state() for value in held if isinstance(value, torch.Generator)]
    if device.type == "cuda":
        torchs.append(torch.cuda.get_rng_state(device))
    others = [random.getstate(), np.random.get_state()]  # noqa: NPY002
    others += [value for value in held if type(value) in _GENERATORS]
    return pickle.dumps([[state.numpy() for state in torchs], others])


def is_coupled(
    results: Callable[[Tensor], Sequence[Tensor]],
    x: Tensor,
    companies: Tensor,
    tolerance: float = AGREEMENT,
) -> bool:
    """Whether example i of `x` gets other results at the head of the batch `companies[i]`.

    `results` returns a batch's logits and then any further tensors, with a row for each example
    that is tried. An empty company tries an example alone.

    >>> x = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    >>> alone = torch.empty(2, 0, 2)
    >>> is_coupled(lambda x: [2 * x], x, alone), is_coupled(lambda x: [x - x.mean(0)], x, alone)
    (False, True)
    """
    tried = len(companies)
    own = [result[:tried].nan_to_num(0, 0, 0) for result in results(x.clone())]
    passes = [results(torch.cat([x[i, None], companies[i]])) for i in range(tried)]
    moved = [
        torch.stack([result[0] for result in each]).nan_to_num(0, 0, 0)
        for each in zip(*passes, strict=True)
    ]
    near = all(a.dist(b) <= tolerance * a.norm() + 1e-7 for a, b in zip(own, moved, strict=True))
    return not (near and same_logits(own[0], moved[0], tolerance))


def same_logits(own: Tensor, other: Tensor, tolerance: float = AGREEMENT) -> bool:
    """Compare them one by one, since a masked class's logit may be vast."""
    own, other = own.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return own.allclose(other, tolerance, tolerance * own.abs().median().item())

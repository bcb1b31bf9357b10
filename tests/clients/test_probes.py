import itertools

import pytest
import torch
from torch import nn

from clients.probes import is_coupled, randomness
from tests.odd_models import Around

X = torch.tensor([[0.1, 0.9], [0.6, 0.3], [0.4, 0.8]])
STRANGERS = (1 - X)[:, None]
CALLS = itertools.count()


@pytest.mark.parametrize(
    ("function", "draws", "varies"),
    [
        (lambda _, x: x, False, False),
        (lambda _, x: x * torch.nan, False, False),
        (lambda _, x: x + torch.rand(()), True, True),
        (lambda model, x: -x if torch.rand(()) < 0.1 and model.training else x, True, False),
        (lambda _, x: x + next(CALLS), False, True),
    ],
)
def test_drawing_numbers_is_told_from_changing_answers(function, draws, varies):
    assert randomness(Around(nn.Identity(), function).eval(), X) == (draws, varies)


@pytest.mark.parametrize(
    "results",
    [
        lambda x: [x.cumsum(0)],  # the first example never feels it
        lambda x: [nn.functional.pad(x - x.mean(0), (0, 1), value=-1e9)],
        lambda x: [x, x - x.mean(0)],
    ],
)
def test_coupling_shows_in_any_example_beside_a_vast_logit_and_in_further_results(results):
    assert is_coupled(results, X, STRANGERS)


def test_rounding_is_no_coupling():
    assert not is_coupled(lambda x: [x + 1e-6 * len(x), x], X, STRANGERS)

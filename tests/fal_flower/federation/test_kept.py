"""A worker keeps its model and its sites' examples, and no result depends on that."""

from collections import Counter

import pytest
import torch
from torch import nn

import fal_flower
from clients.examples import Examples
from fal_flower.federation.site import examples, models
from tests.helpers import outcome, stores


class Plain(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.linear, self.activation, self.sizes = nn.Linear(64, classes), torch.relu, [1, 2]

    def forward(self, x):
        return self.linear(self.activation(x.flatten(1)))


class Counting(Plain):
    def forward(self, x):
        self.sizes[0] += self.training
        return super().forward(x) * (1 + self.sizes[0] / 10)


class Buffered(Plain):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.register_buffer("calls", torch.ones(()), persistent=False)

    def forward(self, x):
        self.calls += self.training / 10
        return super().forward(x) * self.calls.clone()


class Closed(Plain):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        seen = [1.0]

        def activation(x):
            seen[0] += self.training / 10
            return x * seen[0]

        self.activation = activation


def first():
    return lambda start, updates, weights: (updates[0], [1.0] + [0.0] * (len(updates) - 1))


def keep_nothing(monkeypatch):
    monkeypatch.setattr(models.KeptModel, "is_as_made", False)
    monkeypatch.setattr(examples.KeptExamples, "__call__", lambda self, r: self._data_of(r))


@pytest.fixture
def made(monkeypatch):
    calls = Counter()
    for module, name in ((models, "model_for"), (examples, "client_data")):

        def counted(*arguments, name=name, make=getattr(module, name)):  # noqa: B008
            calls[name] += 1
            return make(*arguments)

        monkeypatch.setattr(module, name, counted)
    return calls


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"model": f"{__name__}:Plain"},
        {"aggregator": f"{__name__}:first"},
        {"local_layers": "head"},
    ],
)
def test_a_model_and_each_sites_examples_are_made_once(train, made, keys):
    train(**keys, rounds=3, eval_every=1)
    assert made == {"model_for": 1, "client_data": 3}


def test_the_examples_that_are_kept_are_bounded(train, made, monkeypatch):
    expected = outcome(train())
    monkeypatch.setattr(examples, "_MOST_BYTES", 0)
    made.clear()
    assert outcome(train()) == expected
    assert made["client_data"] > 6


def test_a_model_that_is_used_again_gives_the_bytes_of_a_new_one(train, monkeypatch):
    keys = {"clients": 12, "train_size": 18, "partition": "iid", "local_layers": "head"}
    keys |= {"fraction": 0.5, "rounds": 3, "eval_every": 1}
    expected = train(**keys)
    keep_nothing(monkeypatch)
    found = train(**keys)
    assert (outcome(found), stores(found)) == (outcome(expected), stores(expected))


@pytest.mark.parametrize("model", [Counting, Buffered, Closed])
def test_what_a_model_remembers_reaches_no_other_client(train, monkeypatch, model):
    keys = {"model": f"{__name__}:{model.__name__}"}
    expected = outcome(train(**keys))
    keep_nothing(monkeypatch)
    assert outcome(train(**keys)) == expected


def test_a_batch_is_a_copy():
    data = Examples(torch.rand(4, 2), torch.zeros(4).long())
    before = data.images.clone()
    data[:2].x.zero_()
    assert torch.equal(data.images, before)


SEEN = []


def looking(rho, norm):
    site = fal_flower.current_site()
    SEEN.append(all(map(torch.equal, site.model.parameters(), site.start_model.parameters())))
    return lambda loss, x, rng: x


def test_a_parts_factory_sees_the_rounds_weights_and_no_other_clients(train):
    SEEN.clear()
    train(attack=f"{__name__}:looking")
    assert len(SEEN) >= 6
    assert all(SEEN)

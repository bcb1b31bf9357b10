"""Methods that need both ends, through whole runs."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from clients.client import AdversarialClient
from fal_flower import load_model
from fal_flower.assembly.model import build_model
from fal_flower.config.parse import load
from fal_flower.data.shards import make_shards
from tests.helpers import rows


def test_scaffold_with_idle_clients_matches_its_definition(train, tiny):
    keys = {"correction": "scaffold", "model": "two-layer", "attack": "none", "smoothing": "ssa"}
    keys |= {"strategy": "vfal", "fraction": 0.67, "rounds": 4, "batch-size": 40, "local-steps": 3}
    keys |= {"lr": 0.5, "lr-schedule": "linear", "weight-decay": 0}
    folder, config = train(**keys), load(None, tiny | keys)
    model, shards = build_model(config, (1, 8, 8), 10), make_shards(config)
    w = model.hidden.weight
    x = w.detach().clone()
    c, c_i = torch.zeros_like(x), [torch.zeros_like(x) for _ in shards]
    for t in range(4):
        drawn = [row["status"] == "ok" for row in rows(folder, "clients.csv")[3 * t : 3 * t + 3]]
        ends, change = [], 0
        for i in np.flatnonzero(drawn):
            images, labels = torch.tensor(shards[i].train.inputs) / 255, shards[i].train.labels
            w.data, velocity = x.clone(), 0
            rates = [0.5 * (1 - (3 * t + k + 0.5) / 12) for k in range(3)]
            for rate in rates:
                loss = cross_entropy(model(images), torch.tensor(labels.astype(int)))
                velocity = 0.9 * velocity + torch.autograd.grad(loss, w)[0]
                w.data -= rate * velocity + rate * (c - c_i[i])
            new = c_i[i] - c + (x - w.data) / sum(rates)
            change, c_i[i] = change + new - c_i[i], new
            ends.append(w.data)
        x, c = sum(ends) / 2, c + change / 3
    torch.testing.assert_close(load_file(folder / "model.safetensors")["hidden.weight"], x)


@pytest.mark.parametrize(
    ("defence", "learns"),
    [
        ({}, False),
        ({"aggregator": "median"}, True),
        ({"aggregator": "trimmed-mean"}, True),
        ({"aggregator": "krum"}, True),
        ({"clip_norm": 1}, True),
    ],
    ids=str,
)
def test_two_of_ten_sites_send_scaled_and_reversed_updates(train, monkeypatch, defence, learns):
    fit = AdversarialClient.fit

    def lying(self, start, config):
        end, *rest = fit(self, start, config)
        if self._streams.client < 2:
            end = [a - 10 * (b - a) for a, b in zip(start, end, strict=True)]
        return end, *rest

    monkeypatch.setattr(AdversarialClient, "fit", lying)
    keys = {"dataset": "digits", "clients": 10, "partition": "iid", "model": "two-layer"}
    keys |= {"strategy": "vfal", "attack": "fast", "rounds": 6, "eval_every": 6, "lr": 0.3}
    (row,) = rows(train(**keys, **defence), "metrics.csv")
    accuracy = float(row["test_clean_accuracy"])
    assert accuracy > 0.7 if learns else accuracy < 0.2


def tied_network():
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), first, nn.Tanh(), second, nn.Linear(64, 10))


def test_a_clipped_update_of_tied_weights_has_the_norm_that_was_asked_for(train):
    keys = {"model": tied_network, "clients": 1, "rounds": 1}
    start, end = (
        parameters_to_vector(load_model(train(**keys, **more), model=tied_network).parameters())
        for more in ({"lr": 1e-30}, {"lr": 1, "clip_norm": 0.01})
    )
    assert torch.dist(start, end).item() == pytest.approx(0.01, rel=1e-3)

"""A batch has the strides of a new tensor, however its shard was read or sent."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fal_flower
from fal_flower.assembly.client import to_examples
from fal_flower.config.parse import load
from fal_flower.data.cache import THRESHOLD
from fal_flower.data.shards import make_shards
from fal_flower.runs.manifest import read_manifest
from tests.helpers import DIGITS

Y = np.arange(24) % 2


def pixels(*shape):
    return np.random.default_rng(0).integers(256, size=(24, *shape), dtype=np.uint8)


@pytest.mark.parametrize("held_mib", ["512", "0"])
@pytest.mark.parametrize(
    ("x", "kind"),
    [
        (pixels(8, 8), "image"),
        (pixels(8, 8, 1) / 255, "image"),
        (np.asfortranarray(pixels(8, 8, 3)), "image"),
        (pixels(32), "signal"),
        (pixels(32, 2), "signal"),
        (pixels(6, 6, 6), "volume"),
        (pd.DataFrame(pixels(3), columns=[*"abc"]).assign(label=Y), "auto"),
    ],
)
def test_batches_have_plain_strides_inline_and_in_a_worker(train, monkeypatch, x, kind, held_mib):
    monkeypatch.setenv(THRESHOLD, held_mib)
    if isinstance(x, pd.DataFrame):
        x.to_csv(path := "data.csv", index=False)
    else:
        np.savez(path := "data.npz", x=x, y=Y)
    keys = {"dataset": path, "input-kind": kind, "clients": 2, "rho": 0.01}
    task = read_manifest(train(**keys, model="mlp", rounds=1))
    own = make_shards(load(None, keys))[0].train
    for part in (own, pickle.loads(pickle.dumps(own, protocol=5))):
        for rows in (slice(3), torch.tensor([2, 0]), torch.tensor([1])):
            batch = to_examples(part, task)[rows].x
            assert batch.stride() == torch.empty(batch.shape).stride()


class Viewing(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.first, self.second = nn.Conv2d(shape[0], 4, 3), nn.Conv2d(4, 4, 3)
        self.head = nn.Linear(64, classes)

    def forward(self, x):
        x = self.second(self.first(x).relu())
        return self.head(x.view(x.size(0), -1))


class Untraceable(Viewing):
    def forward(self, x):
        return super().forward(x[None] if x.dim() == 3 else x)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (Viewing, {}),
        (Viewing, {"objective": "ibp", "augment": "crop"}),
        (Viewing, {"privacy": "example", "dp_noise": 1, "augment": "crop"} | DIGITS),
        (Untraceable, {}),
        (Untraceable, {"augment": "crop"}),
    ],
)
def test_a_model_that_views_its_features_trains_and_predicts(channels, model, keys):
    x = pixels(8, 8, channels)
    np.savez("data.npz", x_train=x[:16], y_train=Y[:16], x_test=x[16:], y_test=Y[16:])
    small = {"rho": 0.01, "clients": 2, "partition": "iid", "rounds": 1, "attack_steps": 1}
    run = fal_flower.run(dataset="data.npz", model=model, engine="inline", **small, **keys)
    assert len(run.predict(x)) == len(x)

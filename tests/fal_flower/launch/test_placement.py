import socket

import pytest
import torch

import fal_flower
from fal_flower.config.parse import load
from fal_flower.config.schema import Config
from fal_flower.launch.cluster import allocate_on
from fal_flower.launch.placement import Placement
from fal_flower.support.errors import InputError
from tests.helpers import outcome, rows

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("options", "keys", "cpus", "gpus", "expected"),
    [
        ({}, {}, 64, 0, (10, 0)),
        ({}, {"threads": 4}, 9, 0, (2, 0)),
        ({"workers": 3}, {}, 2, 0, (3, 0)),
        ({}, {}, 16, 1, (4, 0.25)),
        ({}, {"device": "cpu"}, 8, 1, (8, 0)),
        ({"gpu_share": 0.1}, {}, 16, 1, (10, 0.1)),
        ({"workers": 5}, {}, 16, 2, (5, 0.3333)),
    ],
)
def test_workers_and_their_gpu_shares(options, keys, cpus, gpus, expected):
    assert Placement(**options).allocate(load(None, keys), cpus, gpus) == expected


@pytest.mark.parametrize(
    ("options", "keys", "gpus", "message"),
    [
        ({"gpu_share": 0.5}, {}, 0, "there is no GPU"),
        ({}, {"device": "cuda"}, 0, "there is no GPU"),
        ({"gpu_share": 0.5, "workers": 3}, {}, 1, "hold 2 workers"),
        ({"gpu_share": 2}, {}, 1, "part of one GPU"),
        ({"workers": 0}, {}, 0, "from 1"),
        ({"engine": "inline", "workers": 2}, {}, 0, "one process"),
    ],
)
def test_impossible_placements(options, keys, gpus, message):
    with pytest.raises(InputError, match=message):
        Placement(**options).allocate(load(None, keys), 8, gpus)


def test_a_dead_cluster_address_is_refused_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Ray cluster answers"):
            fal_flower.run(ray_address=f"127.0.0.1:{closed.getsockname()[1]}")


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_workers_share_a_gpu_reproducibly(train, tiny, precision):
    keys = {"device": "cuda", "precision": precision, "objective": "calfat", "augment": "crop-flip"}
    shared = fal_flower.run(**tiny | keys, workers=2, gpu_share=0.5).path
    assert {row["status"] for row in rows(shared, "clients.csv")} == {"ok"}
    assert outcome(shared) == outcome(train(**keys))


@needs_gpu
def test_gpu_memory_is_flat_over_rounds(train):
    peaks = []
    for rounds in (2, 20):
        torch.cuda.reset_peak_memory_stats()
        train(device="cuda", rounds=rounds)
        peaks.append(torch.cuda.max_memory_allocated())
    assert 0 < peaks[1] <= 1.1 * peaks[0]


def test_a_worker_needs_its_cores_and_its_gpu_on_one_node():
    apart, mixed = [{"CPU": 8}, {"GPU": 1}], [{"CPU": 8}, {"CPU": 2, "GPU": 1}]
    with pytest.raises(InputError, match="no node of the cluster has both"):
        allocate_on(apart, Config(device="cuda"), Placement())
    assert allocate_on(apart, Config(), Placement()) == (8, 0)
    assert allocate_on(mixed, Config(), Placement()) == (2, 0.5)
    with pytest.raises(InputError, match="has room for 2 workers"):
        allocate_on(mixed, Config(), Placement(workers=3))


def test_the_default_workers_are_the_cores_that_were_granted(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)  # which knows of a container's quota
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert Placement().allocate_here(Config(device="cpu")).workers == 6
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert Placement().allocate_here(Config(device="cpu")).workers == 3

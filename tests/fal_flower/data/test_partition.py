import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fal_flower.config.parse import load
from fal_flower.data import partition
from fal_flower.data.shards import make_shards
from fal_flower.data.splitting import take_validation
from fal_flower.support.errors import InputError

rng = np.random.default_rng


def table(labels, owners):
    return np.histogram2d(owners, labels, [owners.max() + 1, labels.max() + 1])[0]


def test_the_papers_split_worked_by_hand():
    labels = np.repeat(np.arange(5), 100)
    counts = table(labels, partition.skew(labels, 5, 2, rng(0)))
    assert np.array_equal(counts, 2 + 90 * np.eye(5))
    assert partition.heterogeneity(counts) == pytest.approx(0.72)
    assert (table(labels, partition.skew(labels, 5, 20, rng(0))) == 20).all()


def test_small_shares_do_not_round_to_nothing():
    labels = np.repeat(np.arange(40), 10)
    counts = table(labels, partition.skew(labels, 40, 2, rng(0)))
    assert (counts.diagonal() == 2).all()  # 7.8 of each 10 are given away
    assert (counts.sum(1) == 10).all()


@given(
    st.integers(1, 50), st.integers(0, 300), st.integers(2, 12), st.floats(0, 1), st.integers(0, 99)
)
def test_every_example_has_one_owner_and_sizes_are_even(clients, extra, classes, share, seed):
    labels = rng(seed).integers(classes, size=clients + extra)
    skewed = partition.skew(labels, clients, share * 100 / clients, rng(seed))
    for owners, spread in ((skewed, 3), (partition.iid(len(labels), clients, rng(seed)), 1)):
        sizes = np.bincount(owners)
        assert (len(sizes), sizes.sum()) == (clients, len(labels))
        assert sizes.min() >= max(1, sizes.max() - spread)


@given(st.integers(1, 20), st.floats(0.01, 10), st.integers(0, 99))
def test_proportions_are_met_to_within_an_example(clients, concentration, seed):
    labels, shares = np.repeat([0, 1], 100), rng(seed).dirichlet([concentration] * clients, 2)
    owners = partition.by_proportions(labels, shares, rng(seed))
    for label in (0, 1):
        counts = np.bincount(owners[labels == label], minlength=clients)
        assert np.abs(counts - 100 * shares[label]).max() <= 1 + 1e-9


@pytest.mark.parametrize("kind", ["skew", "dirichlet"])
def test_a_clients_test_data_matches_its_training_data(kind):
    shards = make_shards(load(None, {"partition": kind, "clients": 5, "shared-percent": 2}))
    assert sum(len(shard.train) + len(shard.test) for shard in shards) == 1797
    for shard in shards:
        train, test = (
            np.bincount(part.labels.astype(int), minlength=10) / len(part)
            for part in (shard.train, shard.test)
        )
        assert np.abs(train - test).sum() / 2 < 0.25 < np.abs(train - 0.1).sum() / 2


@pytest.mark.parametrize(("clients", "concentration"), [(10, 0.1), (30, 0.01), (60, 0.001)])
def test_a_dirichlet_split_leaves_no_client_empty(tiny, clients, concentration):
    keys = {"partition": "dirichlet", "clients": clients, "concentration": concentration}
    for seed in range(10):
        shards = make_shards(load(None, tiny | keys | {"seed": seed}))
        sizes = np.array([(len(shard.train), len(shard.test)) for shard in shards])
        assert sizes.all()
        assert sizes.sum(0).tolist() == [120, 60]


def test_a_dirichlet_split_with_no_empty_client_is_not_mended():
    labels, shares = np.repeat([0, 1], 50), rng(0).dirichlet([5] * 4, 2)
    owners = partition.by_proportions(labels, shares, rng(0))
    assert np.array_equal(partition.with_none_empty(owners, labels, shares), owners)


def test_validation_comes_out_of_the_training_data():
    config = load(None, {"validation-share": 0.25})
    shard = make_shards(config)[0]
    kept, held_out = (
        {x.tobytes() for x in part.inputs} for part in take_validation(shard, config, 0)
    )
    assert len(held_out) == 36
    assert not kept & held_out
    assert kept | held_out == {x.tobytes() for x in shard.train.inputs}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clients": 200, "partition": "iid"}, "more than the 120 training examples"),
        ({"clients": 100, "partition": "iid"}, "more than the 60 test examples"),
        ({"train-size": 121}, "more than the 120 examples"),
    ],
)
def test_impossible_splits(tiny, keys, message):
    with pytest.raises(InputError, match=message):
        make_shards(load(None, tiny | keys))

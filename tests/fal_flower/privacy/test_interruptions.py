"""A run with `dp-epsilon` outlasts any fault, and ends within its budget."""

import errno
import itertools
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from fal_flower import InputError, RunError
from fal_flower.federation.site import work
from fal_flower.privacy.accounting import epsilon
from fal_flower.runs.ledger import read_ledger
from fal_flower.runs.manifest import read_manifest
from fal_flower.runs.stores import simulated_store
from fal_flower.support import files
from tests.fal_flower.privacy.test_real_sites import PrivateSites, ledger
from tests.helpers import DIGITS, cli, kill_tree, log_has, outcome, rows, start, wait_for, words

KEYS = {"model": "mlp", "privacy": "example", "dp-epsilon": 3, "batch-size": 20, "rounds": 3}
KEYS |= DIGITS
STORE = {"correction": "scaffold", "local-layers": "head"}
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


def statuses(folder):
    """Check that the run ended within its budget, and that it states all that its sites paid."""
    manifest = read_manifest(folder)
    paid = [read_ledger(simulated_store(folder, c)).charges for c in range(len(manifest.sites))]
    assert manifest.status == "finished"
    assert max(epsilon(charges, 1e-5) for charges in paid) <= manifest.privacy.epsilon <= 3
    return [row["status"] for row in rows(folder, "clients.csv")]


def failing_write(patch, number, error, *, after):
    """Make one write of a file fail, before or after it reaches the disk. Return the count."""
    replacing, count = files.replace, itertools.count()

    def replace(path, content):
        fails = next(count) == number
        if after or not fails:
            replacing(path, content)
        if fails:
            raise error

    patch.setattr(files, "replace", replace)
    patch.setattr("fal_flower.runs.checkpoint.replace", replace)
    return count


def failing_training(patch, client, number):
    fit = work.fit

    def fails(request, *rest):
        if (request.client, request.round) == (client, number):
            raise MemoryError
        return fit(request, *rest)

    patch.setattr(work, "fit", fails)


@pytest.mark.parametrize("store", [{}, STORE], ids=["plain", "store"])
def test_an_interruption_or_a_full_disk_at_any_write_costs_nothing(train, monkeypatch, store):
    keys, rng = KEYS | store | {"dp-seed": 0}, random.Random(0)
    monkeypatch.setattr("fal_flower.runs.folder._PUBLISH_EVERY", 0)  # the same writes in each run
    with monkeypatch.context() as patch:
        count = failing_write(patch, -1, None, after=False)
        whole = train(**keys)
    for number in rng.sample(range(next(count)), 10):
        with monkeypatch.context() as patch:
            error = rng.choice([KeyboardInterrupt(), FULL_DISK])
            failing_write(patch, number, error, after=rng.random() < 0.5)
            with pytest.raises((KeyboardInterrupt, RunError)):
                train(**keys, out=f"out-{number}")
        folder = train(**keys, out=f"out-{number}")
        assert statuses(folder) == ["ok"] * 9
        assert outcome(folder) == outcome(whole)


def test_a_store_that_stays_unwritable_costs_nothing(train, monkeypatch):
    def full(*_):
        raise RunError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("fal_flower.runs.stores.FolderStore.write", full)
        for _ in range(3):
            with pytest.raises(RunError, match="disk is full"):
                train(**KEYS | STORE, out="out")
    assert statuses(train(**KEYS | STORE, out="out")) == ["ok"] * 9


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize(
    ("keys", "last"),
    [
        ({}, "ok spent ok"),
        (STORE, "ok spent ok"),
        ({"aggregator": "krum"}, "ok spent ok"),
        ({"clients": 2, "objective": "balanced"}, "ok spent"),
        ({"clients": 4, "secure-aggregation": True}, "ok spent ok ok"),
        ({"secure-aggregation": True}, "idle spent idle"),
    ],
)
def test_a_site_that_paid_for_an_error_sits_out_its_last_round(
    train, monkeypatch, keys, last, number
):
    with monkeypatch.context() as patch:
        failing_training(patch, 1, number)
        with pytest.raises(RunError, match="MemoryError"):
            train(**KEYS | keys, out="out")
    folder = train(**KEYS | keys, out="out")
    assert statuses(folder) == ["ok"] * 2 * len(last.split()) + last.split()
    spent = float(rows(folder, "metrics.csv")[-1]["dp_epsilon"])
    assert spent == max(site.epsilon for site in read_manifest(folder).privacy.sites)


def test_a_round_that_every_site_sits_out_is_skipped(train, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        failing_training(patch, 0, 1)
        with pytest.raises(RunError):
            train(**KEYS, clients=1, out="out")
    assert statuses(train(**KEYS, clients=1, out="out")) == ["ok", "ok", "spent"]
    assert "Round 3 had too few sites" in capsys.readouterr().err


def test_sitting_out_hides_no_other_sites_error(train, monkeypatch):
    for client, number in ((0, 1), (2, 3)):
        with monkeypatch.context() as patch:
            failing_training(patch, client, number)
            with pytest.raises(RunError, match="MemoryError"):
                train(**KEYS, out="out")
    assert statuses(train(**KEYS, out="out"))[-3:] == ["spent", "ok", "spent"]


@pytest.mark.usefixtures("messages")
def test_real_sites_finish_within_a_cap_that_equals_the_budget(tiny, digit_arrays, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(Path("flower").absolute()))
    sites = PrivateSites(tiny | KEYS | STORE | {"quorum": 1}, *digit_arrays)
    sites.demand(epsilon=3)
    with monkeypatch.context() as patch, suppress(InputError, RunError):
        failing_training(patch, 1, 2)
        sites.run()
    assert [row["status"] for row in sites.run()[-3:]] == ["ok", "spent", "ok"]
    assert max(epsilon(ledger(site).charges, 1e-5) for site in range(3)) <= 3
    assert read_manifest(sites.out).privacy.epsilon <= 3


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["inline", "ray"])
@pytest.mark.parametrize("store", [{}, STORE], ids=["plain", "store"])
def test_kills_at_random_moments_cost_nothing(tiny, store, engine):
    keys, rng, out = tiny | KEYS | store | {"rounds": 40}, random.Random(0), Path("out")
    command = ["run", "demo", *words(keys), "out=out", "--engine", engine]
    for attempt in range(4):
        done = read_manifest(out).rounds_completed if attempt else 0
        with start(*command) as process:
            wait_for(lambda done=done: log_has(out, f"Round {done + 1}, training"))
            wait_for(lambda done=done: read_manifest(out).rounds_completed > done)
            time.sleep(rng.uniform(0, 0.2))
            if attempt % 2:
                process.send_signal(signal.SIGINT)
            else:
                kill_tree(process.pid)
            process.communicate(timeout=60)
        assert read_manifest(out).status != "finished"
    assert cli(*command).returncode == 0
    assert statuses(out) == ["ok"] * 120

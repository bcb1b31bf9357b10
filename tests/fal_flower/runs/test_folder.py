import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import fal_flower
from fal_flower.support.errors import InputError, RunError
from tests.helpers import STATEFUL, outcome, rows, stores

RICH = {"ema_decay": 0.5, "validation_share": 0.2, "fraction": 0.67, "lr_schedule": "inverse"}


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def refuses(train):
    def check(folder, message, **keys):
        before = snapshot(folder)
        with pytest.raises(InputError, match=message):
            train(out=folder, **keys)
        assert snapshot(folder) == before

    return check


@pytest.mark.pictures
def test_the_folder_and_its_config_can_be_run_again(train):
    folder = train()
    assert set(snapshot(folder)) == {
        *("config.toml", "run.json", "metrics.csv", "clients.csv", "run.log"),
        *("checkpoint.safetensors", "model.safetensors", "gap.png"),
        *("sites.csv", "classes.csv", "confusion.csv", "breakdown.png", "report.html"),
    }
    result = fal_flower.run(folder / "config.toml", engine="inline")
    assert result.path.parent == Path.cwd() / "runs"
    assert outcome(result.path) == outcome(folder)
    assert result.metrics["round"].tolist() == [2]
    assert 'model = "auto"' in (folder / "config.toml").read_text()


@pytest.mark.parametrize("keys", [RICH, RICH | STATEFUL])
def test_extending_equals_having_asked_at_the_start(train, keys):
    folder = train(**keys, rounds=3)
    assert [row["round"] for row in rows(folder, "metrics.csv")] == ["2", "3"]
    assert outcome(train(**keys, rounds=5, out=folder)) == outcome(train(**keys, rounds=5))


def test_a_clients_state_is_never_lost_in_silence(train, refuses):
    folder = train(**STATEFUL)
    first, message = folder / "stores/0/2.safetensors", "client 0 kept from round 2.*init="
    for other in ("stores/1/2", "stores/0/1", train(**STATEFUL, seed=1) / "stores/0/2"):
        shutil.copy(folder / f"{other}.safetensors", first)
        refuses(folder, message, **STATEFUL, rounds=3)
    first.unlink()
    refuses(folder, message, **STATEFUL, rounds=3)


@pytest.mark.parametrize("more", [{}, {"local_layers": "head", "ema_decay": 0}], ids=str)
def test_a_fault_at_any_write_costs_at_most_the_round_in_flight(train, monkeypatch, tmp_path, more):
    """Fail each sync in turn, as a full disk does, with half of the file written."""
    keys = RICH | {"eval_every": 1, "model": "mlp", "correction": "scaffold"} | more
    expected, fsync = train(**keys), os.fsync
    for failing in itertools.count():
        calls, folder = itertools.count(), tmp_path / f"fault-{failing}"

        def flaky(descriptor, calls=calls, failing=failing):
            if next(calls) >= failing:
                if not Path(f"/dev/fd/{descriptor}").is_dir():
                    os.ftruncate(descriptor, os.fstat(descriptor).st_size - 9)
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", flaky)
        try:
            train(**keys, out=folder)
            break
        except RunError as error:
            message = str(error)
        assert "No space left" in message
        monkeypatch.setattr(os, "fsync", fsync)
        train(**keys, out=folder)
        assert (outcome(folder), stores(folder)) == (outcome(expected), stores(expected))
    assert failing > 20


def test_a_run_cut_back_to_where_it_stands_is_evaluated(train, monkeypatch, tmp_path):
    def interrupt(delay, warmup, number):
        if number == 2:
            raise KeyboardInterrupt
        return 1.0

    with monkeypatch.context() as patch:
        patch.setattr("fal_flower.assembly.recipe.rho_share", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(out="out")
    assert json.loads(Path("out/run.json").read_text())["status"] == "interrupted"
    assert outcome(train(out="out", rounds=1)) == outcome(train(rounds=1))


@pytest.mark.pictures
def test_derived_files_are_rebuilt_and_the_data_may_move(train, tiny):
    folder = train()
    expected = outcome(folder)
    (folder / "model.safetensors").write_text("damaged")
    (folder / "gap.png").unlink()
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        fal_flower.load_model(folder)
    train(out=folder, dataset=shutil.copy(tiny["dataset"], "moved.npz"), quorum=1, wait_timeout=5)
    assert outcome(folder) == expected
    assert (folder / "gap.png").exists()


def test_other_keys_or_data_are_refused(train, tiny, refuses):
    folder = train()
    refuses(folder, r"lr=0.03 \(now 0.5\), seed=0 \(now 1\)", lr=0.5, seed=1)
    refuses(folder, "already has 2 rounds", rounds=1)
    arrays = dict(np.load(tiny["dataset"]))
    arrays["x_test"][0, 0, 0] += 1
    np.savez("changed.npz", **arrays)
    refuses(folder, "the data differs", dataset="changed.npz")
    refuses(train(lr_schedule="cosine"), "depends on that total", lr_schedule="cosine", rounds=3)


def test_a_folder_that_holds_something_else_is_left_alone(refuses):
    (folder := Path("thesis")).mkdir()
    (folder / "metrics.csv").write_text("mine")
    refuses(folder, "not a run folder")
    (folder / "run.json").write_text('{"mine": true}')
    refuses(folder, "not written by fal-flower")
    assert not (folder / ".lock").exists()


def test_two_runs_cannot_share_a_folder(train, refuses):
    folder = train()
    with FileLock(folder / ".lock"):
        refuses(folder, "another run is writing", rounds=3)


def test_damage_is_reported_and_not_loaded(train, refuses):
    folder = train()
    path = folder / "checkpoint.safetensors"
    good = path.read_bytes()
    earlier = good.replace(b'\\"round\\": 2', b'\\"round\\": 1')
    for bad in (good[:-1] + bytes([good[-1] ^ 1]), good[:-9], b"", earlier):
        path.write_bytes(bad)
        refuses(folder, r"checkpoint\.safetensors is damaged")
    shutil.copy(train(seed=1) / path.name, path)
    refuses(folder, "belongs to other keys")
    path.unlink()
    refuses(folder, "has lost its checkpoint")
    path.write_bytes(good)
    (folder / "clients.csv").write_text("")
    refuses(folder, r"clients\.csv is damaged")


def test_a_newer_format_is_refused(train, refuses):
    folder = train()
    (folder / "run.json").write_text('{"format_version": 99}')
    refuses(folder, "format version 99.*upgrade")
    with pytest.raises(InputError, match="format version 99"):
        fal_flower.load_model(folder)


def test_tensorboard_holds_each_row_once(train):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    folder = train(tensorboard=True, rounds=4, out=train(tensorboard=True, rounds=3))
    events = reader.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss_gap")
    expected = {int(row["round"]): float(row["loss_gap"]) for row in rows(folder, "metrics.csv")}
    assert [event.step for event in events] == [2, 4]
    assert {event.step: event.value for event in events} == pytest.approx(expected)

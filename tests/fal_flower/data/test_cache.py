"""Data on disk gives what it gives from memory, is decoded once, and is never stale."""

import errno
import fcntl
import os
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import fal_flower
from fal_flower.config.parse import load
from fal_flower.data import mapped
from fal_flower.data.cache import THRESHOLD, decoded_folder
from fal_flower.data.facts import facts_of
from fal_flower.data.mapped import Mapped
from fal_flower.data.readers import image_files
from fal_flower.data.readers.npz import write_npz
from fal_flower.data.shards import make_shards, site_shard
from fal_flower.support.errors import InputError, RunError
from fal_flower.support.progress import emitting_tasks
from tests.helpers import outcome

X = np.random.default_rng(0).integers(256, size=(24, 9, 12, 3), dtype=np.uint8)
Y = np.arange(24) % 2


@pytest.fixture(autouse=True)
def _all_on_disk(monkeypatch):
    monkeypatch.setenv(THRESHOLD, "0")
    monkeypatch.setattr(mapped, "_BLOCK_VALUES", 1000)


def shards(path, **keys):
    return make_shards(load(None, {"dataset": path, "rho": 0.1, "clients": 2} | keys))


def pictures():
    """The first are grey, so that the decoding has to begin again."""
    for number, (x, y) in enumerate(zip(X, Y, strict=True)):
        Path(f"data/{y}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[..., 0] if number < 4 else x).save(f"data/{y}/{number:02}.png")
    return "data"


def archive(x=X):
    np.savez_compressed("data.npz", x=x, y=Y)
    return "data.npz"


def sites():
    """One has bytes and the other floats, at another size."""
    Path("data").mkdir()
    np.savez("data/north.npz", x=X[:12], y=Y[:12])
    np.savez("data/south.npz", x=X[12:, :8] / 256, y=Y[12:])
    return "data"


def cached():
    return sorted(decoded_folder().glob("*.npy*"))


@pytest.mark.parametrize(
    ("write", "keys"),
    [
        (pictures, {}),
        (archive, {"image-size": 16, "train-size": 10}),
        (lambda: archive(np.asfortranarray(X / 255)), {}),
        (lambda: archive(X[..., 0] - 9.0), {"input-kind": "signal", "value-range": "0,200"}),
        (sites, {"partition": "natural", "image-size": 8}),
    ],
)
def test_the_same_data_and_remarks_as_from_memory(monkeypatch, write, keys):
    keys = {"partition": "iid"} | keys
    first, again = shards(path := write(), **keys), shards(path, **keys)
    monkeypatch.delenv(THRESHOLD)
    monkeypatch.setenv("FAL_FLOWER_DATA", "elsewhere")
    held = shards(path, **keys)
    for found in (first, again):
        assert facts_of(found) == facts_of(held)
        for ours, theirs in zip(found, held, strict=True):
            assert isinstance(ours.train.inputs, Mapped)
            assert isinstance(theirs.train.inputs, np.ndarray)
            assert (ours.fingerprint, ours.about) == (theirs.fingerprint, theirs.about)
            np.testing.assert_array_equal(ours.in_memory().test.inputs, theirs.test.inputs)


@pytest.mark.parametrize(
    "keys",
    [
        {"validation-share": 0.2, "eval-train-size": 9, "attackers": 1, "attacker": "label-flip"},
        {"privacy": "example", "dp-noise": 1, "dp-seed": 1, "model": "dp-cnn", "smoothing": "ssa"}
        | {"classes": "0,1,2,3,4,5,6,7,8,9", "channels": 1},
    ],
)
def test_a_run_has_the_same_bytes_as_from_memory(train, monkeypatch, keys):
    from_disk = train(rounds=1, **keys)
    assert cached()
    monkeypatch.delenv(THRESHOLD)
    shutil.rmtree(decoded_folder())
    assert outcome(train(rounds=1, **keys)) == outcome(from_disk)
    assert not cached()


def test_an_audit_is_the_same_as_from_memory(train, monkeypatch):
    run = fal_flower.open_run(train(rounds=1, model="mlp"))
    from_disk = run.audit(quick=True, threads=1)
    monkeypatch.delenv(THRESHOLD)
    shutil.rmtree(decoded_folder())
    assert run.audit(quick=True, threads=1) == from_disk


def test_reading_and_exporting_hold_little_in_memory():
    x = np.random.default_rng(0).integers(256, size=(240, 200, 200, 3), dtype=np.uint8)
    np.savez("data.npz", x=x, y=np.arange(240) % 2)
    tracemalloc.start()
    shard = shards("data.npz", partition="iid")[0]
    facts_of([shard])
    write_npz(Path("site.npz"), shard)
    assert site_shard("site.npz", load(None, {})).fingerprint == shard.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3


def test_files_are_decoded_once_with_a_progress_bar(monkeypatch):
    events = []
    with emitting_tasks(events.append):
        before = shards(pictures())[0].fingerprint
    assert events[-1].text.startswith("Caching")
    assert events[-1].done == events[-1].total
    monkeypatch.setattr(image_files, "decode", None)
    assert shards("data")[0].fingerprint == before
    assert decoded_folder().stat().st_mode & 0o077 == 0


def test_readers_that_begin_together_share_one_copy():
    path = pictures()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(site_shard, [path] * 3, [load(None, {})] * 3))
    assert {shard.train.inputs.files[0].path for shard in found} == set(cached())
    assert len({shard.fingerprint for shard in found}) == len(cached()) == 1


def test_a_change_is_seen_and_the_old_copy_stays_only_while_it_is_used():
    old = site_shard(pictures(), load(None, {}))
    path, fingerprint = Path("data/0/04.png"), old.fingerprint
    written = path.stat().st_mtime_ns
    Image.fromarray(X[0]).save(path)
    os.utime(path, ns=(written, written))
    assert site_shard("data", load(None, {})).fingerprint != fingerprint
    assert len(cached()) == 2
    del old
    site_shard("data", load(None, {}))
    assert len(cached()) == 1


@pytest.mark.parametrize("kept", [0, 200, -1])
def test_a_copy_that_was_cut_short_is_made_again(kept):
    before = shards(archive())[0].fingerprint
    (path,) = cached()
    path.write_bytes(path.read_bytes()[:kept])
    assert shards("data.npz")[0].fingerprint == before


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        (b'{"changes"', b'\0"changes"'),
        (b'"warnings"', b'"warnangs"'),
        (b"3, 9, 12)", b"3, 12, 9)"),
        (b"3, 9, 12)", b"3, 9, 12("),
    ],
)
def test_a_copy_with_damaged_notes_or_header_is_made_again(sound, damaged):
    shards(archive())
    (path,) = cached()
    whole = path.read_bytes()
    assert whole.count(sound) == 1
    path.write_bytes(whole.replace(sound, damaged))
    shards("data.npz")
    assert path.read_bytes() == whole


def test_the_locks_are_those_that_nfs_allows(monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(file, operation):
        access = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if operation & {os.O_RDONLY: fcntl.LOCK_EX, os.O_WRONLY: fcntl.LOCK_SH}.get(access, 0):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    shards(archive())
    shards("data.npz")
    shards(archive(X // 2))
    assert len(cached()) == 1


def test_only_the_owner_can_read_the_files_in_a_folder_that_others_can_open():
    decoded_folder().mkdir(0o755, parents=True)
    shards(archive())
    assert {path.stat().st_mode & 0o777 for path in decoded_folder().iterdir()} == {0o600}


def test_a_shard_holds_only_its_own_files_and_a_worker_opens_each_once():
    Path("data").mkdir()
    for site in range(3):
        np.savez(f"data/site{site}.npz", x=X[site::3], y=Y[site::3])
    for site, shard in enumerate(shards("data", partition="natural")):
        for part in (shard.train, shard.test):
            (file,) = part.inputs.files
            np.testing.assert_array_equal(file.array, X[site::3].transpose(0, 3, 1, 2))
    received = [
        pickle.loads(pickle.dumps(shard))
        for shard in shards("data", partition="iid", folders="sites")
    ]
    assert len({file for shard in received for file in shard.train.inputs.files}) == 3


def test_a_damaged_image_leaves_nothing_behind():
    Path(pictures(), "1/23.png").write_bytes(b"no image")
    with pytest.raises(InputError, match=r"23\.png"):
        shards("data")
    assert not cached()


@pytest.mark.parametrize("write", [pictures, archive])
def test_the_free_disk_is_checked_first(monkeypatch, write):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"whose disk has 0\.0 GiB free.*FAL_FLOWER_DATA"):
        shards(write())
    assert not cached()


def test_a_worker_is_sent_row_numbers_and_maps_the_same_file():
    inputs = shards(archive())[0].train.inputs
    sent = pickle.dumps(inputs)
    assert len(sent) < inputs.nbytes / 4
    np.testing.assert_array_equal(pickle.loads(sent), inputs)
    shutil.rmtree(decoded_folder())
    with pytest.raises(RunError, match="was removed"):
        pickle.loads(sent)

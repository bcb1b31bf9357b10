"""Folders are read as what they are, or refused with what to type."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fal_flower.config.parse import load
from fal_flower.data.facts import combine, facts_of
from fal_flower.data.shards import make_shards, site_shard
from fal_flower.data.summary import summary
from fal_flower.support.errors import InputError
from tests.fal_flower.data.test_readers import X, put
from tests.helpers import cli, outcome, rows


def lay_out(folders, count=5):
    for folder in folders.split():
        for number in range(count):
            put(f"data/{folder}/{number}.png", X[number])


def told(dataset="data", **keys):
    """Return the facts of the data, and all that the user is told of it."""
    config = load(None, {"dataset": dataset, "rho": 0.1, "clients": 1} | keys)
    sites = facts_of(make_shards(config))
    data = combine(sites, config)
    return data, "\n".join(event.text for event in summary(sites, data, config))


@pytest.mark.parametrize(
    ("folders", "classes", "remark"),
    [
        ("seg_train/a seg_train/b seg_test/a", "a b", "5 examples, from seg_test"),
        ("training_set/training_set/a training_set/training_set/b test_set/b", "a b", "test_set"),
        ("train/a train/b eval/a", "a b", "from eval"),
        ("train/a train/b test/a val/b extra/a", "a b", "Not read: val; extra"),
        ("train/a train/b test val/a", "a b", "from val\nNot read: test (it has no labels)"),
        ("a/train a/test b/train b/test", "a b", "10 examples, from test"),
        ("__background__ a b", "__background__ a b", "__background__ (4)"),
        ("bus car train", "bus car train", "a seeded fifth"),
        ("01 001 1", "1 001 01", "are different classes"),
        ("train/cat train/dog test/Cat", "cat dog", "'Cat' and 'cat' are read as one class"),
        ("train/07 train/8 test/7", "7 8", "read as one class"),
        ("-1 0 1", "-1 0 1", "If it means unlabelled"),
        ("train/a train/b test/c", "a b c", "No client trains on test label c"),
    ],
)
def test_classes_and_splits(folders, classes, remark):
    lay_out(folders)
    data, text = told()
    assert data.class_names == classes.split()
    assert remark in text


def test_minus_one_and_one_are_just_two_classes():
    lay_out("-1 1")
    assert "unlabelled" not in told()[1]


@pytest.mark.parametrize(
    ("folders", "advice"),
    [
        ("north/ill north/well south/ill south/well", "add partition=natural"),
        ("train/north/ill train/north/well train/south/ill test/north/ill", "partition=natural"),
        ("north/train/ill north/test/ill south/train/ill south/test/ill", "partition=natural"),
        ("train test", "look like splits"),
        ("test/a test/b", "no train/"),
        ("images", "no folder for each class"),
    ],
)
def test_sites_and_splits_are_never_taken_for_classes(folders, advice):
    lay_out(folders)
    with pytest.raises(InputError, match=advice):
        told()


def test_a_lopsided_class_is_warned_of():
    for common, warned in ((45, False), (50, True)):
        np.savez("a.npz", x_train=X[[0] * (common + 5)], y_train=[1] * 5 + [0] * common)
        np.savez("a.npz", **np.load("a.npz"), x_test=X, y_test=[0] * 6)
        assert ("Always answering 0" in told("a.npz")[1]) == warned


@pytest.fixture
def federation(digit_arrays):
    """Three sites. The second lacks a class, and the last has two examples and no test data."""
    x, y = (array[digit_arrays[1] < 3] for array in digit_arrays)
    table = pd.DataFrame({"site": "Zürich 10", "label": y, "split": "train"}).iloc[:230]
    table.loc[200:, "split"] = "test"
    table.loc[(table.index % 4 == 0) & (table.label > 0), "site"] = "Zürich 9"
    table.loc[[1, 2], "site"] = "tiny"
    return table.sort_values("label", kind="stable").assign(row=lambda t: t.index), x


def as_folders(pattern):
    def write(table, x):
        for each in table.to_dict("records"):
            put(f"data/{pattern.format_map(each)}/{each['row']}.png", x[each["row"]])
        return "data"

    return write


def as_manifest(table, x):
    as_folders("all")(table, x)
    table.assign(path=[f"all/{row}.png" for row in table.row]).to_csv("data/list.csv", index=False)
    return "data/list.csv"


def arrays_of(table, x, columns):
    arrays = {}
    for split, part in table.groupby("split"):
        arrays[f"x_{split}"] = x[part.row]
        arrays |= {f"{name}_{split}": np.array(part[key].tolist()) for name, key in columns.items()}
    return arrays


def as_archive(table, x):
    np.savez("data.npz", **arrays_of(table, x, {"y": "label", "site": "site"}))
    return "data.npz"


def as_files(table, x):
    Path("data").mkdir()
    for site, part in table.groupby("site"):
        np.savez(f"data/{site}.npz", **arrays_of(part, x, {"y": "label"}))
    return "data"


@pytest.mark.parametrize(
    "write",
    [
        as_folders("{site}/{split}/{label}"),
        as_folders("{split}/{site}/{label}"),
        as_manifest,
        as_files,
    ],
)
def test_every_form_of_a_federation_is_the_same_data(federation, write):
    expected, _ = told(as_archive(*federation), partition="natural")
    assert expected.sites == ["Zürich 9", "Zürich 10", "tiny"]
    assert told(write(*federation), partition="natural")[0] == expected


@pytest.mark.pictures
def test_sites_keep_their_names_and_their_data_when_written_out(federation, train):
    keys = {"dataset": as_archive(*federation), "partition": "natural"}
    folder = train(**keys)
    names = ["Zürich 9", "Zürich 10", "tiny"]
    assert [row["site"] for row in rows(folder, "clients.csv")] == names * 2
    assert (folder / "breakdown.png").exists()
    assert cli("partition", "dataset=data.npz", "partition=natural", "rho=0.1", "--out", "sites")
    config = load(None, keys | {"rho": 0.1})
    for client, shard in enumerate(make_shards(config)):
        site = site_shard(f"sites/site-{client}.npz", config)
        assert (site.fingerprint, site.about.site) == (shard.fingerprint, names[client])
    assert outcome(train(**keys | {"dataset": "sites"})) == outcome(folder)


def test_names_outside_ascii_under_an_ascii_locale():
    lay_out("Zürich/猫 Zürich/dog Kraków/猫")
    plain = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    keys = ["dataset=data", "partition=natural", "rho=0.1", "rounds=1", "out=out", "width=0.1"]
    result = cli("run", *keys, "--engine", "inline", env=plain)
    assert result.returncode == 0, result.stderr
    assert {row["class"] for row in rows(Path("out"), "classes.csv")} == {"猫", "dog"}


def test_the_folders_key_settles_what_is_unclear():
    lay_out("north/ill north/well south/ill south/well")
    assert told(folders="classes", group_column="none")[0].classes == ["north", "south"]
    assert told(folders="sites")[0].classes == ["ill", "well"]

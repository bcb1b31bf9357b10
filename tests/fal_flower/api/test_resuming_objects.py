"""Which run a call with Python objects resumes."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fal_flower
from fal_flower.support.legacy_hashing import legacy_hash
from tests.helpers import TINY
from tests.odd_models import mlp

WARNING = "Resuming what fal-flower 0.1.0 began"


@pytest.fixture
def keys(digit_arrays):
    data = tuple(array[:60] for array in digit_arrays)
    return TINY | {"dataset": data, "engine": "inline", "rounds": 1, "partition": "iid"}


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    for picture in ("gap", "breakdown"):
        monkeypatch.setattr(f"fal_flower.federation.server.figures.draw_{picture}", lambda *_: None)


def capturing(value):
    return lambda shape, classes: (value, mlp(shape, classes))[1]


@contextmanager
def as_version_0_1_0():
    with patch("fal_flower.support.hashing.object_hash", legacy_hash):
        yield


def manifest(result):
    return json.loads((result.path / "run.json").read_text())


def test_a_changed_capture_is_another_run(keys):
    first = fal_flower.run(model=capturing((1, 23)), **keys)
    with pytest.raises(fal_flower.InputError, match="settings or weights have changed"):
        fal_flower.run(model=capturing((31, 2)), out=first.path, **keys)
    assert fal_flower.run(model=capturing((31, 2)), **keys).path != first.path
    assert fal_flower.run(model=capturing((1, 23)), **keys).path == first.path


def test_an_unreadable_object_starts_a_run_and_resumes_none(keys, capsys):
    model = capturing(number for number in [1])
    first = fal_flower.run(model=model, **keys)
    assert "model=lambda holds a generator, whose contents cannot" in capsys.readouterr().err
    with pytest.raises(fal_flower.InputError, match=r"cannot be read.*cannot be resumed"):
        fal_flower.run(model=model, out=first.path, **keys)
    assert fal_flower.run(model=model, **keys).path != first.path


def test_the_legacy_hash_is_that_of_version_0_1_0():
    """The digits are that version's. They depend on the modules that our public names live in."""
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    data = np.arange(6.0).reshape(2, 3), pd.DataFrame({"a": [1, 2]}), {"north": {1, 2}}
    assert legacy_hash([data, dict(layer.state_dict()), nn.Linear]) == "7967d23f"
    names = """
        AdversarialClient AdversarialPenalty AdversarialWeightPerturbation Augment CalFat Correction
        CrossEntropy Examples InputError LocalSGD Mart OPSAClient PGD Proximal RSAClient
        RandomizedSmoothing Recipe Report RunError RunResult SSAClient SlackFedAvg
        SurrogateSmoothing Trades VanillaFedAvg WeightedFedAvg audit_model load_model log_metric
        open_run report run slack_weights sweep
    """
    assert legacy_hash([getattr(fal_flower, name) for name in names.split()]) == "5310fc8a"


@pytest.mark.parametrize("out", [{}, {"out": "out"}])
def test_a_run_of_version_0_1_0_resumes_under_its_hash(keys, capsys, out):
    with as_version_0_1_0():
        first = fal_flower.run(model=mlp, **keys, **out)
    before = manifest(first)["keys"]
    capsys.readouterr()
    second = fal_flower.run(model=mlp, **keys | {"rounds": 2}, **out)
    told = capsys.readouterr().err
    assert (WARNING in told, "Round 1/" in told, "Round 2/" in told) == (True, False, True)
    assert (second.path, manifest(second)["keys"]) == (first.path, before | {"rounds": 2})
    assert second.audit(quick=True, examples=2).data == before["dataset"]
    with pytest.raises(fal_flower.InputError, match="settings or weights have changed"):
        fal_flower.run(model=capturing(1), **keys | {"out": first.path})
    shutil.rmtree(first.path)
    assert manifest(fal_flower.run(model=mlp, **keys, **out))["keys"]["model"] != before["model"]
    assert WARNING not in capsys.readouterr().err


def test_a_sweep_of_version_0_1_0_keeps_the_runs_that_are_surely_its_own(keys, capsys, monkeypatch):
    monkeypatch.setattr("fal_flower.studies.sweep.estimate_seconds", lambda *_: 0)
    models = {"sure": mlp, "one": capturing((1, 23)), "other": capturing((31, 2))}

    def swept():
        arms = {name: {"model": model} for name, model in models.items()}
        fal_flower.sweep({"arms": arms}, "out", **keys)
        index = json.loads(Path("out/study.study.json").read_text())
        return [arm["runs"][0] for arm in index["arms"]]

    with as_version_0_1_0():
        sure, one, other = swept()
    assert one == other
    capsys.readouterr()
    again = swept()
    assert again[0] == sure
    assert len({one, *again}) == 4
    assert capsys.readouterr().err.count(WARNING) == 1

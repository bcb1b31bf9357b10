"""Which run a call with Python objects resumes."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import fal_flower
from tests.helpers import TINY
from tests.odd_models import mlp


@pytest.fixture
def keys(digit_arrays):
    data = tuple(array[:60] for array in digit_arrays)
    return TINY | {"dataset": data, "engine": "inline", "rounds": 1, "partition": "iid"}


def capturing(value):
    return lambda shape, classes: (value, mlp(shape, classes))[1]


def test_a_changed_capture_is_another_run(keys):
    first = fal_flower.run("demo", model=capturing((1, 23)), **keys)
    with pytest.raises(fal_flower.InputError, match="settings or weights have changed"):
        fal_flower.run("demo", model=capturing((31, 2)), out=first.path, **keys)
    assert fal_flower.run("demo", model=capturing((31, 2)), **keys).path != first.path
    assert fal_flower.run("demo", model=capturing((1, 23)), **keys).path == first.path


def test_an_unreadable_object_starts_a_run_and_resumes_none(keys, capsys):
    model = capturing(number for number in [1])
    first = fal_flower.run("demo", model=model, **keys)
    assert "model=lambda holds a generator, whose contents cannot" in capsys.readouterr().err
    with pytest.raises(fal_flower.InputError, match=r"cannot be read.*cannot be resumed"):
        fal_flower.run("demo", model=model, out=first.path, **keys)
    assert fal_flower.run("demo", model=model, **keys).path != first.path


def test_a_run_of_version_0_1_0_opens_and_starts_another_but_does_not_resume(keys):
    with patch("fal_flower.support.hashing.object_hash", return_value="7967d23f"):
        first = fal_flower.run("demo", model=mlp, **keys)
    opened = fal_flower.open_run(first.path, model=mlp, dataset=keys["dataset"])
    stored = load_file(first.path / "model.safetensors")
    torch.testing.assert_close(dict(opened.load_model().state_dict()), stored, rtol=0, atol=0)
    assert opened.audit(quick=True, examples=2).data == "<python>:data_7967d23f"
    with pytest.raises(fal_flower.InputError, match="choose another out"):
        fal_flower.run("demo", model=mlp, out=first.path, **keys)
    assert fal_flower.run("demo", model=mlp, init=first.path, **keys).path != first.path

"""`init` and `freeze`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fal_flower
from fal_flower.launch import grid
from fal_flower.models.timm_models import timm_network
from tests.helpers import outcome
from tests.odd_models import with_backbone

BACKBONE = "tests.odd_models:with_backbone"


def weights(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


@pytest.fixture
def start():
    model = with_backbone(None, 10)
    model(torch.rand(8, 1, 8, 8))
    save_file(model.state_dict(), "start.safetensors")
    return model.state_dict()


def test_frozen_weights_stay_bit_for_bit_and_travel_once(train, start, monkeypatch):
    sent, job = [], grid.VirtualGrid._job

    def spy(self, message):
        if message.metadata.message_type in ("train", "evaluate"):
            sent.append({key: set(each) for key, each in message.content.array_records.items()})
        return job(self, message)

    monkeypatch.setattr(grid.VirtualGrid, "_job", spy)
    keys = {"init": "start.safetensors", "freeze": "0", "ema-decay": 0.5, "correction": "scaffold"}
    folder = train(model=BACKBONE, server_optimizer="adam", **keys)
    for name in ("model", "averaged"):
        changed = {
            key for key, value in weights(folder, name).items() if not value.equal(start[key])
        }
        assert changed == {"1.weight", "1.bias"}
    assert all(records["arrays"] == changed for records in sent)
    assert ["frozen" in records for records in sent] == [True] * 3 + [False] * 6


def test_resuming_needs_no_init_and_refuses_another(train, start):
    keys = {"model": BACKBONE, "init": "start.safetensors", "freeze": "all-but-head"}
    expected = outcome(train(rounds=4, **keys))
    train(out="out", **keys)
    save_file(with_backbone(None, 10).state_dict(), "start.safetensors")
    with pytest.raises(fal_flower.InputError, match=r"init=.* has been edited"):
        train(out="out", rounds=4, **keys)
    Path("start.safetensors").unlink()
    assert outcome(train(out="out", rounds=4, **keys)) == expected


def test_a_run_folder_is_a_start_and_other_classes_get_a_new_head(train, digit_arrays, capsys):
    first, (x, y) = train(), digit_arrays
    second = train(init=first, lr=1e-9, seed=1, dataset=(x[:90], y[:90] % 3), partition="iid")
    torch.testing.assert_close(weights(second)["0.weight"], weights(first)["0.weight"])
    assert "The head is new, since in init" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.0.weight": torch.ones(2)}, r"0.0.weight is \[2\], not \[4, 1, 3, 3\]"),
        ({"0.1.bias": None, "spare": torch.ones(1)}, "it lacks 0.1.bias; the model lacks spare"),
        ({"1.bias": torch.full((10,), torch.nan)}, "NaN or infinity is in 1.bias"),
    ],
)
def test_a_mismatch_names_the_tensors(train, start, change, message):
    save_file({k: v for k, v in (start | change).items() if v is not None}, "start.safetensors")
    with pytest.raises(fal_flower.InputError, match=message):
        train(model=BACKBONE, init="start.safetensors")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"init": "pretrained"}, "needs a model that has published weights"),
        ({"init": "gone.safetensors"}, "there is no"),
        ({"init": __file__}, "Pickles such as .pt are never loaded"),
        ({"freeze": "encoder"}, "matches no parameter; the model's parts are 0, 1"),
        ({"freeze": "*"}, "no trainable parameters"),
    ],
)
def test_bad_keys(train, keys, message):
    with pytest.raises(fal_flower.InputError, match=message):
        train(**keys)


@pytest.fixture
def epsilons(monkeypatch):
    """Make `timm:tiny_net` differ when pretrained, as `fbnetc_100` does. Collect what is run."""
    import timm

    found = set()

    class Net(torch.nn.Sequential):
        def __init__(self, eps, num_classes, **_):
            super().__init__(*with_backbone(None, num_classes))
            self[0][1].eps = eps

        def get_classifier(self):
            return self[1]

        def forward(self, x):
            found.add(self[0][1].eps)
            return super().forward(x)

    def create(name, pretrained, **options):
        facts = {"file": "start.safetensors", "num_classes": 10, "input_size": (1, 8, 8)}
        options |= {"pretrained_cfg": facts, "eps": 1e-3 if pretrained else 1e-5}
        return timm.models.build_model_with_cfg(Net, name, pretrained, **options)

    monkeypatch.setattr(timm, "create_model", create)
    monkeypatch.setattr(timm, "is_model", lambda name: True)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: timm.models.PretrainedCfg())
    return found


def test_weights_that_began_pretrained_keep_their_network(train, start, epsilons):
    keys = {"model": "timm:tiny_net", "rounds": 1}
    first = train(init="pretrained", lr=1e-9, **keys)
    torch.testing.assert_close(weights(first)["net.1.weight"], start["1.weight"])
    Path("start.safetensors").unlink()  # from here on, a download would fail
    second = train(init=first, **keys)
    third = train(init=second / "model.safetensors", **keys)
    shutil.rmtree(second)
    train(init=second / "model.safetensors", out=third, **keys | {"rounds": 2})
    fal_flower.load_model(third)
    assert epsilons == {1e-3}
    epsilons.clear()
    fal_flower.load_model(train(init=train(**keys), **keys))
    assert epsilons == {1e-5}


def test_upsample_enlarges_the_input_inside_the_model(train, capsys):
    keys = {"model": "timm:test_resnet", "rounds": 1, "clients": 1, "local-steps": 1}
    model, seen = fal_flower.load_model(first := train(upsample=2, **keys)), []
    model.net.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    x = (torch.arange(8) / 8).expand(2, 1, 8, 8)
    model(x)
    expected = torch.tensor([0, *(step / 2 + 0.25 for step in range(14)), 7]) / 8
    torch.testing.assert_close(seen[0] * model.std + model.mean, expected.expand(2, 1, 16, 16))
    train(init=first, **keys)
    assert "The run in init had upsample=2" in capsys.readouterr().err


def test_a_network_of_a_fixed_size_is_built_for_the_enlarged_input():
    model = timm_network("test_vit", (3, 8, 8), 10, pretrained=False, download=False, upsample=4)
    assert model(torch.rand(2, 3, 8, 8)).shape == (2, 10)


@pytest.mark.parametrize(("pretrained", "eps"), [(False, 1e-5), (True, 1e-3)])
def test_timm_builds_either_fbnetc_without_its_weights(monkeypatch, pretrained, eps):
    monkeypatch.setattr("timm.models._builder._resolve_pretrained_source", pytest.fail)
    model = timm_network("fbnetc_100", (3, 32, 32), 10, pretrained=pretrained, download=False)
    assert model.net.bn1.eps == eps


@pytest.mark.slow
def test_a_pretrained_timm_model_keeps_its_body_and_normalises_inside(train):
    import timm

    name, x = "resnet18.a1_in1k", torch.rand(2, 1, 32, 32)
    try:
        published = timm.create_model(name, pretrained=True, in_chans=1, num_classes=0).eval()
    except OSError as error:
        pytest.skip(f"needs the model hub: {error}")
    keys = {"init": "pretrained", "freeze": "all-but-head", "image-size": 32, "rounds": 1}
    folder = train(model=f"timm:{name}", **keys)
    model = fal_flower.load_model(folder)
    assert all(model.net.state_dict()[k].equal(v) for k, v in published.state_dict().items())
    torch.testing.assert_close(
        model(x), model.net.fc(published((x - 0.449) / 0.226)), atol=1e-4, rtol=1e-4
    )
    assert len(json.loads((folder / "run.json").read_text())["frozen"]) == 120

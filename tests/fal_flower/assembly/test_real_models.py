"""Each kind of model trains, is refused with its true cause, or earns a warning."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fal_flower
from clients.model_state import eval_mode
from tests import odd_models as odd
from tests.helpers import outcome, rows
from tests.odd_models import around, with_buffer


def loss(folder):
    return float(rows(folder, "metrics.csv")[-1]["train_robust_loss"])


def test_an_adapter_that_merges_in_eval_mode_trains_like_one_that_does_not(train):
    merging, plain = (train(model=odd.adapted(merges), lr=0.1) for merges in (True, False))
    found, expected = (load_file(run / "model.safetensors") for run in (merging, plain))
    assert expected["1.extra"].abs().max() > 0.01
    torch.testing.assert_close(found["1.extra"], expected["1.extra"])
    assert torch.equal(found["1.weight"], expected["1.weight"])
    assert loss(merging) == pytest.approx(loss(plain))


def test_torchscript_gives_the_figures_of_the_plain_model(train):
    assert loss(train(model=odd.scripted)) == pytest.approx(loss(train(model=odd.mlp)), rel=1e-5)


@pytest.mark.parametrize(
    ("factory", "keys"),
    [
        (odd.masked, {"aggregator": "krum", "ema-decay": 0.5, "clip-norm": 1}),
        *((each, {}) for each in (odd.Recurrent, odd.attention, odd.lazy, odd.tied, odd.zero_head)),
        (odd.reparameterised, {"smoothing": "rsa", "noise-samples": 2, "proximal-mu": 0.1}),
        (odd.reparameterised, {"smoothing": "awp", "adversarial-penalty": 0.01}),
        (odd.reparameterised, {"smoothing": "ssa", "objective": "trades"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_trains_without_a_warning(train, capsys, factory, keys):
    folder = train(model=factory, eval_every=1, rounds=3, partition="iid", lr=0.1, **keys)
    first, *_, last = (float(row["train_robust_loss"]) for row in rows(folder, "metrics.csv"))
    assert last < first
    assert "Warning: model" not in capsys.readouterr().err
    assert fal_flower.load_model(folder, model=factory)(torch.rand(3, 1, 8, 8)).shape == (3, 10)


def test_a_recurrent_layer_is_attacked_in_the_mode_that_cudnn_differentiates():
    model, x = odd.Recurrent(None, 10), torch.rand(4, 1, 8, 8)
    with eval_mode(model):
        assert model.lstm.training
        attacked = model(x)
    assert (model.lstm.training, model.lstm.dropout) == (True, 0.5)
    torch.testing.assert_close(attacked, model.eval()(x))


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (
            around(lambda self, x: (self.net(x), x)),
            "a tuple in eval mode; make it return the logits",
        ),
        (
            around(lambda self, x: {"logits": self.net(x)} if self.training else self.net(x)),
            "a dict in training mode.*auxiliary head",
        ),
        (around(lambda self, x: self.net(x)[:, :1]), "logit for each of 10 classes"),
        (
            lambda shape, classes: odd.mlp(shape, classes).bfloat16(),
            "1.weight is bf.*precision=bf16",
        ),
        (with_buffer(torch.ones(2, dtype=torch.cfloat)), "kept is torch.complex64"),
        (with_buffer(torch.eye(2).to_sparse()), "kept is sparse"),
        (with_buffer(torch.ones(1), odd.growing), "changes the shape or type of kept"),
        (around(lambda self, x: self.net(x.detach())), "no gradient for its input"),
        (around(lambda self, x: self.net(x.round())), "input that is zero throughout"),
        (around(lambda self, x: self.net(x + (x - x).sqrt())), "NaN or infinite throughout"),
        (around(lambda self, x: self.net(x.sub_(0.5))), "changes its input in place"),
        (around(lambda self, x: self.net(x.log())), "NaN or infinite logits"),
    ],
)
def test_it_is_refused_before_round_one(train, factory, cause):
    with pytest.raises(fal_flower.InputError, match=cause) as error:
        train(model=factory, out="out")
    assert "lr" not in str(error.value).split()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("factory", "warning"),
    [
        (around(lambda self, x: self.net(x).softmax(1)), "returns probabilities"),
        (around(lambda self, x: self.net(x).sigmoid()), "squashed values"),
        (around(lambda self, x: self.net(nn.functional.dropout(x))), "is random in eval mode"),
        (around(lambda self, x: self.net(x - x.mean(0))), "alone and in a batch"),
        (
            around(lambda self, x: self.net(torch.where(x > 0, x.sqrt(), x))),
            "infinite gradient for",
        ),
        (with_buffer(torch.zeros(()), odd.counting, persistent=False), "never saves it"),
        (odd.in_a_list, "plain list, layers"),
    ],
)
def test_it_trains_with_a_warning(train, capsys, factory, warning):
    train(model=factory, rounds=1, norm="l2", rho=0.5)
    assert capsys.readouterr().err.count(warning) == 1


def in_one_mode(training, function):
    return around(lambda self, x: function(self, x) if self.training == training else self.net(x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda self, x: self.net(x.sub_(0.5)), "changes its input in place in {} mode"),
        (lambda self, x: self.net(x.log()), "NaN or infinite logits in {} mode"),
        (lambda self, x: self.net(x)[:, :3], r"shape \(\d, 3\) in {} mode"),
        (lambda self, x: (z := self.net(x)) + (z - z).sqrt(), "gradient.*NaN or infinite.*{} mode"),
    ],
)
def test_a_fault_in_either_mode_alone_is_refused(train, training, function, cause):
    with pytest.raises(fal_flower.InputError, match=cause.format(["eval", "training"][training])):
        train(model=in_one_mode(training, function))


@pytest.mark.parametrize(
    ("training", "function", "warning"),
    [
        (False, lambda self, x: self.net(x).softmax(1), "not logits, in eval mode"),
        (True, lambda self, x: self.net(x).softmax(1), "not logits, in training mode"),
        (True, lambda self, x: self.net(x).sigmoid(), "not logits, in training mode"),
        (True, lambda self, x: self.net(x.detach()), "no gradient to its input in training mode"),
        (True, lambda self, x: self.net(x).round(), "no gradient to its input in training mode"),
    ],
)
def test_a_doubt_in_either_mode_alone_is_warned_of(train, capsys, training, function, warning):
    train(model=in_one_mode(training, function), rounds=1)
    assert capsys.readouterr().err.count(warning) == 1


def test_catastrophic_overfitting_is_warned_of_also_across_a_resumption():
    from fal_flower.config.schema import Config
    from fal_flower.federation.server.collapse import Sites
    from fal_flower.federation.server.diagnostics import Diagnostics

    def row(robust, clean):
        return {"train_robust_accuracy": robust, "train_clean_accuracy": clean}

    def warnings(robust, clean):
        events = []
        Diagnostics(
            Config(), Sites(100, 0), events.append, [row(0.3, 0.5), row(0.5, 0.7)]
        ).overfitting(3, row(robust, clean))
        return [event.text for event in events]

    assert "fallen from 50.0% to 5.0%" in warnings(0.05, 0.8)[0]
    assert warnings(0.45, 0.8) == warnings(0.05, 0.1) == []


def test_an_edited_plug_in_or_its_helper_is_no_longer_the_same_run(train, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("edited_helper.py").write_text("UNITS = 8\n")
    Path("edited_unused.py").write_text("")
    Path("edited.py").write_text("import edited_helper\nfrom tests.odd_models import mlp\n")
    expected = outcome(train(model="edited:mlp", out="out"))
    Path("edited_unused.py").write_text("1")
    assert outcome(train(model="edited:mlp", out="out")) == expected
    Path("edited_helper.py").write_text("UNITS = 9\n")
    with pytest.raises(
        fal_flower.InputError, match=r"model=edited:mlp has been edited.*another out"
    ):
        train(model="edited:mlp", out="out")
    manifest = json.loads(Path("out/run.json").read_text())
    del manifest["sources"]  # as in format 1
    Path("out/run.json").write_text(json.dumps(manifest))
    assert len(rows(train(model="edited:mlp", out="out", rounds=4), "metrics.csv")) == 2


@pytest.mark.parametrize("x", [torch.tensor([[-0.5, 1.0]]), torch.tensor([[0.0, 255.0]])])
def test_the_public_parts_refuse_inputs_out_of_bounds(x):
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        fal_flower.Examples(x, torch.zeros(1))
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        fal_flower.PGD(0.01)(torch.sum, x, torch.Generator())

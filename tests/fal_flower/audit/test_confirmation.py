"""An audit's figures are the model's own, whatever the fast path makes of it."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import fal_flower
from clients.fast.rewrite import Rewritten
from tests.broken_kernels import break_kernels

WARNING = "The fast path failed a check"


@pytest.fixture(scope="module")
def cropped(digits):
    """Its `kernel_size` is not its weight's, and it has whole numbers for pairs."""
    torch.manual_seed(0)
    stem = nn.Conv2d(1, 8, 7)
    stem.weight, stem.stride, stem.padding = nn.Parameter(torch.randn(8, 1, 3, 3) / 3), 1, 1
    model = nn.Sequential(
        stem, nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 10)
    )
    optimiser, (x, y) = torch.optim.Adam(model.parameters(), 0.03), digits[:200]
    for _ in range(30):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model


@pytest.fixture(scope="module")
def audit(digits):
    data = tuple(digits[:48])
    return lambda model: fal_flower.audit_model(
        model, data, 0.08, quick=True, restarts=1, threads=1, device="cpu"
    )


@pytest.fixture(scope="module")
def in_torch(cropped, audit):
    hooked = copy.deepcopy(cropped)
    hooked.register_forward_hook(lambda *_: None)
    record = audit(hooked)
    assert 0 < record.robust_accuracy < record.clean_accuracy - 0.2
    return record.clean_accuracy, record.robust_accuracy


def test_edited_attributes_change_no_figure(cropped, audit, in_torch):
    record = audit(cropped)
    assert (record.clean_accuracy, record.robust_accuracy) == in_torch
    assert not any(WARNING in warning for warning in record.warnings)


def test_a_faulty_kernel_changes_no_figure(cropped, audit, in_torch, monkeypatch, capsys):
    break_kernels(monkeypatch, "input gradient")
    record = audit(cropped)
    assert (record.clean_accuracy, record.robust_accuracy) == in_torch
    assert capsys.readouterr().err.count("layer 0 (Conv2d), because its fast input gradient") == 1


@pytest.mark.parametrize("where", ["clean", "attacked"])
def test_a_view_that_passes_its_checks_is_still_confirmed(
    cropped, audit, in_torch, digits, monkeypatch, where
):
    clean, bind = digits[:48].x, Rewritten.bind

    def misleading(self):
        def classify(x):
            logits = bind(self)(x)
            is_clean = (x[:, None] == clean).flatten(2).all(2).any(1, keepdim=True)
            return torch.where(is_clean == (where == "clean"), -logits, logits)

        return classify

    monkeypatch.setattr(Rewritten, "bind", misleading)
    record = audit(cropped)
    assert record.clean_accuracy == in_torch[0]
    assert record.robust_accuracy == in_torch[1]
    assert sum("differ from its own on the audit's" in each for each in record.warnings) == 1


SETTINGS = """
import torch
from fal_flower.support.compute import reproducibly
b = torch.backends
parts = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.conv, b.mkldnn.rnn, b.mkldnn.matmul

def read(getter):
    try:
        return getter()
    except RuntimeError:
        return "refused"

def settings():
    older = torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32
    older += (lambda: b.cuda.matmul.allow_tf32,)
    return [*map(read, older), *(part.fp32_precision for part in (b, b.cudnn, *parts))]

for choice in [
    "",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('high')",
    "b.cuda.matmul.allow_tf32 = b.cudnn.allow_tf32 = False",
    "b.fp32_precision = 'tf32'",
    "b.mkldnn.conv.fp32_precision = 'bf16'",
    "b.cudnn.allow_tf32 = True; b.cudnn.conv.fp32_precision = 'ieee'",
]:
    exec(choice)
    before = settings()
    with reproducibly(1):
        assert settings()[:3] == ["highest", False, False], choice
        assert {part.fp32_precision for part in parts} == {"ieee"}, choice
    assert settings() == before, choice
"""


def test_the_callers_precision_is_left_as_it_was():
    subprocess.run([sys.executable, "-c", SETTINGS], check=True)

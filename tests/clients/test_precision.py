"""Under bf16, the first layer sees a perturbation as it is."""

import pytest
import torch
from torch import nn

from clients.attacks import PGD
from clients.examples import Batch
from clients.objectives import CrossEntropy
from clients.streams import Streams
from clients.training import Recipe, Trainer

RHO = 1 / 255


class Net(nn.Module):
    """Its first layer returns its input, after a normalisation that is exact in float32."""

    def __init__(self, first):
        super().__init__()
        self.first, self.head = first, nn.Linear(16, 3)
        nn.init.eye_(first.weight.view(len(first.weight), -1))

    def forward(self, x):
        seen = self.first(2 * x) / 2
        return torch.cat([self.head(seen.flatten(1)), seen.flatten(1)], dim=1)


class Watched(CrossEntropy):
    def __init__(self):
        vars(self)["errors"] = []

    def _watching(self, model):
        def classify(x):
            logits = model(x)
            self.errors.append(float((logits[:, 3:] - x.flatten(1)).detach().abs().max()))
            return logits[:, :3]

        return classify

    def inner(self, model, x, y):
        return super().inner(self._watching(model), x, y)

    def outer_and_logits(self, model, x, x_adv, y):
        return super().outer_and_logits(self._watching(model), x, x_adv, y)


@pytest.mark.parametrize("hooked", [False, True], ids=["traced", "as it is"])
@pytest.mark.parametrize(
    "first", [lambda: nn.Conv2d(1, 1, 1, bias=False), lambda: nn.Linear(4, 4, bias=False)]
)
def test_no_step_is_rounded_away(first, hooked):
    model, objective, kinds = Net(first()), Watched(), set()
    if hooked:
        model.head.register_forward_hook(lambda _, __, logits: kinds.add(logits.dtype))
    x, y = 0.5 + torch.rand(8, 1, 4, 4) / 2, torch.randint(3, (8,))
    Trainer(model, Recipe(PGD(RHO), objective, bf16=True), Streams(0), x).step(Batch(x, y))
    assert objective.errors == [0] * 11
    assert not hooked or torch.bfloat16 in kinds

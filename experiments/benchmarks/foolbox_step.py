"""The peers' attack and training step, which need only torch and foolbox."""

import torch
from foolbox.attacks import LinfPGD
from foolbox.models.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def attack(model: nn.Module, x: Tensor, y: Tensor, rho: float, steps: int = 10) -> Tensor:
    # `run` skips the extra forward pass with which calling the attack checks its success.
    wrapped = PyTorchModel(model.eval(), bounds=(0, 1), device=x.device)
    pgd = LinfPGD(rel_stepsize=1.25 if steps == 1 else 0.25, steps=steps)
    x_adv: Tensor = pgd.run(wrapped, x, y, epsilon=rho)
    return x_adv


def step(
    model: nn.Module, sgd: torch.optim.SGD, x: Tensor, y: Tensor, rho: float, steps: int = 10
) -> None:
    x_adv = attack(model, x, y, rho, steps) if steps else x
    sgd.zero_grad()
    cross_entropy(model.train()(x_adv), y).backward()
    sgd.step()

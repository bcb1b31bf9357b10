"""timm's networks, and their published weights."""

from contextlib import nullcontext
from types import ModuleType
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fal_flower.config.values import suggestion
from fal_flower.support.errors import InputError


class Normalised(nn.Module):
    """Takes inputs in [0, 1], normalises them as in `net`'s pretraining, and may enlarge them."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, mean: Tensor, std: Tensor, upsample: int = 1) -> None:
        super().__init__()
        self.register_buffer("mean", mean.view(-1, 1, 1), persistent=False)
        self.register_buffer("std", std.view(-1, 1, 1), persistent=False)
        self.net, self.upsample = net, upsample

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std
        if self.upsample > 1:
            x = interpolate(x, scale_factor=self.upsample, mode="bilinear")
        logits: Tensor = self.net(x)
        return logits


def timm_network(
    name: str,
    shape: tuple[int, ...],
    classes: int,
    *,
    pretrained: bool,
    download: bool,
    upsample: int = 1,
) -> nn.Module:
    """Build the network as its `pretrained` weights need it, and fetch those only on `download`.

    timm has one switch for both: with it, `fbnetc_100` gets another BatchNorm epsilon. The head is
    always new.
    """
    timm, channels = _timm(), shape[0]
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name}{suggestion(name, timm.list_models())}")
    try:
        facts = timm.get_pretrained_cfg(name)
        sides = tuple(side * upsample for side in shape[1:])
        size = {"img_size": sides} if facts and facts.fixed_input_size else {}
        with nullcontext() if download else patch("timm.models._builder.load_pretrained"):
            net = timm.create_model(
                name, pretrained, num_classes=classes, in_chans=channels, **size
            )
        if pretrained and facts.num_classes == classes:
            net.reset_classifier(classes)
    except Exception as error:  # the hub's client has error types of its own
        raise InputError(f"cannot {'load' if download else 'build'} timm:{name}: {error}") from None
    mean, std = (torch.tensor(net.pretrained_cfg[key]) for key in ("mean", "std"))
    if len(mean) != channels:
        mean, std = mean.mean(), std.mean()
    return Normalised(net, mean, std, upsample)


def _timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise InputError("timm is missing; install fal-flower with its `timm` extra") from None
    return timm

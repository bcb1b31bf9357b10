"""The model that a config asks for."""

from collections.abc import Callable

import torch
from torch import nn

from clients.borrow import eval_mode, trainable
from clients.streams import Streams
from fal_flower.assembly import plugins
from fal_flower.config.schema import Config
from fal_flower.data.images import Shape
from fal_flower.models import baselines, paper
from fal_flower.models.layers import Blueprint
from fal_flower.support.errors import InputError

MAX_PARAMETERS = 10**9

NETWORKS: dict[str, Callable[[Blueprint], nn.Module]] = {
    "small-cnn": paper.small_cnn,
    "shallow-cnn": paper.shallow_cnn,
    "two-layer": paper.TwoLayer,
    "nin": baselines.nin,
    "resnet18": baselines.resnet18,
}


def build_model(config: Config, shape: Shape, classes: int) -> nn.Module:
    """Return the run's initial model, the same on every machine."""
    with Streams(config.seed).as_global("initial weights"):
        if config.network in NETWORKS:
            blueprint = Blueprint(shape, classes, config.width, config.normalization)
            return NETWORKS[config.network](blueprint)
        model: nn.Module = plugins.make(config, "model", shape, classes, kind=nn.Module)
    return model


def build_checked_model(config: Config, shape: Shape, classes: int) -> nn.Module:
    """Build the model, having refused one that is too large or does not fit the data."""
    if config.network in NETWORKS:
        with torch.device("meta"):
            count = sum(p.numel() for p in build_model(config, shape, classes).parameters())
        if count > MAX_PARAMETERS:
            raise InputError(
                f"{config.network} would have {count:,} parameters, and the limit is "
                f"{MAX_PARAMETERS:,}; lower width (a multiplier, such as 0.5) or image-size"
            )
    model = build_model(config, shape, classes)
    try:
        with eval_mode(model), torch.no_grad(), Streams(config.seed).as_global("check"):
            found = tuple(model(torch.zeros(2, *shape)).shape)
    except (Exception, SystemExit) as error:  # a user's model can fail in any way
        raise InputError(f"{config.network} cannot take images of shape {shape}: {error}") from None
    if found != (2, classes):
        raise InputError(f"{config.network} gives logits of shape {found}, not {(2, classes)}")
    if not trainable(model):
        raise InputError(f"{config.network} has no trainable parameters")
    return model

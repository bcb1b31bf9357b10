"""The model that a config asks for."""

from collections.abc import Callable

import torch
from torch import nn

from clients.borrow import eval_mode, trainable
from clients.streams import Streams
from fal_flower.assembly import plugins
from fal_flower.config.schema import Config
from fal_flower.data.labelled import Shape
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
    "mlp": baselines.mlp,
}


def build_model(config: Config, shape: Shape, classes: int) -> nn.Module:
    """Return the run's initial model, the same on every machine."""
    with Streams(config.seed).as_global("initial weights"):
        if (name := config.network_for(shape)) in NETWORKS:
            if len(shape) == 1 and name not in ("mlp", "two-layer"):
                raise InputError(f"model={name} is for images; for a table, use model=mlp")
            blueprint = Blueprint(shape, classes, config.width, config.normalization)
            return NETWORKS[name](blueprint)
        model: nn.Module = plugins.make(config, "model", shape, classes, kind=nn.Module)
    return model


def build_checked_model(config: Config, shape: Shape, classes: int) -> nn.Module:
    """Build the model, having refused one that is too large or does not fit the data."""
    if (name := config.network_for(shape)) in NETWORKS:
        with torch.device("meta"):
            count = sum(p.numel() for p in build_model(config, shape, classes).parameters())
        if count > MAX_PARAMETERS:
            raise InputError(
                f"{name} would have {count:,} parameters, and the limit is "
                f"{MAX_PARAMETERS:,}; lower width (a multiplier, such as 0.5) or image-size"
            )
    model = build_model(config, shape, classes)
    try:
        with eval_mode(model), torch.no_grad(), Streams(config.seed).as_global("check"):
            found = tuple(model(torch.zeros(2, *shape)).shape)
    except (Exception, SystemExit) as error:  # a user's model can fail in any way
        raise InputError(f"{name} cannot take inputs of shape {shape}: {error}") from None
    if found != (2, classes):
        raise InputError(f"{name} gives logits of shape {found}, not {(2, classes)}")
    if not trainable(model):
        raise InputError(f"{name} has no trainable parameters")
    return model

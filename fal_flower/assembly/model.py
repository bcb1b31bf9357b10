"""The network that a config asks for. Its `init` weights are the server's business."""

from collections.abc import Callable
from fnmatch import fnmatchcase

import torch
from torch import nn

from clients.model_state import clone, eval_mode
from clients.streams import Streams
from fal_flower import plugins
from fal_flower.config.schema import Config
from fal_flower.config.values import TIMM
from fal_flower.data.examples import Shape
from fal_flower.models import baselines, paper
from fal_flower.models.layers import Blueprint
from fal_flower.models.timm_models import Normalised, timm_network
from fal_flower.plugins import objects
from fal_flower.support.errors import InputError
from fal_flower.support.wording import joined

MAX_PARAMETERS = 10**9

NETWORKS: dict[str, Callable[[Blueprint], nn.Module]] = {
    "small-cnn": paper.small_cnn,
    "shallow-cnn": paper.shallow_cnn,
    "two-layer": paper.TwoLayer,
    "nin": baselines.nin,
    "resnet18": baselines.resnet18,
    "mlp": baselines.mlp,
    "laptop-cnn": baselines.laptop_cnn,
    "mnist-cnn": baselines.mnist_cnn,
}


def build_model(
    config: Config, shape: Shape, classes: int, *, pretrained: bool = False, download: bool = False
) -> nn.Module:
    """Return the network in training mode, with the same weights on every machine.

    `pretrained` is the task's. With `download` too, the weights are the published ones.
    """
    with Streams(config.seed).as_global("initial weights"):
        model = _network(config, shape, classes, pretrained, download)
        model.train()
        if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
            with eval_mode(model), torch.no_grad():
                model(torch.zeros(2, *shape))
    _freeze(model, config.listed("freeze"))
    return model


def check_size(config: Config, shape: Shape, classes: int) -> None:
    if (name := config.network_for(shape)) in NETWORKS:
        with torch.device("meta"):
            count = sum(p.numel() for p in build_model(config, shape, classes).parameters())
        if count > MAX_PARAMETERS:
            raise InputError(
                f"{name} would have {count:,} parameters, and the limit is "
                f"{MAX_PARAMETERS:,}; lower width (a multiplier, such as 0.5) or image-size"
            )


def own_copy(module: nn.Module) -> nn.Module:
    """Copy a caller's module to the CPU, without the wrappers that only say how to run it."""
    module = getattr(module, "_orig_mod", module)  # torch.compile's
    return clone(module.module if isinstance(module, nn.DataParallel) else module).cpu()


def head_of(model: nn.Module) -> nn.Module:
    """Return the last layer that has parameters."""
    if isinstance(model, Normalised):
        found = model.net.get_classifier()  # type: ignore[operator]
        model = found if isinstance(found, nn.Module) else model
    return [layer for layer in model.modules() if list(layer.parameters(recurse=False))][-1]


def inner_prefix(model: nn.Module) -> str:
    """Return what our wrapper puts before the names that a network's authors gave it."""
    return "net." if isinstance(model, Normalised) else ""


def _network(
    config: Config, shape: Shape, classes: int, pretrained: bool, download: bool
) -> nn.Module:
    name = config.network_for(shape)
    ours = name in NETWORKS or name.startswith(TIMM)
    if ours and len(shape) == 1 and name not in ("mlp", "two-layer"):
        raise InputError(f"model={name} is for images; for a table, use model=mlp")
    if name in NETWORKS:
        return NETWORKS[name](Blueprint(shape, classes, config.width, config.normalization))
    if name.startswith(TIMM):
        return timm_network(
            name.removeprefix(TIMM), shape, classes, pretrained=pretrained, download=download
        )
    if isinstance(given := objects.HELD.get(name), nn.Module):
        return clone(given)
    model: nn.Module = plugins.make(config, "model", shape, classes, kind=nn.Module)
    return own_copy(model) if given else model  # `lambda: net` returns the caller's own


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    prefix, weights = inner_prefix(model), dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if pattern.lower() == "all-but-head":
            head = set(head_of(model).parameters())
            chosen = [weight for weight in weights.values() if weight not in head]
        else:
            forms = [f"{start}{pattern}{end}" for start in ("", prefix) for end in ("", ".*")]
            chosen = [w for n, w in weights.items() if any(fnmatchcase(n, f) for f in forms)]
        if not chosen:
            parts = dict.fromkeys(name.removeprefix(prefix).partition(".")[0] for name in weights)
            raise InputError(
                f"freeze={pattern} matches no parameter; the model's parts are {joined([*parts])}"
            )
        for weight in chosen:
            weight.requires_grad_(False)

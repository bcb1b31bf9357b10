"""The server's parts that a config's keys name."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from clients.corrections import Correction
from clients.model_state import aliases, named_trainable
from clients.sgd import Optimiser
from fal_flower import plugins
from fal_flower.assembly.recipe import build_correction, build_recipe
from fal_flower.config.schema import Config
from fal_flower.support.errors import InputError
from strategies import aggregators, optimizers, weighting
from strategies.arrays import Arrays
from strategies.fedavg import SlackFedAvg, VanillaFedAvg, WeightedFedAvg
from strategies.sampling import participant_count
from strategies.step import ServerState

_WEIGHTINGS = {
    "fedavg": weighting.by_examples,
    "drift": weighting.by_drift,
    "inverse-drift": weighting.by_inverse_drift,
}


def build_strategy(config: Config, model: nn.Module, *, quorum: float) -> WeightedFedAvg:
    """Return the strategy, in its state before round 1, with the whole model."""
    options = {"fraction": config.fraction, "quorum": quorum, "min_nodes": 1, "seed": config.seed}
    strategy = _weighted(config, **options)
    correction = build_correction(config)
    strategy.step = replace(
        strategy.step,
        aggregator=_aggregator(config),
        optimizer=_optimizer(config),
        clip_norm=config.clip_norm,
        correct=None if config.correction == "none" else correction.at_server,
        parameters=list(named_trainable(model)),
        aliases=aliases(model),
        population=config.clients,
    )
    strategy.state = ServerState(
        {name: tensor.numpy() for name, tensor in model.state_dict().items()},
        mean_state={} if config.correction == "none" else _initial_state(config, correction, model),
    )
    kinds = ("clean-accuracy", "robust-accuracy", "robust-loss")
    strategy.required_scores = [f"train-{kind}" for kind in kinds]  # a tiny site has no other split
    return strategy


def check_method(config: Config, model: nn.Module, classes: int) -> list[str]:
    """Make every part once, so that a broken one fails before round 1. Return any warnings."""
    if not named_trainable(model):
        raise InputError(f"model={config.network} has no trainable parameters")
    Optimiser(model, build_recipe(config, 1, torch.ones(classes)).sgd)
    build_strategy(config, model, quorum=1)
    count = participant_count(config.clients, config.fraction)
    suspects, warnings = aggregators.suspects(count, config.trim_share), []
    if config.aggregator == "krum" and count < 2 * suspects + 3:
        raise InputError(
            f"aggregator=krum needs {2 * suspects + 3} clients a round to withstand {suspects}, "
            f"and has {count}; add clients, lower trim-share, or use aggregator=median"
        )
    if config.aggregator == "trimmed-mean" and not suspects:
        warnings.append(
            f"trim-share={config.trim_share:g} of {count} clients a round trims none, so this is "
            f"the plain mean; raise it, or use aggregator=median"
        )
    if config.correction != "none" and (config.aggregator != "mean" or config.clip_norm):
        warnings.append(
            f"the states of correction={config.correction} are averaged as they are sent, so "
            f"neither the aggregator nor clip-norm guards against a site that lies in its own"
        )
    return warnings


def _weighted(config: Config, **options: float) -> WeightedFedAvg:
    if config.strategy == "vfal" or not config.weighs:
        return VanillaFedAvg(**options)
    if config.strategy == "sfal":
        return SlackFedAvg(config.alpha, config.favoured_share, **options)
    rule = _WEIGHTINGS.get(config.strategy) or plugins.make(config, "strategy", kind=Callable)
    return WeightedFedAvg(rule, **options)  # type: ignore[arg-type]


def _aggregator(config: Config) -> aggregators.Aggregator:
    match config.aggregator:
        case "mean":
            return aggregators.mean
        case "median":
            return aggregators.median
        case "trimmed-mean":
            return aggregators.TrimmedMean(config.trim_share)
        case "krum":
            return aggregators.Krum(config.trim_share)
    aggregator: aggregators.Aggregator = plugins.make(config, "aggregator", kind=Callable)
    return aggregator


def _optimizer(config: Config) -> optimizers.ServerOptimizer | None:
    match config.server_optimizer:
        case "momentum":
            return optimizers.Momentum(config.server_rate, config.server_momentum)
        case "adam":
            return optimizers.Adam(config.server_rate, config.server_momentum)
    return None


def _initial_state(config: Config, correction: Correction, model: nn.Module) -> Arrays:
    try:
        with torch.no_grad():
            state = correction.initial_state(named_trainable(model))
        arrays = {name: tensor.detach().numpy().copy() for name, tensor in state.items()}
        if not all(isinstance(name, str) and a.dtype.kind == "f" for name, a in arrays.items()):
            raise TypeError("it returned something else")
    except Exception as error:  # a user's code can fail in any way
        raise InputError(
            f"correction={config.correction}: initial_state must return a dict of float tensors, "
            f"by name ({type(error).__name__}: {error})"
        ) from error
    return arrays

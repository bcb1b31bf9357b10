"""The client's parts that a config's keys name."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from clients.attacks import PGD, Attack, NoisyFGSM, Start
from clients.augment import Augment
from clients.corrections import Correction, Scaffold
from clients.objectives import (
    BalancedSoftmax,
    CalFat,
    CrossEntropy,
    Mart,
    MinMax,
    Objective,
    Trades,
    as_objective,
)
from clients.regularisers import AdversarialPenalty, Penalty, Proximal
from clients.sgd import LocalSGD, TorchOptimizer
from clients.smoothing import (
    AdversarialWeightPerturbation,
    RandomizedSmoothing,
    Smoothing,
    SurrogateSmoothing,
)
from clients.training import Recipe
from fal_flower import plugins
from fal_flower.config.schema import Config


def build_recipe(config: Config, round_number: int, class_counts: Tensor) -> Recipe:
    objective = _objective(config, class_counts)
    rho = config.radius * rho_share(config.rho_warmup, round_number)
    penalties: list[Penalty] = []
    if config.proximal_mu:
        penalties.append(Proximal(config.proximal_mu))
    if config.adversarial_penalty:
        penalties.append(AdversarialPenalty(config.adversarial_penalty))
    crop, flip = "crop" in config.augment, "flip" in config.augment
    return Recipe(
        attack=_attack(config, rho, objective.start),
        objective=objective,
        smoothing=_smoothing(config),
        sgd=_sgd(config, round_number),
        penalties=penalties,
        augment=Augment(crop=crop, flip=flip) if crop or flip else None,
        bf16=config.precision == "bf16",
        measure_drift=config.strategy not in ("vfal", "sfal", "fedavg"),
        clean_weight=config.clean_weight,
        correction=build_correction(config),
    )


def build_eval_attack(config: Config) -> PGD:
    steps, size = config.eval_attack_steps, config.eval_attack_step_size
    return PGD(config.radius, config.norm, steps, size, trusted=True)


def build_correction(config: Config) -> Correction:
    match config.correction:
        case "none":
            return Correction()
        case "scaffold":
            return Scaffold()
    correction: Correction = plugins.make(config, "correction", kind=Correction)
    return correction


def _attack(config: Config, rho: float, start: Start) -> Attack:
    match config.attack:
        case "pgd":
            return PGD(rho, config.norm, config.attack_steps, config.step_size, start, trusted=True)
        case "fast":
            return PGD(rho, config.norm, 1, config.step_size, "uniform", trusted=True)
        case "fast-unclipped":
            return PGD(rho, config.norm, 1, config.step_size, "unclipped", trusted=True)
        case "n-fgsm":
            return NoisyFGSM(rho, config.step_size)
        case "none":
            return PGD(0)
    attack: Attack = plugins.make(config, "attack", rho, config.norm, kind=Callable)
    return attack


def _objective(config: Config, class_counts: Tensor) -> Objective:
    match config.objective:
        case "ce":
            return CrossEntropy()
        case "trades":
            return Trades(config.kl_weight)
        case "mart":
            return Mart(config.kl_weight)
        case "balanced":
            return BalancedSoftmax(class_counts)
        case "calfat":
            return CalFat(class_counts)
    return as_objective(plugins.make(config, "objective", class_counts, kind=MinMax))


def _smoothing(config: Config) -> Smoothing:
    match config.smoothing:
        case "ssa" | "opsa":
            return SurrogateSmoothing()
        case "rsa":
            return RandomizedSmoothing(config.gamma, config.noise_samples, config.shared_attack)
        case "awp":
            return AdversarialWeightPerturbation(config.awp_scale)
    step: Smoothing = plugins.make(config, "smoothing", kind=Callable)
    return step


def _sgd(config: Config, round_number: int) -> LocalSGD:
    return LocalSGD(
        epochs=config.local_epochs,
        batch_size=config.batch_size,
        lr=config.lr,
        momentum=config.momentum,
        weight_decay=config.weight_decay,
        steps=config.local_steps,
        schedule=partial(
            lr_share, config.lr_schedule, config.lr_warmup, config.rounds, round_number
        ),
        optimizer=None if config.optimizer == "sgd" else partial(_optimizer, config),
    )


def _optimizer(config: Config, weights: list[nn.Parameter], lr: float) -> TorchOptimizer:
    if config.optimizer == "adam":
        return torch.optim.Adam(weights, lr, weight_decay=config.weight_decay, foreach=True)
    optimizer: TorchOptimizer = plugins.make(
        config, "optimizer", weights, lr, kind=torch.optim.Optimizer
    )
    return optimizer


def lr_share(schedule: str, warmup: float, rounds: int, round_number: int, within: float) -> float:
    """Return the share of `lr` for a step that lies `within` its round, from 0 to 1.

    The warm-up and `linear` change at every step, and the others once a round. The schedule
    covers what the warm-up leaves of the run.

    >>> [lr_share("linear", 0.5, 2, t, within) for t in (1, 2) for within in (0.25, 0.75)]
    [0.25, 0.75, 0.75, 0.25]
    """
    rising, now = warmup * rounds, round_number - 1 + within
    if now < rising:
        return now / rising
    if schedule == "linear":
        return (rounds - now) / (rounds - rising)
    since = max(0, round_number - 1 - rising)
    progress = since / (rounds - rising)
    return {
        "constant": 1.0,
        "inverse": 1 / (1 + since),
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": 1.0 if progress < 0.5 else 0.1 if progress < 0.75 else 0.01,
    }[schedule]


def rho_share(warmup: int, round_number: int) -> float:
    """Return the share of `rho` that a round trains with.

    >>> [rho_share(4, t) for t in (1, 4, 5)]
    [0.25, 1.0, 1.0]
    """
    return min(1.0, round_number / warmup) if warmup else 1.0

"""The parts that a config's keys name."""

from torch import Tensor

from clients.attacks import PGD
from clients.augment import Augment
from clients.objectives import CalFat, CrossEntropy, Mart, Objective, Trades
from clients.regularisers import AdversarialPenalty, Penalty, Proximal
from clients.sgd import LocalSGD
from clients.smoothing import (
    AdversarialWeightPerturbation,
    RandomizedSmoothing,
    Smoothing,
    SurrogateSmoothing,
)
from clients.training import Recipe
from fal_flower import plugins, schedules
from fal_flower.config.schema import Config
from fal_flower.errors import InputError
from strategies import weighting
from strategies.fedavg import SlackFedAvg, VanillaFedAvg, WeightedFedAvg

_WEIGHTINGS = {
    "fedavg": weighting.by_examples,
    "drift": weighting.by_drift,
    "inverse-drift": weighting.by_inverse_drift,
}


def build_recipe(config: Config, round_number: int, class_counts: Tensor) -> Recipe:
    objective = _objective(config, class_counts)
    rho = config.radius * schedules.rho_factor(config.rho_warmup, round_number)
    if config.attack == "fast":
        attack = PGD(rho, config.norm, steps=1, step_size=1.25)
    else:
        start = getattr(objective, "start", PGD.start)
        attack = PGD(rho, config.norm, config.attack_steps, start=start)
    lr = config.lr * schedules.lr_factor(config.lr_schedule, round_number, config.rounds)
    penalties: list[Penalty] = []
    if config.proximal_mu:
        penalties.append(Proximal(config.proximal_mu))
    if config.adversarial_penalty:
        penalties.append(AdversarialPenalty(config.adversarial_penalty))
    crop, flip = "crop" in config.augment, "flip" in config.augment
    return Recipe(
        attack,
        objective,
        _smoothing(config),
        LocalSGD(config.local_epochs, config.batch_size, lr, config.momentum, config.weight_decay),
        penalties,
        Augment(crop, flip) if crop or flip else None,
        bf16=config.precision == "bf16",
        measure_drift=config.strategy not in ("vfal", "sfal", "fedavg"),
    )


def build_strategy(config: Config) -> WeightedFedAvg:
    if config.strategy == "sfal":
        return SlackFedAvg(config.alpha, config.favoured_share)
    if config.strategy == "vfal":
        return VanillaFedAvg()
    rule = _WEIGHTINGS.get(config.strategy) or plugins.make(config, "strategy")
    if not callable(rule):
        raise InputError(f"strategy={config.strategy} must return a function of the reports")
    return WeightedFedAvg(rule)


def _objective(config: Config, class_counts: Tensor) -> Objective:
    match config.objective:
        case "ce":
            return CrossEntropy()
        case "trades":
            return Trades(config.kl_weight)
        case "mart":
            return Mart(config.kl_weight)
        case "calfat":
            return CalFat(class_counts)
    objective: Objective = plugins.make(config, "objective", class_counts)
    if not (hasattr(objective, "inner") and hasattr(objective, "outer")):
        raise InputError(f"objective={config.objective} must return an object with inner and outer")
    return objective


def _smoothing(config: Config) -> Smoothing:
    match config.smoothing:
        case "ssa" | "opsa":
            return SurrogateSmoothing()
        case "rsa":
            return RandomizedSmoothing(config.gamma, config.noise_samples, config.shared_attack)
        case "awp":
            return AdversarialWeightPerturbation(config.awp_scale)
    step: Smoothing = plugins.make(config, "smoothing")
    if not callable(step):
        raise InputError(f"smoothing={config.smoothing} must return a function")
    return step

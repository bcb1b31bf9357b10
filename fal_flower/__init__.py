"""Federated adversarial learning on Flower, Ray and PyTorch.

Names are imported on first use, so that `--help` and a config error need no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fal_flower import siblings

if TYPE_CHECKING:
    from clients.attacks import PGD as PGD
    from clients.augment import Augment as Augment
    from clients.client import AdversarialClient as AdversarialClient
    from clients.client import OPSAClient as OPSAClient
    from clients.client import RSAClient as RSAClient
    from clients.client import SSAClient as SSAClient
    from clients.examples import Examples as Examples
    from clients.objectives import CalFat as CalFat
    from clients.objectives import CrossEntropy as CrossEntropy
    from clients.objectives import Mart as Mart
    from clients.objectives import Trades as Trades
    from clients.regularisers import AdversarialPenalty as AdversarialPenalty
    from clients.regularisers import Proximal as Proximal
    from clients.sgd import LocalSGD as LocalSGD
    from clients.smoothing import AdversarialWeightPerturbation as AdversarialWeightPerturbation
    from clients.smoothing import RandomizedSmoothing as RandomizedSmoothing
    from clients.smoothing import SurrogateSmoothing as SurrogateSmoothing
    from clients.training import Recipe as Recipe
    from fal_flower.api import RunResult as RunResult
    from fal_flower.api import run as run
    from fal_flower.errors import InputError as InputError
    from fal_flower.errors import RunError as RunError
    from fal_flower.runs.loading import load_model as load_model
    from strategies.fedavg import SlackFedAvg as SlackFedAvg
    from strategies.fedavg import VanillaFedAvg as VanillaFedAvg
    from strategies.fedavg import WeightedFedAvg as WeightedFedAvg
    from strategies.weighting import Report as Report
    from strategies.weighting import slack_weights as slack_weights

__version__ = "0.1.0"

_EXPORTS = {
    "clients.attacks": ("PGD",),
    "clients.augment": ("Augment",),
    "clients.client": ("AdversarialClient", "OPSAClient", "RSAClient", "SSAClient"),
    "clients.examples": ("Examples",),
    "clients.objectives": ("CalFat", "CrossEntropy", "Mart", "Trades"),
    "clients.regularisers": ("AdversarialPenalty", "Proximal"),
    "clients.sgd": ("LocalSGD",),
    "clients.smoothing": (
        "AdversarialWeightPerturbation",
        "RandomizedSmoothing",
        "SurrogateSmoothing",
    ),
    "clients.training": ("Recipe",),
    "fal_flower.api": ("RunResult", "run"),
    "fal_flower.errors": ("InputError", "RunError"),
    "fal_flower.runs.loading": ("load_model",),
    "strategies.fedavg": ("SlackFedAvg", "VanillaFedAvg", "WeightedFedAvg"),
    "strategies.weighting": ("Report", "slack_weights"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fal_flower' has no attribute {name!r}")
    siblings.check()
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""The layers that `freeze` and `local-layers` choose."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fal_flower.config.schema import Config
from fal_flower.models.roles import Roles
from fal_flower.models.timm_models import Normalised
from fal_flower.support.errors import InputError
from fal_flower.support.wording import joined

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def head_of(model: nn.Module) -> nn.Module:
    """Return the last layer that has parameters."""
    if isinstance(model, Normalised):
        found = model.net.get_classifier()  # type: ignore[operator]
        model = found if isinstance(found, nn.Module) else model
    return [layer for layer in model.modules() if list(layer.parameters(recurse=False))][-1]


def inner_prefix(model: nn.Module) -> str:
    """Return what our wrapper puts before the names that a network's authors gave it."""
    return "net." if isinstance(model, Normalised) else ""


def freeze(model: nn.Module, patterns: list[str]) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if pattern.lower() == "all-but-head":
            chosen = set[Tensor](weights.values()) - set(head_of(model).parameters())
        else:
            chosen = _matching(model, weights, pattern)
        if not chosen:
            raise InputError(f"freeze={pattern} matches no parameter; {_parts(model)}")
        for weight in chosen:
            weight.requires_grad_(False)


def roles_of(model: nn.Module, config: Config, frozen: list[str]) -> Roles:
    """A frozen tensor is the same everywhere, and so is never local. A tied one has one role."""
    tensors, local = model.state_dict(keep_vars=True), set[Tensor]()
    for pattern in config.listed("local-layers"):
        if pattern.lower() == "norms":
            layers = [layer for layer in model.modules() if isinstance(layer, _NORMS)]
            chosen = {t for layer in layers for t in layer.state_dict(keep_vars=True).values()}
        elif pattern.lower() == "head":
            chosen = set(head_of(model).state_dict(keep_vars=True).values())
        else:
            chosen = _matching(model, tensors, pattern)
        if not chosen:
            raise InputError(
                f"local-layers={pattern} matches no layer that has weights; {_parts(model)}, "
                f"and norms and head name layers by their kind"
            )
        if not (chosen := chosen - {tensors[name] for name in frozen}):
            raise InputError(
                f"local-layers={pattern} names only frozen layers, which would stay the same at "
                f"every site; leave them out of freeze, or out of local-layers"
            )
        local |= chosen
    return Roles(frozen=frozen, local=[name for name, t in tensors.items() if t in local])


def _matching(model: nn.Module, tensors: Mapping[str, Tensor], pattern: str) -> set[Tensor]:
    forms = [f"{start}{pattern}{end}" for start in ("", inner_prefix(model)) for end in ("", ".*")]
    return {t for name, t in tensors.items() if any(fnmatchcase(name, form) for form in forms)}


def _parts(model: nn.Module) -> str:
    names = (name.removeprefix(inner_prefix(model)) for name, _ in model.named_parameters())
    return f"the model's parts are {joined([*dict.fromkeys(n.partition('.')[0] for n in names)])}"

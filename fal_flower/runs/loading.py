"""A trained model, from its run folder."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from fal_flower import plugins
from fal_flower.assembly.model import own_copy
from fal_flower.assembly.model_checks import build_checked_model
from fal_flower.config.values import OBJECT
from fal_flower.plugins import objects
from fal_flower.runs.checkpoint import WEIGHT_FILES
from fal_flower.runs.manifest import read_manifest
from fal_flower.support.errors import InputError

Architecture: TypeAlias = nn.Module | Callable[..., nn.Module]

_WHEN_KEPT = {
    "latest": "",
    "averaged": "; only a run with ema-decay keeps one",
    "best": "; only a run with validation-share keeps one, from round eval-every on",
}


def load_model(
    run_dir: str | Path,
    *,
    weights: str = "latest",
    trust: bool = False,
    model: Architecture | None = None,
) -> nn.Module:
    """Return a run's model, on the CPU and in eval mode. It takes a batch of inputs in [0, 1].

    `weights` is `latest`, `averaged` or `best`. Output i is class i of `classes` in `run.json`.
    A run whose model is a plug-in names code to import, and so needs `trust=True`. One whose model
    was an object needs it again as `model`: a module, which is copied, or a factory.
    """
    folder = Path(run_dir).expanduser()
    if weights not in WEIGHT_FILES:
        raise InputError(f"weights must be one of {', '.join(WEIGHT_FILES)}, not {weights!r}")
    manifest = read_manifest(folder)
    config, given = manifest.config, {}
    if model is not None:
        config = config.model_copy(update={"model": f"{OBJECT}given_{id(model):x}"})
        given = {config.model: own_copy(model) if isinstance(model, nn.Module) else model}
    elif config.model.startswith(OBJECT):
        raise InputError(
            "this run's model was a Python object, and a run folder holds only its weights. Give "
            "the architecture from Python: open_run(folder, model=Net)"
        )
    elif "model" in plugins.references(config) and not trust:
        raise InputError(
            f"this run's model is the plug-in {config.model}, and loading it runs that code with "
            f"the run's plugin-options. If you trust the run, pass --trust, or trust=True"
        )
    path = folder / WEIGHT_FILES[weights]
    if not path.exists():
        raise InputError(f"{folder} has no {path.name}{_WHEN_KEPT[weights]}")
    with objects.holding(given):
        network = build_checked_model(
            config, manifest.input.shape, len(manifest.classes), pretrained=manifest.pretrained
        )
    try:
        network.load_state_dict(load_file(path))
    except (SafetensorError, OSError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not this run's model: {error}") from None
    network.eval()
    return network

"""The files that show a checkpoint to people and programs: the models, and `run.json`."""

import json
from pathlib import Path

from fal_flower.config.schema import Config
from fal_flower.runs.checkpoint import WEIGHT_FILES, Checkpoint, encode
from fal_flower.runs.class_prior import noisy_offsets
from fal_flower.runs.manifest import Manifest
from fal_flower.support import files
from strategies.arrays import Arrays


def write_models(folder: Path, manifest: Manifest, state: Checkpoint, constants: Arrays) -> None:
    """In place of the local tensors, a file names the stores' versions that hold them.

    While the run goes on it also lacks the frozen ones, and names the checksum of the constants.
    """
    frozen = {name: constants[name] for name in manifest.frozen}
    models = {"latest": (state.model, state.versions)}
    if state.averaged:
        models["averaged"] = state.averaged, state.versions
    if state.best_round is not None:
        models["best"] = state.best, state.best_versions
    for kind, (model, versions) in models.items():
        notes = {}
        if manifest.local:
            notes["stores"] = json.dumps([state.run, versions], sort_keys=True)
        if frozen and manifest.status == "running":
            notes["constants"] = state.constants
        else:
            model = {**model, **frozen}
        files.replace(folder / WEIGHT_FILES[kind], encode(model, notes or None))


def brought_up_to(state: Checkpoint, manifest: Manifest, config: Config) -> Manifest:
    norm, perturbs_all = state.weight_norm, config.smoothing == "rsa" and not config.local_layers
    offsets = noisy_offsets(config, manifest.sites, state.noisy_counts)
    model = config.network_for(manifest.input.shape)
    update = {
        "rounds_completed": state.round,
        "best_round": state.best_round,
        "collapsed": state.collapsed,
        "weight_norm": norm,
        "privacy": manifest.privacy and manifest.privacy.covering(config, state.charged),
        "logit_offsets": offsets or manifest.logit_offsets,
        "flops_per_example": state.flops_per_example,
        "gamma_over_weight_norm": config.gamma / norm if norm and perturbs_all else None,
        "resolved": config.resolved()
        | {"model": model, "alpha": state.alpha, "device": state.device},
    }
    return manifest.model_copy(update=update)

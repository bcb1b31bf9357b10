"""`checkpoint.safetensors`: all that resuming needs, under a checksum."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fal_flower.support.errors import InputError
from fal_flower.support.files import replace
from strategies.arrays import Arrays

CHECKPOINT = "checkpoint.safetensors"
WEIGHT_FILES = {
    "latest": "model.safetensors",
    "averaged": "averaged.safetensors",
    "best": "best.safetensors",
}

_GROUPS = ("model", "averaged", "best", "optimizer", "mean_state")


@dataclass(frozen=True)
class Checkpoint:
    """`run` identifies the keys and the data. Whatever is not kept is empty."""

    run: str
    model: Arrays
    averaged: Arrays = field(default_factory=dict)
    best: Arrays = field(default_factory=dict)
    optimizer: Arrays = field(default_factory=dict)
    mean_state: Arrays = field(default_factory=dict)
    client_states: dict[str, str] = field(default_factory=dict)
    """The hash of each client's file in `state/`."""
    round: int = 0
    elapsed_seconds: float = 0.0
    best_round: int | None = None
    best_score: float | None = None
    alpha: float | None = None
    device: str | None = None
    weight_norm: float | None = None
    collapsed: bool = False
    flops_per_example: float | None = None

    def write(self, folder: Path) -> None:
        facts = vars(self).copy()
        tensors = {
            f"{group}/{name}": array
            for group in _GROUPS
            for name, array in facts.pop(group).items()
        }
        facts["checksum"] = _checksum(facts, tensors)
        replace(folder / CHECKPOINT, encode(tensors, {"checkpoint": json.dumps(facts)}))

    def write_models(self, folder: Path) -> None:
        models = (self.model, self.averaged, self.best)
        for name, model in zip(WEIGHT_FILES.values(), models, strict=True):
            if model:
                replace(folder / name, encode(model))


def read_checkpoint(folder: Path) -> Checkpoint:
    path = folder / CHECKPOINT
    try:
        with safe_open(path, framework="numpy") as file:
            facts = json.loads(file.metadata()["checkpoint"])
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if facts.pop("checksum") != _checksum(facts, tensors):
            raise ValueError("its checksum does not match")
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged ({error}); restore it from a copy, or choose another out"
        ) from None
    groups: dict[str, Any] = {group: {} for group in _GROUPS}
    for key, array in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = array
    return Checkpoint(**groups, **facts)


def encode(tensors: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return save({name: np.asarray(array, order="C") for name, array in tensors.items()}, metadata)


def _checksum(facts: dict[str, Any], tensors: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()

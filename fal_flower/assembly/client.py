"""The client that a config makes of a shard."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from clients.attacks import PGD, confined
from clients.client import AdversarialClient
from clients.examples import Examples, LazyInputs
from clients.private.checks import require_private
from clients.private.mechanism import DPSGD
from clients.sgd import LocalSGD
from clients.training import Recipe
from fal_flower.assembly.model import model_for
from fal_flower.assembly.recipe import build_eval_attack, build_recipe
from fal_flower.config.schema import Config
from fal_flower.data.examples import Labelled, Splits
from fal_flower.data.holding_out import one_example_each
from fal_flower.data.inputs import Task
from fal_flower.data.mapped import Mapped
from fal_flower.data.splitting import take_validation
from fal_flower.support.compute import pick_device
from fal_flower.support.errors import InputError, RunError


class Noise(NamedTuple):
    """What a private client trains with."""

    mechanism: DPSGD
    class_counts: Sequence[float] = ()
    """With noise, if the objective reads them."""
    figures: tuple[str, ...] = ()
    """Those that it has been charged for, and so may report."""


def build_client(
    config: Config,
    shard: Splits,
    task: Task,
    client: int,
    round_number: int | None,
    model: nn.Module | None = None,
    noise: Noise | None = None,
    poison: Callable[[Examples], Examples] | None = None,
) -> AdversarialClient:
    """Without a round the client only scores, and none of the training parts is made."""
    shard = task.relabelled(shard)
    if unknown := set(shard.classes) - set(task.labels):
        raise InputError(f"its data has changed, and now has the label {min(unknown)}")
    device, movable = pick_device(config.device), task.input.movable
    kept, held_out = take_validation(shard, config, client)
    test, people = shard.test, None
    if config.private and kept.groups is not None:
        people = torch.from_numpy(kept.people()[0])
    if config.private and round_number is None:  # nothing is charged, so no example may be read
        people = None
        if config.noises_scores:
            test = one_example_each(test, shard.about.secret)
            held_out = held_out and one_example_each(held_out, shard.about.secret)
        kept = replace(
            kept[:1], inputs=np.zeros_like(kept.inputs[:1]), labels=np.array(task.labels[:1])
        )
    train = to_examples(kept, task)
    if poison:
        train = poison(train)
    model = model_for(config, task) if model is None else model
    if next(model.parameters()).device != device:
        model.to(device)
    recipe = Recipe(PGD(0), sgd=LocalSGD(batch_size=config.batch_size))
    if round_number is not None:
        counts = train.labels.bincount(minlength=len(task.labels))
        if config.private:
            if noise is None:
                raise RunError("a private run never trains without noise")
            counts = torch.tensor(noise.class_counts or [1.0] * len(task.labels)).clamp(min=0)
        recipe = build_recipe(config, round_number, counts.to(device), movable)
    elif config.private:
        noise = Noise(DPSGD(1, 1, os.urandom(32)))  # so that it scores no training example
        require_private(model, task.input.shape, recipe)  # or one example could move others' scores
    return AdversarialClient(
        model,
        replace(recipe, attack=confined(recipe.attack, movable, device)),
        train,
        to_examples(test, task) if test else None,
        validation=to_examples(held_out, task) if held_out else None,
        client=client,
        seed=config.seed,
        eval_attack=confined(build_eval_attack(config), movable, device),
        eval_train_size=config.eval_train_size,
        privacy=noise.mechanism if noise else None,
        people=people,
    )


def to_examples(data: Labelled, task: Task) -> Examples:
    values = task.input.encode(data).values
    labels = torch.from_numpy(data.indices(task.labels))
    if isinstance(values, Mapped):
        return Examples(LazyInputs(values), labels)
    # A copy, since Ray's arrays are read-only and torch has no read-only tensors.
    return Examples(torch.from_numpy(np.array(values, order="C")), labels)

"""The client that a config makes of a shard."""

from dataclasses import replace

import torch

from clients.attacks import confined
from clients.client import AdversarialClient
from clients.examples import Examples
from fal_flower.assembly.model import build_model
from fal_flower.assembly.recipe import build_eval_attack, build_recipe
from fal_flower.config.schema import Config
from fal_flower.data.examples import Labelled, Splits
from fal_flower.data.inputs import Task
from fal_flower.data.shards import take_validation
from fal_flower.support.compute import pick_device
from fal_flower.support.errors import InputError


def build_client(
    config: Config, shard: Splits, task: Task, client: int, round_number: int
) -> AdversarialClient:
    shard = task.relabelled(shard)
    if unknown := set(shard.classes) - set(task.labels):
        raise InputError(f"its data has changed, and now has the label {min(unknown)}")
    device, movable = pick_device(config.device), task.input.movable
    kept, held_out = take_validation(shard, config, client)
    train = to_examples(kept, task)
    counts = train.labels.bincount(minlength=len(task.labels)).to(device)
    recipe = build_recipe(config, round_number, counts)
    model = build_model(config, task.input.shape, len(task.labels), pretrained=task.pretrained)
    return AdversarialClient(
        model.to(device),
        replace(recipe, attack=confined(recipe.attack, movable, device)),
        train,
        to_examples(shard.test, task) if shard.test else None,
        validation=to_examples(held_out, task) if held_out else None,
        client=client,
        seed=config.seed,
        eval_attack=confined(build_eval_attack(config), movable, device),
        eval_train_size=config.eval_train_size,
    )


def to_examples(data: Labelled, task: Task) -> Examples:
    # A copy, since Ray's arrays are read-only and torch has no read-only tensors.
    inputs = torch.tensor(task.input.encode(data).values)
    return Examples(inputs, torch.from_numpy(data.indices(task.labels)))

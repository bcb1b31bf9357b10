"""The client that a config makes of a shard."""

import torch

from clients.client import AdversarialClient
from clients.examples import Examples
from fal_flower.assembly.model import build_model
from fal_flower.assembly.recipe import build_eval_attack, build_recipe
from fal_flower.config.schema import Config
from fal_flower.data.images import Images, Splits
from fal_flower.data.shards import take_validation
from fal_flower.support.compute import pick_device
from fal_flower.support.errors import InputError


def build_client(
    config: Config, shard: Splits, classes: list[str], client: int, round_number: int
) -> AdversarialClient:
    if unknown := set(shard.classes) - set(classes):
        raise InputError(f"its data has changed, and now has the label {min(unknown)}")
    device = pick_device(config.device)
    kept, held_out = take_validation(shard, config, client)
    train = to_examples(kept, classes)
    counts = train.labels.bincount(minlength=len(classes)).to(device)
    return AdversarialClient(
        build_model(config, shard.train.shape, len(classes)).to(device),
        build_recipe(config, round_number, counts),
        train,
        to_examples(shard.test, classes),
        validation=None if held_out is None else to_examples(held_out, classes),
        client=client,
        seed=config.seed,
        eval_attack=build_eval_attack(config),
    )


def to_examples(images: Images, classes: list[str]) -> Examples:
    # A copy, since Ray's arrays are read-only and torch has no read-only tensors.
    return Examples(torch.tensor(images.pixels), torch.from_numpy(images.indices(classes)))

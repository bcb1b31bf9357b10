"""A client's answer to a train or evaluate message."""

import time
from typing import cast

import torch
from flwr.app import ConfigRecord, Message

from clients.attacks import PGD
from clients.client import AdversarialClient
from clients.examples import Examples
from fal_flower.compute import pick_device, reproducibly
from fal_flower.config.schema import Config
from fal_flower.data.images import Images, Splits
from fal_flower.data.shards import take_validation
from fal_flower.errors import InputError
from fal_flower.models.build import build_model
from fal_flower.recipes import build_recipe


def work(message: Message, config: Config, shard: Splits, client: int) -> Message:
    instructions = message.content.config_records["config"]
    classes = cast("list[str]", instructions["classes"])
    round_number = cast("int", instructions["server-round"])
    start = time.perf_counter()
    with reproducibly(config.threads):
        worker = build_client(config, shard, classes, client, round_number)
        reply = worker.reply(message)
    device = next(worker.model.parameters()).device.type
    reply.content["site"] = ConfigRecord(
        {"fingerprint": shard.fingerprint, "device": device, "seconds": time.perf_counter() - start}
    )
    return reply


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
        eval_attack=PGD(config.radius, config.norm, config.eval_attack_steps),
    )


def to_examples(images: Images, classes: list[str]) -> Examples:
    # A copy, since Ray's arrays are read-only and torch has no read-only tensors.
    return Examples(torch.tensor(images.pixels), torch.from_numpy(images.indices(classes)))

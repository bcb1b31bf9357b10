"""The arithmetic that a config's training takes, which no machine's load can change."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from clients.examples import Batch
from clients.streams import Streams
from clients.training import Trainer
from fal_flower.assembly.model import build_model
from fal_flower.assembly.recipe import build_recipe
from fal_flower.config.schema import Config

CHANNELS, CLASSES = 3, 10


def training_flops(config: Config) -> float:
    """Count the operations of the convolutions and matrix products, on CIFAR-10.

    It takes one step, and scales that to the run. Evaluation is left out.
    """
    if not (config.train_size and config.image_size):
        raise ValueError("the count needs train-size and image-size, since it reads no data")
    shape = CHANNELS, config.image_size, config.image_size
    batch = Batch(torch.zeros(2, *shape), torch.arange(2))
    recipe = build_recipe(config, 1, torch.ones(CLASSES))
    trainer = Trainer(build_model(config, shape, CLASSES), recipe, Streams(config.seed), batch.x)
    with FlopCounterMode(display=False) as counter:
        trainer.step(batch)
    examples = config.train_size * (1 - config.validation_share) * config.fraction
    an_example: float = counter.get_total_flops() / len(batch.y)
    return an_example * examples * config.local_epochs * config.rounds

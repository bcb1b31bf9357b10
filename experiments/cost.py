"""The arithmetic that a study's config takes, worked out without its data."""

from fal_flower.assembly.cost import flops_per_example
from fal_flower.config.schema import Config

CHANNELS, CLASSES = 3, 10


def training_flops(config: Config) -> float:
    """Scale one step on CIFAR-10 to the run. Evaluation is left out."""
    if not (config.train_size and config.image_size):
        raise ValueError("the count needs train-size and image-size, since it reads no data")
    shape = CHANNELS, config.image_size, config.image_size
    examples = config.train_size * (1 - config.validation_share) * config.fraction
    return (
        flops_per_example(config, shape, CLASSES) * examples * config.local_epochs * config.rounds
    )

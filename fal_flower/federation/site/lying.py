"""A simulated site's part in a lie: a liar poisons its examples, and the others try its trigger."""

from torch import nn

from clients.examples import Examples
from clients.liars import Backdoor
from clients.streams import Streams
from fal_flower.assembly.attacker import build_attacker
from fal_flower.assembly.client import to_examples
from fal_flower.config.schema import Config
from fal_flower.data.examples import Splits
from fal_flower.data.inputs import Task
from fal_flower.support.errors import RunError


def poisoned(config: Config, task: Task, client: int, examples: Examples) -> Examples:
    """Return what the site trains on. A liar draws the same examples in every round."""
    if client not in config.liars or not config.part("attacker").poisons_data:
        return examples
    own, rng = examples[:], Streams(config.seed, client=client).generator("poison")
    x, y = build_attacker(config, task).poison(*own, rng)
    if x.shape[1:] != own.x.shape[1:] or not all(0 <= c < len(task.labels) for c in y.tolist()):
        raise RunError(
            f"an attacker's poison must return inputs of shape {task.input.shape}, and classes "
            f"from 0 to {len(task.labels) - 1}"
        )
    return Examples(x, y)


def backdoor_counts(
    config: Config, task: Task, shard: Splits, client: int, model: nn.Module
) -> list[int]:
    """Count the test examples that the trigger is tried on, and those that it turns."""
    attacker, test = build_attacker(config, task), task.relabelled(shard).test
    if not (isinstance(attacker, Backdoor) and test):
        return [0, 0]
    device = next(model.parameters()).device
    with Streams(config.seed, client=client, device=device).as_global("backdoor dropout"):
        return [*attacker.successes(model, to_examples(test, task), config.batch_size)]

"""How long a run will take, from a few timed steps."""

import heapq
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from clients.fast.batch import FEWEST
from clients.fast.freezer import Freezer
from fal_flower import plugins
from fal_flower.assembly.client import build_client, to_examples
from fal_flower.assembly.model_checks import build_checked_model
from fal_flower.assembly.strategy import build_strategy, check_method
from fal_flower.assembly.trial import needs_trial, try_model
from fal_flower.config.schema import Config
from fal_flower.data.examples import Splits
from fal_flower.data.facts import combine, facts_of
from fal_flower.data.shards import with_clients
from fal_flower.launch.placement import Placement
from fal_flower.runs.initial_weights import load_init, with_origin
from fal_flower.support.compute import device_warnings, pick_device, reproducibly
from fal_flower.support.cores import usable_cores
from strategies.sampling import participants

START_SECONDS = {"ray": 14.0, "inline": 5.0}  # mostly imports; measured on two 2.5 GHz cores
_SAMPLE_SECONDS = 1.0
_SAMPLED_ROUNDS = 20


def rehearse(config: Config, shards: list[Splits]) -> list[str]:
    """Make the checks that a run makes before round 1, and return their warnings."""
    config, task = with_clients(config, shards), combine(facts_of(shards), config)
    task = with_origin(task, config)
    with reproducibly(config.threads):
        model = build_checked_model(
            config, task.input.shape, len(task.labels), pretrained=task.pretrained
        )
        warnings = load_init(model, config, task) + check_method(config, model, len(task.labels))
        if needs_trial(config):
            weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
            largest = max(shards, key=lambda shard: len(shard.train))
            warnings += try_model(config, largest, task, weights).warnings
    return device_warnings(config.device) + warnings


def fast_path(config: Config, shards: list[Splits]) -> str:
    """Say which of the model's layers the CPU's kernels run."""
    config, task = with_clients(config, shards), combine(facts_of(shards), config)
    if pick_device(config.device).type != "cpu" or config.precision != "fp32":
        return "torch runs every layer in training; the kernels are for float32 on a CPU"
    if config.batch_size < FEWEST:
        return f"torch runs every layer in training; the kernels need a batch-size of {FEWEST}"
    model = build_checked_model(config, task.input.shape, len(task.labels))
    sample = to_examples(shards[0].train[np.zeros(2, int)], task)[:].x
    with reproducibly(config.threads):
        return Freezer(model, sample).describe()


def estimate_seconds(config: Config, shards: list[Splits], placement: Placement) -> float:
    """Time the largest client on a few batches, and deal the clients out to the workers.

    Start-up is not included. A cluster's nodes are taken to be like this machine.
    """
    config, task = with_clients(config, shards), combine(facts_of(shards), config)
    here = Placement(workers=placement.workers) if placement.ray_address else placement
    workers = here.allocate_here(config).workers
    cores = speed_up(workers, config, placement)
    largest = max(shards, key=lambda shard: len(shard.train))
    model = build_checked_model(config, task.input.shape, len(task.labels))
    initial = build_strategy(config, model, quorum=1).state.mean_state
    batch = max(2, min(config.batch_size, len(largest.train)))
    scored = min(2 * batch, len(largest.train))
    keys = dict.fromkeys(("validation_share", "local_steps", "eval_train_size"), 0)
    keys |= {"local_epochs": 1, "batch_size": batch}

    def seconds(work: str, examples: int) -> float:
        rows = np.arange(examples) % len(largest.train)
        sample = Splits(largest.train[rows], largest.train[rows])

        def call() -> Any:
            client = build_client(config.model_copy(update=keys), sample, task, 0, 1)
            client.take_states(initial, initial)
            return getattr(client, work)(client.get_parameters({}), {"server-round": 1})

        return _mean_seconds(call)

    with reproducibly(config.threads), plugins.blaming(config):
        seconds("fit", 2)  # the first call loads kernels
        tiny, one, three = (seconds("fit", count) for count in (2, batch, 3 * batch))
        scoring = seconds("evaluate", scored)
    message = min(max(0, one - (three - one) / 2), tiny)
    step_seconds = [tiny - message, (three - message) / 3]

    def training(examples: int) -> float:
        """A small batch costs far more than its share, so count the steps."""
        full, rest = divmod(round(examples * (1 - config.validation_share)), batch)
        last = float(np.interp(rest, [2, batch], step_seconds)) if rest else 0
        epochs = config.local_steps / (full + bool(rest) or 1) or config.local_epochs
        return message + epochs * (full * step_seconds[1] + last)

    per_scored = (scoring - message) / (2 * scored)
    train = [training(len(shard.train)) for shard in shards]
    score = [message + per_scored * _scored(config, shard) for shard in shards]

    draws = (
        participants(config.clients, config.fraction, seed=config.seed, server_round=number + 1)
        for number in range(_SAMPLED_ROUNDS)
    )
    a_round = statistics.mean(_makespan([train[c] for c in draw], workers, cores) for draw in draws)
    evaluations = math.ceil(config.rounds / config.eval_every)
    return config.rounds * a_round + evaluations * _makespan(score, workers, cores)


def speed_up(processes: int, config: Config, placement: Placement) -> int:
    """Return how many processes' worth of work is done at once, since too many share the cores."""
    if placement.ray_address or pick_device(config.device).type != "cpu":
        return processes
    return min(processes, max(1, usable_cores() // config.threads))


def _scored(config: Config, shard: Splits) -> float:
    held_out = len(shard.train) * config.validation_share
    kept = len(shard.train) - held_out
    return min(kept, config.eval_train_size or kept) + held_out + len(shard.test)


def _mean_seconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < _SAMPLE_SECONDS and len(times) < 7:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.mean(times)


def _makespan(costs: list[float], workers: int, cores: int) -> float:
    """Return when the last worker ends, if each takes the largest job left.

    >>> _makespan([3, 2, 2], workers=2, cores=2)
    4.0
    >>> _makespan([3, 2, 2], workers=3, cores=2)
    3.5
    """
    loads = [0.0] * workers
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(*loads, sum(costs) / cores)

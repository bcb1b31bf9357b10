"""A round under `privacy=site`: DP-FedAvg (McMahan et al. 2018)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from flwr.app import MessageType

from clients.private.streams import SecretStreams
from fal_flower.config.privacy import noise_secret
from fal_flower.config.schema import Config
from strategies.arrays import cast_like, difference
from strategies.replies import read_arrays, to_record
from strategies.rounds import Exchange, Hold, instructions
from strategies.step import ServerState, ServerStep, Update
from strategies.tally import Failure, tally
from strategies.weighting import Report


def private_round(
    config: Config,
    noise: float,
    step: ServerStep,
    state: ServerState,
    number: int,
    clients: Sequence[int],
    exchange: Exchange,
    hold: Hold,
) -> tuple[ServerState, dict[int, Failure]]:
    """Sample in secret, clip each update, add noise to the sum, and divide by the expected count.

    Only the parameters move. A client that fails counts as an update of zero.
    """
    streams = SecretStreams(secret=noise_secret(config), round=number)
    drawn = set(streams.poisson("clients", len(clients), config.fraction).tolist())
    start, content = state.model, instructions(to_record(state.model), number)
    replies = exchange(MessageType.TRAIN, ((c, content) for c in clients if c in drawn))
    updates = tally(replies, lambda _, reply: hold(read_arrays(reply, "arrays", start)))
    totals = {name: np.zeros(start[name].shape) for name in step.parameters}
    for model in updates.sound.values():
        change = {name: difference(model[name], start[name]) for name in totals}
        norm = math.sqrt(math.fsum(np.square(each).sum() for each in change.values()))
        for name, each in change.items():
            totals[name] += each * (config.dp_clip / max(norm, config.dp_clip))
    moved, expected = dict(start), config.fraction * len(clients)
    for name, total in totals.items():
        noised = streams.noised("noise", torch.from_numpy(total), noise * config.dp_clip).numpy()
        moved[name] = cast_like(start[name] + noised / expected, start[name])
    # To the server's optimiser, the noised mean is the only update.
    return step(state, [Update(Report(0, 1, math.nan), moved, {})], number)[0], updates.failures

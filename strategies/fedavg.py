"""`SlackFedAvg` and its siblings, on Flower's Message API."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from strategies.arrays import Arrays
from strategies.replies import read_arrays, read_report, read_scores, to_arrays, to_record
from strategies.sampling import participants
from strategies.step import ServerState, ServerStep, Update
from strategies.tally import Failure, Tally, by_client, described, tally
from strategies.weighting import Report, Slack, Weighting, equal, reads_loss

_log = logging.getLogger("flwr")


class Aggregate(NamedTuple):
    """A round's outcome. If every reply was rejected, `model` is the one the round began with."""

    model: Arrays
    reports: list[Report]
    weights: list[float]
    rejected: dict[int, Failure]


class ClientStates(NamedTuple):
    """The clients' states, which the server keeps for them. One that has none yet has `initial`.

    A client is sent its state with the model, so its number must be that of its node.
    """

    initial: Arrays
    kept: MutableMapping[int, Arrays]

    def of(self, client: int) -> Arrays:
        return self.kept.get(client, self.initial)


class WeightedFedAvg(Strategy):
    """Average the clients' models with the weights that `weighting` gives them.

    `start` waits up to `wait_timeout` seconds for `min_nodes` nodes, and trains a `fraction` of
    them each round. A round with sound replies from less than a `quorum` of those asked raises
    `RuntimeError`. Replies are sorted by their `client` metric, so their order never matters.

    The attributes are how fal-flower's own ServerApp adds its parts and resumes. `hold` is given
    each update on arrival, and returns a stand-in for it, which may lie on a disk.
    """

    def __init__(
        self,
        weighting: Weighting,
        *,
        fraction: float = 1.0,
        quorum: float = 1.0,
        min_nodes: int = 2,
        wait_timeout: float = 600,
        seed: int = 0,
    ) -> None:
        if not (0 < fraction <= 1 and 0 < quorum <= 1):
            raise ValueError("fraction and quorum must be in (0, 1]")
        self._fraction, self._quorum = fraction, quorum
        self._min_nodes, self._wait_timeout, self._seed = min_nodes, wait_timeout, seed
        self._asked = 0
        self.step = ServerStep(weighting)
        self.state = ServerState({})
        self.client_states: ClientStates | None = None
        self.required_scores: Sequence[str] = ()
        self.hold: Callable[[Arrays], Arrays] = dict
        self.trained = Aggregate({}, [], [], {})
        self.evaluated: Tally[dict[str, float]] = Tally({}, {})

    @property
    def weighting(self) -> Weighting:
        return self.step.weighting

    @weighting.setter
    def weighting(self, rule: Weighting) -> None:
        self.step = replace(self.step, weighting=rule)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.state = replace(self.state, model=to_arrays(arrays))
        nodes = self._nodes(grid)
        places = participants(
            len(nodes), self._fraction, seed=self._seed, server_round=server_round
        )
        drawn = set(map(sorted(nodes).__getitem__, places))
        nodes = [node for node in nodes if node in drawn]
        content = _instruction(arrays, server_round, config)
        if (states := self.client_states) is None:
            return self._address(content, nodes, MessageType.TRAIN)
        self._asked, content["mean-state"] = len(nodes), to_record(self.state.mean_state)
        # One at a time, since the states together may not fit in memory.
        return (
            Message(RecordDict({**content, "state": to_record(states.of(n))}), n, MessageType.TRAIN)
            for n in nodes
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        updates = tally(by_client(replies), partial(self._read_update, self.state.model))
        self._require_quorum(updates)
        self.state, self.trained = self._step(self.state, updates)
        metrics = MetricRecord({"weights": self.trained.weights})
        loss = float(np.mean([report.adversarial_loss for report in self.trained.reports]))
        if not np.isnan(loss):
            metrics["adversarial-loss"] = loss
        return to_record(self.state.model), metrics

    def combine(self, model: Arrays, replies: Mapping[int, RecordDict]) -> Aggregate:
        """Check each client's reply against the global `model`, and average the sound ones."""
        updates = tally(replies.items(), partial(self._read_update, model))
        if not updates.sound:
            return Aggregate(model, [], [], updates.failures)
        return self._step(ServerState(model), updates)[1]

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        content = _instruction(arrays, server_round, config)
        return self._address(content, self._nodes(grid), MessageType.EVALUATE)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return the unweighted mean of each score, over the clients that gave it, and the gaps."""
        scores = tally(by_client(replies), lambda _, c: read_scores(c, self.required_scores))
        if not scores.sound and _none_evaluates(scores.failures):
            _log.warning("The ClientApp has no evaluate function, so nothing is evaluated")
            return None
        self._require_quorum(scores)
        self.evaluated = scores
        return MetricRecord({**mean_scores(list(scores.sound.values()))})

    def summary(self) -> None:
        _log.info("\t└──> Weighting: %s, fraction: %s", self.weighting, self._fraction)

    def _read_update(self, start: Arrays, client: int, content: RecordDict) -> Update:
        model = read_arrays(content, "arrays", start)
        report = read_report(client, content, needs_loss=reads_loss(self.weighting))
        change = {}
        if states := self.client_states:
            before, after = states.of(client), read_arrays(content, "state", states.initial)
            change = {name: after[name] - before[name] for name in after}
            states.kept[client] = after
        return Update(report, self.hold(model), self.hold(change))

    def _step(self, state: ServerState, updates: Tally[Update]) -> tuple[ServerState, Aggregate]:
        sound = list(updates.sound.values())
        state, weights = self.step(state, sound)
        reports = [update.report for update in sound]
        return state, Aggregate(state.model, reports, weights.tolist(), updates.failures)

    def _nodes(self, grid: Grid) -> list[int]:
        deadline = time.monotonic() + self._wait_timeout
        while len(nodes := list(grid.get_node_ids())) < self._min_nodes:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {len(nodes)} of {self._min_nodes} nodes have connected")
            time.sleep(0.5)
        return nodes

    def _address(self, content: RecordDict, nodes: list[int], kind: str) -> list[Message]:
        self._asked = len(nodes)
        return [Message(content, node, kind) for node in nodes]

    def _require_quorum(self, replies: Tally[Any]) -> None:
        replies.require(self._quorum, self._asked)
        for failure in described(replies.failures):
            _log.warning("Left out %s", failure)


class SlackFedAvg(WeightedFedAvg):
    """SFAL: favour the clients with the lowest adversarial loss (Eqs. 8 and 9)."""

    def __init__(
        self, alpha: float | Literal["auto"] = 1 / 6, favoured_share: float = 0.2, **options: Any
    ) -> None:
        super().__init__(Slack(alpha, favoured_share), **options)


class VanillaFedAvg(WeightedFedAvg):
    """VFAL: the unweighted mean."""

    def __init__(self, **options: Any) -> None:
        super().__init__(equal, **options)


def mean_scores(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return unweighted means over clients, with their gaps (Eqs. 3 and 4)."""
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}
    for gap, larger, smaller in (
        ("robust-gap", "train-robust-accuracy", "test-robust-accuracy"),
        ("loss-gap", "test-robust-loss", "train-robust-loss"),
    ):
        if larger in means and smaller in means:
            means[gap] = means[larger] - means[smaller]
    return means | {"clients-evaluated": len(rows)}


def _instruction(arrays: ArrayRecord, server_round: int, config: ConfigRecord) -> RecordDict:
    return RecordDict(
        {"arrays": arrays, "config": ConfigRecord({**config, "server-round": server_round})}
    )


def _none_evaluates(failures: Mapping[int, Failure]) -> bool:
    reasons = described(failures)
    return bool(reasons) and all("No evaluate function registered" in text for text in reasons)

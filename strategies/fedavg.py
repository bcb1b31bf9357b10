"""`SlackFedAvg` and its siblings: the functions of `rounds`, on Flower's Message API."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from strategies import rounds
from strategies.arrays import Arrays
from strategies.replies import to_arrays, to_record
from strategies.rounds import Aggregate, Exchange, Hold, Rules
from strategies.step import ServerState, ServerStep, Update
from strategies.tally import Failure, Tally, by_client, described, tally
from strategies.weighting import Slack, Weighting, equal

_log = logging.getLogger("flwr")


class WeightedFedAvg(Strategy):
    """A Flower strategy that averages the clients' models with weights that you choose.

    `weighting` maps the clients' `Report`s to their weights. `start` waits up to `wait_timeout`
    seconds for `min_nodes` nodes, trains a `fraction` of them each round, and evaluates an
    `eval_fraction`. If the share of valid replies in a round is below `quorum`, it raises
    `RuntimeError`. Replies are sorted by their `client` metric, so their order never matters.
    `required_scores` names the metrics that an evaluation reply must have, and `step` holds the
    server's other parts, such as its aggregator.

    `train_round` and `evaluation_round` take the server's state, return a result, and change
    nothing. Flower's own methods take no state, so they keep it in `state`, and their latest
    results in `trained` and `evaluated`.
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
        eval_fraction: float = 1.0,
        step: ServerStep | None = None,
        required_scores: Sequence[str] = (),
    ) -> None:
        if not all(0 < share <= 1 for share in (fraction, eval_fraction, quorum)):
            raise ValueError("fraction, eval_fraction and quorum must be in (0, 1]")
        self._sampling = fraction, eval_fraction, quorum, seed
        self._min_nodes, self._wait_timeout, self._asked = min_nodes, wait_timeout, 0
        self.step = replace(step or ServerStep(weighting), weighting=weighting)
        self.required_scores = required_scores
        self.state = ServerState({})
        self.trained = Aggregate({}, [], [], {})
        self.evaluated: Tally[dict[str, float]] = Tally({}, {})

    @property
    def weighting(self) -> Weighting:
        return self.step.weighting

    @property
    def rules(self) -> Rules:
        return Rules(self.step, *self._sampling, self.required_scores)

    def train_round(
        self, state: ServerState, number: int, clients: Sequence[int], send: Exchange, hold: Hold
    ) -> tuple[ServerState, Aggregate]:
        return rounds.train_round(self.rules, state, number, clients, send, hold)

    def evaluation_round(
        self, model: Arrays, number: int, clients: Sequence[int], send: Exchange
    ) -> Tally[dict[str, float]]:
        return rounds.evaluation_round(self.rules, model, number, clients, send)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.state = replace(self.state, model=to_arrays(arrays))
        nodes = self.rules.trainers(self._nodes(grid), server_round)
        content = rounds.instructions(arrays, server_round, config)
        return self._address(content, nodes, MessageType.TRAIN)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        updates = tally(by_client(replies), self._read_update)
        self._require_quorum(updates)
        self.state, self.trained = rounds.aggregate(self.rules, self.state, server_round, updates)
        metrics = MetricRecord({"weights": self.trained.weights})
        loss = float(np.mean([report.adversarial_loss for report in self.trained.reports]))
        if not np.isnan(loss):
            metrics["adversarial-loss"] = loss
        return to_record(self.state.model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        content = rounds.instructions(arrays, server_round, config)
        return self._address(content, self.rules.scorers(self._nodes(grid)), MessageType.EVALUATE)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return the unweighted mean of each score, over the clients that gave it, and the gaps."""
        scores = rounds.read_all_scores(self.rules, by_client(replies))
        if not scores.sound and _none_evaluates(scores.failures):
            _log.warning("The ClientApp has no evaluate function, so nothing is evaluated")
            return None
        self._require_quorum(scores)
        self.evaluated = scores
        return MetricRecord({**rounds.mean_scores(list(scores.sound.values()))})

    def summary(self) -> None:
        _log.info("\t└──> Weighting: %s, fraction: %s", self.weighting, self.rules.fraction)

    def _read_update(self, client: int, reply: RecordDict) -> Update:
        return rounds.read_update(self.rules, self.state, client, reply, dict)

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
        replies.require(self.rules.quorum, self._asked)
        for failure in described(replies.failures):
            _log.warning("Left out %s", failure)


class SlackFedAvg(WeightedFedAvg):
    """A Flower strategy that favours the clients with the lowest adversarial loss.

    This is slack federated adversarial learning (SFAL, Eqs. 8 and 9). The `favoured_share` of
    clients with the lowest loss get weight 1 + `alpha`, and the rest 1 - `alpha`. `alpha="auto"`
    sets it from the losses. `options` go to `WeightedFedAvg`.
    """

    def __init__(
        self, alpha: float | Literal["auto"] = 1 / 6, favoured_share: float = 0.2, **options: Any
    ) -> None:
        super().__init__(Slack(alpha, favoured_share), **options)


class VanillaFedAvg(WeightedFedAvg):
    """A Flower strategy that takes the unweighted mean of the clients' models.

    This is vanilla federated adversarial learning (VFAL). `options` go to `WeightedFedAvg`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(equal, **options)


def _none_evaluates(failures: Mapping[int, Failure]) -> bool:
    reasons = described(failures)
    return bool(reasons) and all("No evaluate function registered" in text for text in reasons)

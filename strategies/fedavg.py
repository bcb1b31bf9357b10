"""`SlackFedAvg` and its siblings, on Flower's Message API."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from strategies.mean import State, weighted_mean
from strategies.replies import (
    BadReplyError,
    check_update,
    read_report,
    read_scores,
    to_record,
    to_state,
)
from strategies.sampling import participants, quorum_count
from strategies.weighting import Report, Slack, Weighting, equal

_log = logging.getLogger("flwr")


class Aggregate(NamedTuple):
    """A round's outcome. If every reply was rejected, `model` is the one the round began with."""

    model: State
    reports: list[Report]
    weights: list[float]
    rejected: dict[int, BadReplyError]


class WeightedFedAvg(Strategy):
    """Average the clients' models with the weights that `weighting` gives them.

    `start` waits up to `wait_timeout` seconds for `min_nodes` nodes, and trains a `fraction` of
    them each round. A round with sound replies from less than a `quorum` of those asked raises
    `RuntimeError`. Replies are sorted by their `client` metric, so their order never matters.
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
        self.weighting, self._fraction, self._quorum = weighting, fraction, quorum
        self._min_nodes, self._wait_timeout, self._seed = min_nodes, wait_timeout, seed
        self._model: State = {}
        self._asked = 0

    def combine(self, model: State, replies: Mapping[int, RecordDict]) -> Aggregate:
        """Check each client's reply against the global `model`, and average the sound ones."""
        reports, rejected = [], {}
        for client, content in sorted(replies.items()):
            try:
                check_update(content, model)
                reports.append(read_report(client, content))
            except BadReplyError as error:
                rejected[client] = error
        if not reports:
            return Aggregate(model, [], [], rejected)
        weights = self._weigh(reports)
        # Decoding each update a second time here keeps only one of them in memory at once.
        updates = (to_state(replies[report.client].array_records["arrays"]) for report in reports)
        mean = weighted_mean(updates, weights)
        return Aggregate({name: mean[name] for name in model}, reports, weights, rejected)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        nodes = self._nodes(grid)
        self._model = to_state(arrays)
        drawn = participants(len(nodes), self._fraction, seed=self._seed, server_round=server_round)
        content = instruction(arrays, server_round, config)
        return self._address(content, [nodes[i] for i in drawn], MessageType.TRAIN)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        contents, failures = _by_client(replies)
        result = self.combine(self._model, contents)
        failures += [f"client {client}: {error}" for client, error in result.rejected.items()]
        self._require_quorum(len(result.reports), failures)
        losses = [report.adversarial_loss for report in result.reports]
        metrics = MetricRecord({"adversarial-loss": float(np.mean(losses))})
        metrics["weights"] = result.weights
        return to_record(result.model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        content = instruction(arrays, server_round, config)
        return self._address(content, self._nodes(grid), MessageType.EVALUATE)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        contents, failures = _by_client(replies)
        scores, rejected = mean_scores(contents, ("train", "test"))
        failures += [f"client {client}: {error}" for client, error in rejected.items()]
        self._require_quorum(len(contents) - len(rejected), failures)
        return MetricRecord({**scores})

    def summary(self) -> None:
        _log.info("\t└──> Weighting: %s, fraction: %s", self.weighting, self._fraction)

    def _weigh(self, reports: Sequence[Report]) -> list[float]:
        weights = np.asarray(self.weighting(reports), dtype=np.float64)
        if weights.shape != (len(reports),) or (weights < 0).any() or not _is_one(weights.sum()):
            raise ValueError(
                f"a weighting rule must give its {len(reports)} clients weights of at least 0 "
                f"that sum to 1, but gave {weights.tolist()}"
            )
        return list(map(float, weights))

    def _nodes(self, grid: Grid) -> list[int]:
        deadline = time.monotonic() + self._wait_timeout
        while len(nodes := sorted(grid.get_node_ids())) < self._min_nodes:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {len(nodes)} of {self._min_nodes} nodes have connected")
            time.sleep(0.5)
        return nodes

    def _address(self, content: RecordDict, nodes: list[int], kind: str) -> list[Message]:
        self._asked = len(nodes)
        return [Message(content, node, kind) for node in nodes]

    def _require_quorum(self, sound: int, failures: list[str]) -> None:
        if sound < quorum_count(self._asked, self._quorum):
            summary = f"only {sound} of {self._asked} clients gave a sound reply"
            raise RuntimeError("; ".join([summary, *failures]))
        for failure in failures:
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


def instruction(arrays: ArrayRecord, server_round: int, config: ConfigRecord) -> RecordDict:
    """Return the content of a train or evaluate message."""
    return RecordDict(
        {"arrays": arrays, "config": ConfigRecord({**config, "server-round": server_round})}
    )


def mean_scores(
    replies: Mapping[int, RecordDict], splits: Sequence[str]
) -> tuple[dict[str, float], dict[int, BadReplyError]]:
    """Return unweighted means over clients with their gaps (Eqs. 3 and 4), and the rejections."""
    kinds = ("clean-accuracy", "robust-accuracy", "robust-loss")
    names = [f"{split}-{kind}" for split in splits for kind in kinds]
    rows, rejected = [], {}
    for client, content in sorted(replies.items()):
        try:
            rows.append(read_scores(content, names))
        except BadReplyError as error:
            rejected[client] = error
    if not rows:
        return {}, rejected
    means = {name: float(np.mean([row[name] for row in rows])) for name in names}
    means["robust-gap"] = means["train-robust-accuracy"] - means["test-robust-accuracy"]
    means["loss-gap"] = means["test-robust-loss"] - means["train-robust-loss"]
    means["clients-evaluated"] = len(rows)
    return means, rejected


def _is_one(total: float) -> bool:
    return bool(abs(total - 1) < 1e-6)


def _by_client(replies: Iterable[Message]) -> tuple[dict[int, RecordDict], list[str]]:
    """Key replies by their `client` metric or, lacking one, by their node."""
    contents: dict[int, RecordDict] = {}
    failures = []
    for reply in replies:
        node = reply.metadata.src_node_id
        if reply.has_error():
            failures.append(f"node {node}: {reply.error.reason}")
            continue
        claimed = reply.content.metric_records.get("metrics", MetricRecord()).get("client")
        client = claimed if isinstance(claimed, int) else node
        if client in contents:
            raise ValueError(f"two nodes call themselves client {client}; give each its own number")
        contents[client] = reply.content
    return contents, failures

"""The server's loop: train, aggregate, evaluate, commit."""

import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from flwr.app import ConfigRecord, MessageType, RecordDict

from fal_flower.config.schema import Config
from fal_flower.errors import InputError, RunError
from fal_flower.events import Emit, Event
from fal_flower.federation.description import BAD_INPUT
from fal_flower.federation.roster import Answers, Failure, Roster, site_record
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.runs.folder import RunFolder
from fal_flower.runs.tables import Row
from strategies.fedavg import Aggregate, WeightedFedAvg, instruction, mean_scores
from strategies.mean import State, weighted_mean
from strategies.replies import BadReplyError, NonFiniteError, to_record
from strategies.sampling import participants
from strategies.weighting import Slack

_COLLAPSED = 0.99


class Rounds:
    """`parameters` names the model's trainable tensors, whose norm is recorded beside gamma."""

    def __init__(
        self,
        config: Config,
        roster: Roster,
        strategy: WeightedFedAvg,
        folder: RunFolder,
        parameters: list[str],
        emit: Emit,
    ) -> None:
        self._config, self._roster, self._strategy = config, roster, strategy
        self._folder, self._parameters, self._emit = folder, parameters, emit
        self._origin = time.monotonic() - folder.checkpoint.elapsed_seconds
        self._warned = False

    def run(self) -> None:
        config, folder = self._config, self._folder
        while folder.checkpoint.round < config.rounds:
            state, client_rows = self._train(folder.checkpoint)
            self._commit(state, client_rows)
        if folder.last_evaluated != config.rounds:  # `rounds` was cut back to where the run stood
            self._commit(folder.checkpoint, [])

    def _commit(self, state: Checkpoint, client_rows: list[Row]) -> None:
        config, text = self._config, ""
        rows: list[Row] = []
        if config.evaluates(state.round):
            state, scores = self._evaluate(state)
            rows.append({"round": state.round, **scores, "elapsed_seconds": self._elapsed()})
            text = "robust test {test_robust_accuracy:.1%}, gap {robust_gap:.1%}".format(**scores)
        self._folder.commit(replace(state, elapsed_seconds=self._elapsed()), client_rows, rows)
        self._emit(Event("round", text, state.round, config.rounds))

    def _train(self, before: Checkpoint) -> tuple[Checkpoint, list[Row]]:
        config, number = self._config, before.round + 1
        asked = participants(config.clients, config.fraction, seed=config.seed, server_round=number)
        answers = self._ask(asked, MessageType.TRAIN, before.model, number)
        result = self._strategy.combine(before.model, answers.replies)
        failures = self._judge(number, "training", answers, result.rejected)
        averaged = result.model if config.ema_decay else {}
        if before.averaged:
            shares = config.ema_decay, 1 - config.ema_decay
            averaged = weighted_mean([before.averaged, result.model], shares)
        rule = self._strategy.weighting
        devices = {str(site_record(reply).get("device")) for reply in answers.replies.values()}
        squares = (np.square(result.model[name], dtype=float).sum() for name in self._parameters)
        after = replace(
            before,
            round=number,
            model=result.model,
            averaged=averaged,
            alpha=rule.alpha_for(result.reports) if isinstance(rule, Slack) else None,
            device=", ".join(sorted(devices)),
            weight_norm=float(np.sqrt(sum(squares))),
        )
        return after, _client_rows(number, config.clients, result, failures)

    def _evaluate(self, state: Checkpoint) -> tuple[Checkpoint, dict[str, float]]:
        config = self._config
        everyone = list(range(config.clients))
        answers = self._ask(everyone, MessageType.EVALUATE, state.model, state.round)
        splits = ("train", "test", "validation") if config.validation_share else ("train", "test")
        means, rejected = mean_scores(answers.replies, splits)
        self._judge(state.round, "evaluation", answers, rejected)
        scores = {name.replace("-", "_"): value for name, value in means.items()}
        # An off-schedule last evaluation must not choose, or extending a run would change it.
        if config.validation_share and state.round % config.eval_every == 0:
            score = scores["validation_robust_accuracy"]
            if state.best_score is None or score > state.best_score:
                state = replace(state, best=state.model, best_round=state.round, best_score=score)
        collapsed = _collapsed([r for c, r in answers.replies.items() if c not in rejected])
        if collapsed and (not self._warned or state.round == config.rounds):
            self._warned = True
            self._emit(
                Event(
                    "warning",
                    f"After round {state.round} the model predicts one class for nearly every "
                    f"image, so its small gap means nothing. If that lasts, lower rho or lr, or "
                    f"set rho-warmup",
                )
            )
        return replace(state, collapsed=collapsed), scores

    def _ask(self, clients: list[int], kind: str, model: State, number: int) -> Answers:
        classes = ConfigRecord({"classes": self._folder.manifest.labels})
        answers = self._roster.ask(clients, kind, instruction(to_record(model), number, classes))
        times = (site_record(reply).get("seconds") for reply in answers.replies.values())
        worked = sum(seconds for seconds in times if isinstance(seconds, float))
        self._folder.log(f"Round {number}, {kind}: the clients worked for {worked:.3f} s in all")
        return answers

    def _judge(
        self, number: int, phase: str, answers: Answers, rejected: Mapping[int, BadReplyError]
    ) -> dict[int, Failure]:
        """Return the failures, or stop the run if too few sound replies are left."""
        failures = answers.failures | {c: Failure("rejected", str(e)) for c, e in rejected.items()}
        asked = len(answers.replies) + len(answers.failures)
        lines = [
            f"{'client' if self._roster.simulated else 'site'} {client} ({failure.status}): "
            + failure.reason.removeprefix(f"site {client}: ")
            for client, failure in sorted(failures.items())
        ]
        if not self._roster.simulated:
            for line in lines:
                self._emit(Event("warning", f"Round {number}, {phase}: {line}"))
        sound, needed = asked - len(failures), self._roster.needed(asked)
        if sound >= needed:
            return failures
        if any(isinstance(error, NonFiniteError) for error in rejected.values()) and (
            self._roster.simulated or not answers.failures
        ):
            raise RunError(f"training diverged in round {number}; lower lr. {lines[0]}")
        if not self._roster.simulated:
            raise RunError(
                f"round {number} has sound replies from {sound} of {asked} sites, and the quorum "
                f"is {needed}: {'; '.join(lines)}"
            )
        if (first := failures[min(failures)]).code == BAD_INPUT:
            raise InputError(first.reason)
        raise RunError(f"round {number}, {phase}: {lines[0]}")

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._origin, 3)


def _client_rows(
    number: int, clients: int, result: Aggregate, failures: Mapping[int, Failure]
) -> list[Row]:
    rows: list[Row] = [
        {"round": number, "client": client, "status": "idle", "weight": 0.0}
        for client in range(clients)
    ]
    for client, failure in failures.items():
        rows[client]["status"] = failure.status
    for (client, examples, loss, _), weight in zip(result.reports, result.weights, strict=True):
        rows[client].update(status="ok", examples=examples, adversarial_loss=loss, weight=weight)
    return rows


def _collapsed(replies: list[RecordDict]) -> bool:
    metrics = [reply.metric_records["metrics"] for reply in replies]
    shares = [record.get("top-class-share") for record in metrics]
    return len({str(record.get("top-class")) for record in metrics}) == 1 and (
        sum(share for share in shares if isinstance(share, float)) >= _COLLAPSED * len(shares)
    )

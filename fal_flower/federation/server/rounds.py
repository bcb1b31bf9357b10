"""The server's loop: drive the strategy through a round, and commit what comes of it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fal_flower.config.schema import Config
from fal_flower.federation.server import failures, records
from fal_flower.federation.server.breakdown import Breakdown, break_down
from fal_flower.federation.server.diagnostics import Diagnostics
from fal_flower.federation.server.update_store import update_store
from fal_flower.federation.transport.messages import FROZEN, site_record, telling_task
from fal_flower.federation.transport.roster import Roster
from fal_flower.plugins.logged_metrics import collecting
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.runs.folder import RunFolder
from fal_flower.runs.tables import (
    CLASSES,
    CLIENTS,
    LOGGED,
    METRICS,
    SITES,
    Row,
    metric_columns,
    read_metrics,
)
from fal_flower.support.errors import RunError
from fal_flower.support.events import Emit, Event
from strategies.arrays import Arrays, weighted_mean
from strategies.fedavg import ClientStates, WeightedFedAvg
from strategies.replies import to_record
from strategies.step import ServerState, StepError
from strategies.tally import Failure, QuorumError
from strategies.weighting import Slack

_Result = TypeVar("_Result")

_PROGRESS = (
    "clean test {test_clean_accuracy:.1%}, robust {test_robust_accuracy:.1%}, gap {robust_gap:.1%}"
)


class Rounds:
    """`parameters` names the model's trainable tensors, whose norm is recorded.

    The checkpoint holds the whole model. The strategy never sees the `frozen` tensors.
    """

    def __init__(
        self,
        config: Config,
        roster: Roster,
        strategy: WeightedFedAvg,
        folder: RunFolder,
        parameters: list[str],
        frozen: list[str],
        emit: Emit,
    ) -> None:
        self._config, self._roster, self._strategy = config, roster, strategy
        self._folder, self._parameters, self._emit = folder, parameters, emit
        self._diagnostics, saved = (
            Diagnostics(config, emit, read_metrics(folder.path)),
            folder.checkpoint,
        )
        self._sites = folder.manifest.sites
        self._frozen = {name: saved.model[name] for name in frozen}
        self._task = telling_task(folder.manifest) | {FROZEN: bool(frozen)}
        roster.frozen = to_record(self._frozen)
        self._origin = time.monotonic() - saved.elapsed_seconds
        if config.correction != "none":
            strategy.client_states = ClientStates(strategy.state.mean_state, folder.states)
        strategy.state = ServerState(self._moving(saved.model), saved.optimizer, saved.mean_state)

    def run(self) -> None:
        config, folder = self._config, self._folder
        while folder.checkpoint.round < config.rounds:
            self._commit(*self._train(folder.checkpoint))
        if folder.last_evaluated != config.rounds:  # `rounds` was cut back to where the run stood
            self._commit(folder.checkpoint, {})

    def _commit(self, state: Checkpoint, rows: dict[str, list[Row]]) -> None:
        config, text = self._config, ""
        if config.evaluates(state.round):
            state, (rows[SITES], rows[CLASSES], scores) = self._evaluate(state)
            rows[METRICS] = [{**scores, "round": state.round, "elapsed_seconds": self._elapsed()}]
            text = _PROGRESS.format_map(scores)
        self._folder.commit(replace(state, elapsed_seconds=self._elapsed()), rows)
        self._emit(Event("round", text, state.round, config.rounds))

    def _train(self, before: Checkpoint) -> tuple[Checkpoint, dict[str, list[Row]]]:
        config, strategy, number = self._config, self._strategy, before.round + 1
        with update_store() as strategy.hold, collecting() as logged:
            _, notes = self._exchange(
                "training", number, before, strategy.configure_train, strategy.aggregate_train
            )
        state, result, rule = strategy.state, strategy.trained, strategy.weighting
        self._warn_of(result.rejected, number, "training")
        if broken := [name for name, array in state.model.items() if not np.isfinite(array).all()]:
            raise RunError(
                f"the server's step left NaN or infinity in {broken[0]} in round {number}"
            )
        averaged = state.model if config.ema_decay else {}
        if before.averaged:
            shares = config.ema_decay, 1 - config.ema_decay
            averaged = weighted_mean([self._moving(before.averaged), state.model], shares)
        devices = {str(site_record(content).get("device")) for content in notes.values()}
        self._diagnostics.devices(number, before.device, device := ", ".join(sorted(devices)))
        counts = (site_record(content).get("flops") for _, content in sorted(notes.items()))
        flops = next((n for n in counts if isinstance(n, float) and 0 <= n < math.inf), None)
        squares = (np.square(state.model[name], dtype=float).sum() for name in self._parameters)
        after = replace(
            before,
            round=number,
            model={**state.model, **self._frozen},
            optimizer=state.optimizer,
            mean_state=state.mean_state,
            averaged=averaged and {**averaged, **self._frozen},
            alpha=rule.alpha_for(result.reports) if isinstance(rule, Slack) else None,
            device=device,
            flops_per_example=before.flops_per_example or flops,
            weight_norm=float(np.sqrt(sum(squares))),
        )
        sound = {report.client: notes[report.client] for report in result.reports}
        return after, {
            CLIENTS: records.client_rows(number, self._sites, result),
            LOGGED: records.logged_rows(number, sound, logged.means()),
        }

    def _evaluate(self, state: Checkpoint) -> tuple[Checkpoint, Breakdown]:
        config, strategy, number = self._config, self._strategy, state.round
        means, notes = self._exchange(
            "evaluation", number, state, strategy.configure_evaluate, strategy.aggregate_evaluate
        )
        assert means is not None
        self._warn_of(strategy.evaluated.failures, number, "evaluation")
        sound = {client: notes[client] for client in strategy.evaluated.sound}
        result = break_down(number, sound, self._folder.manifest)
        given = {name.replace("-", "_"): cast("float", value) for name, value in means.items()}
        scores = {
            name: (given | result.scores).get(name, math.nan) for name in metric_columns(config)
        }
        # An off-schedule last evaluation must not choose, or extending a run would change it.
        if config.validation_share and number % config.eval_every == 0:
            score = scores["validation_robust_accuracy"]
            if score > (-1 if state.best_score is None else state.best_score):
                state = replace(state, best=state.model, best_round=number, best_score=score)
        self._diagnostics.overfitting(number, scores)
        self._diagnostics.strange_cells(list(sound.values()))
        collapsed = self._diagnostics.collapse(number, list(sound.values()))
        return replace(state, collapsed=collapsed), result._replace(scores=scores)

    def _exchange(
        self,
        phase: str,
        number: int,
        state: Checkpoint,
        configure: Callable[[int, ArrayRecord, ConfigRecord, Any], Iterable[Message]],
        aggregate: Callable[[int, Iterable[Message]], _Result],
    ) -> tuple[_Result, dict[int, RecordDict]]:
        """Return what the strategy makes of the replies, and each of them without its arrays."""
        notes: dict[int, RecordDict] = {}

        def noted(replies: Iterable[Message]) -> Iterator[Message]:
            for reply in replies:
                if reply.has_content():
                    content = reply.content
                    notes[reply.metadata.src_node_id] = RecordDict(
                        {**content.config_records, **content.metric_records}
                    )
                yield reply
            self._diagnostics.fallback([notes[client] for client in sorted(notes)])
            times = (site_record(content).get("seconds") for content in notes.values())
            worked = sum(seconds for seconds in times if isinstance(seconds, float))
            self._folder.log(
                f"Round {number}, {phase}: the clients worked for {worked:.3f} s in all"
            )

        arrays = to_record(self._moving(state.model))
        messages = configure(number, arrays, ConfigRecord(self._task), self._roster)
        try:
            return aggregate(number, noted(self._roster.send_and_receive(messages))), notes
        except QuorumError as error:
            simulated = self._roster.simulated
            raise failures.explained(
                error, self._sites, number, phase, simulated=simulated
            ) from None
        except StepError as error:
            raise RunError(f"round {number}: {error}") from None

    def _warn_of(self, failed: Mapping[int, Failure], number: int, phase: str) -> None:
        if not self._roster.simulated:
            for line in failures.lines(failed, self._sites, simulated=False):
                self._emit(Event("warning", f"Round {number}, {phase}: {line}"))

    def _moving(self, model: Arrays) -> Arrays:
        return {name: array for name, array in model.items() if name not in self._frozen}

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._origin, 3)

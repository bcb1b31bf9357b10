"""The server's loop: play each round, tell the user of it, and commit it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean
from typing import TypeAlias

from fal_flower.federation.server import failures, records, rounds
from fal_flower.federation.server.briefing import Briefing
from fal_flower.federation.server.collapse import Sites
from fal_flower.federation.server.diagnostics import Diagnostics
from fal_flower.federation.server.rounds import Federation, Outcome
from fal_flower.federation.transport.messages import site_record
from fal_flower.federation.transport.roster import Roster
from fal_flower.privacy.accounting import shown
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.runs.folder import RunFolder
from fal_flower.runs.tables import (
    ATTACKER_WEIGHT,
    BACKDOOR,
    CLASSES,
    CLIENTS,
    LOGGED,
    METRICS,
    Row,
    attacker_weights,
    read_metrics,
)
from fal_flower.support.errors import RunError
from fal_flower.support.events import Emit, Event
from strategies.rounds import Exchange
from strategies.step import StepError
from strategies.tally import Failure, QuorumError

_Phase: TypeAlias = Callable[[Federation, Checkpoint, Exchange], tuple[Checkpoint, Outcome]]


class Loop:
    def __init__(self, run: Federation, roster: Roster, folder: RunFolder, emit: Emit) -> None:
        self._run, self._folder, self._emit, self._simulated = run, folder, emit, roster.simulated
        self._exchange_at = Briefing(run, roster, folder.path, folder.checkpoint).exchange_at
        sites = Sites(
            fmean(s.train_examples for s in roster.sites.values()), run.data.heterogeneity
        )
        self._diagnostics = Diagnostics(run.config, sites, emit, read_metrics(folder.path))
        self._origin = time.monotonic() - folder.checkpoint.elapsed_seconds

    def run(self) -> None:
        config, folder = self._run.config, self._folder
        if (state := folder.checkpoint).client_states:
            folder.commit(rounds.hand_over(state, self._exchange_at(state)), {})
        while (before := folder.checkpoint).round < config.rounds:
            self._commit(*self._train(before))
        if folder.last_evaluated != config.rounds:  # `rounds` was cut back to where the run stood
            self._commit(folder.checkpoint, {})
        if self._run.roles.local and not self._simulated:
            state = folder.checkpoint
            failed = rounds.deliver(self._run, state, self._exchange_at(state))
            self._warn_of(failed, "Start the run again, to give this site its own model")

    def _train(self, before: Checkpoint) -> tuple[Checkpoint, dict[str, list[Row]]]:
        if held := self._folder.held():
            return held, {CLIENTS: records.withheld_rows(held.round, self._run.data.sites)}
        state, outcome = self._play(rounds.train, "training", before.round + 1, before)
        if self._run.config.private and not outcome.notes:
            self._emit(Event("warning", f"Round {state.round} had too few sites, and was skipped"))
        self._diagnostics.devices(state.round, before.device, state.device or "")
        if self._run.config.privacy == "site" and self._run.config.evaluates(state.round):
            # The sites are about to see this model. Drawing it again would cost privacy again.
            self._folder.hold(state)
        return state, outcome.rows

    def _commit(self, state: Checkpoint, rows: dict[str, list[Row]]) -> None:
        config, number, text = self._run.config, state.round, ""
        if config.evaluates(number):
            state, outcome = self._play(rounds.evaluate, "evaluation", number, state)
            (row,), notes = outcome.rows[METRICS], list(outcome.notes.values())
            scores = {name: float(value) for name, value in row.items()}
            self._diagnostics.overfitting(number, scores)
            self._diagnostics.strange_cells(notes)
            classes, loss = outcome.rows[CLASSES], scores["test_robust_loss"]
            collapsed = self._diagnostics.collapse(number, notes, classes, loss)
            state = replace(state, collapsed=collapsed)
            if self._run.roles.local and not state.collapsed:
                named = {self._run.data.sites[c]: note for c, note in outcome.notes.items()}
                self._diagnostics.collapsed_sites(number, named)
            rows = rows | outcome.rows | {METRICS: [row | {"elapsed_seconds": self._elapsed()}]}
            weight = attacker_weights(rows.get(LOGGED, [])).get(number, math.nan)
            text = _progress(scores | {ATTACKER_WEIGHT: weight})
        self._folder.commit(replace(state, elapsed_seconds=self._elapsed()), rows)
        self._emit(Event("round", text, number, config.rounds))

    def _play(
        self, phase: _Phase, name: str, number: int, state: Checkpoint
    ) -> tuple[Checkpoint, Outcome]:
        try:
            state, outcome = phase(self._run, state, self._exchange_at(state))
        except QuorumError as error:
            sites, attacked = self._run.data.sites, bool(self._run.config.attackers)
            raise failures.explained(
                error, sites, number, name, simulated=self._simulated, attacked=attacked
            ) from None
        except StepError as error:
            raise RunError(f"round {number}: {error}") from None
        self._diagnostics.fallback(list(outcome.notes.values()))
        times = (site_record(content).get("seconds") for content in outcome.notes.values())
        worked = sum(seconds for seconds in times if isinstance(seconds, float))
        self._folder.log(f"Round {number}, {name}: the clients worked for {worked:.3f} s in all")
        self._warn_of(outcome.failures, f"Round {number}, {name}")
        return state, outcome

    def _warn_of(self, failed: Mapping[int, Failure], heading: str) -> None:
        for line in failures.lines(failed, self._run.data.sites, simulated=self._simulated):
            self._emit(Event("warning", f"{heading}: {line}"))

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._origin, 3)


def _progress(scores: Mapping[str, float]) -> str:
    names = {
        "clean test": "test_clean_accuracy",
        "robust": "test_robust_accuracy",
        "gap": "robust_gap",
        "backdoor": BACKDOOR,
        "liars' weight": ATTACKER_WEIGHT,
    }
    known = [
        f"{name} {scores[key]:.1%}"
        for name, key in names.items()
        if not math.isnan(scores.get(key, math.nan))
    ]
    spent = [f"ε {shown(scores['dp_epsilon'])}"] if "dp_epsilon" in scores else []
    return ", ".join(known + spent)

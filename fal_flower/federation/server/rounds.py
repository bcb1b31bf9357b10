"""A run's rounds, as functions from a checkpoint and an exchange to a new checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, MessageType, RecordDict

from fal_flower.assembly.attacker import build_attacker
from fal_flower.config.schema import Config
from fal_flower.data.facts import DataFacts
from fal_flower.federation.server import liars, records
from fal_flower.federation.server.breakdown import break_down
from fal_flower.federation.server.priors import Priors, read_noisy_counts
from fal_flower.federation.server.private_round import private_round
from fal_flower.federation.server.update_store import update_store
from fal_flower.federation.transport.messages import DELIVERY, HANDOVER, Code, Delivery, site_record
from fal_flower.models.roles import Roles
from fal_flower.plugins.logged_metrics import collecting
from fal_flower.privacy.guarantee import Guarantee
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.runs.tables import (
    ATTACKER_WEIGHT,
    BACKDOOR,
    CLIENTS,
    LOGGED,
    METRICS,
    Row,
    metric_columns,
)
from fal_flower.support.errors import RunError
from strategies.arrays import Arrays, weighted_mean
from strategies.fedavg import WeightedFedAvg
from strategies.replies import to_record
from strategies.rounds import Aggregate, Exchange, Hold, instructions, mean_scores
from strategies.secure.server import SumLog
from strategies.step import ServerState, StepError
from strategies.tally import Failure, QuorumError, is_excused
from strategies.weighting import Slack


@dataclass(frozen=True)
class Federation:
    """All that stays the same in a run. The strategy sees the shared tensors alone."""

    config: Config
    data: DataFacts
    roles: Roles
    strategy: WeightedFedAvg
    parameters: list[str]
    """The shared tensors that are trained, whose norm is recorded."""
    clients: list[int]
    """In the order in which they are sent their messages."""
    privacy: Guarantee | None
    sums: SumLog
    priors: Priors


class Outcome(NamedTuple):
    """What happened in a round's training, or in its evaluation."""

    rows: dict[str, list[Row]]
    """By file."""
    notes: dict[int, RecordDict]
    """The sound replies, without their arrays."""
    failures: Mapping[int, Failure]


def train(run: Federation, before: Checkpoint, exchange: Exchange) -> tuple[Checkpoint, Outcome]:
    config, number, (exchange, notes) = run.config, before.round + 1, _noting(exchange)
    state = ServerState(run.roles.only("shared", before.model), before.optimizer, before.mean_state)
    with update_store() as hold, collecting() as logged:
        if config.attackers:
            attacker = build_attacker(config, run.data)
            exchange = liars.with_lies(exchange, config, attacker, state.model, hold)
        if run.privacy and run.privacy.unit == "site":
            noise, step = run.privacy.noise, run.strategy.step
            state, failed = private_round(
                config, noise, step, state, number, run.clients, exchange, hold
            )
            result = Aggregate(state.model, [], [], failed)
        else:
            state, result = _round(run, state, number, exchange, hold)
        if config.attackers and result.reports:  # privacy=site withholds who took part
            logged.add(ATTACKER_WEIGHT, liars.attacker_weight(config, result))
    if broken := [name for name, array in state.model.items() if not np.isfinite(array).all()]:
        raise RunError(f"the server's step left NaN or infinity in {broken[0]} in round {number}")
    model = averaged = {**before.model, **state.model}
    if before.averaged:
        models = [run.roles.only("shared", before.averaged), state.model]
        averaged = {**model, **weighted_mean(models, [config.ema_decay, 1 - config.ema_decay])}
    sound = {report.client: notes[report.client] for report in result.reports}
    devices = {str(site_record(content).get("device")) for content in notes.values()}
    counts = (site_record(content).get("flops") for _, content in sorted(notes.items()))
    flops = next((n for n in counts if isinstance(n, float) and 0 <= n < math.inf), None)
    squares = (np.square(state.model[name], dtype=float).sum() for name in run.parameters)
    rule, believed = run.strategy.weighting, run.strategy.step.believed(result.reports)
    noisy_counts = read_noisy_counts(sound, len(run.data.labels)) if config.private else {}
    after = replace(
        _with_versions(before, number, sound),
        round=number,
        model=model,
        optimizer=state.optimizer,
        mean_state=state.mean_state,
        averaged=averaged if config.ema_decay else {},
        alpha=rule.alpha_for(believed) if isinstance(rule, Slack) else None,
        charged=_charged(run, before, notes, result.rejected) if config.private else {},
        noisy_counts=before.noisy_counts | noisy_counts,
        device=", ".join(sorted(devices)) or before.device,
        flops_per_example=before.flops_per_example or flops,
        weight_norm=float(np.sqrt(sum(squares))),
    )
    rows = {
        CLIENTS: records.client_rows(number, run.data.sites, result),
        LOGGED: records.logged_rows(number, sound, logged.means()),
    }
    if config.privacy == "site":
        rows = {CLIENTS: records.withheld_rows(number, run.data.sites)}
    return after, Outcome(rows, sound, result.rejected)


def evaluate(run: Federation, state: Checkpoint, exchange: Exchange) -> tuple[Checkpoint, Outcome]:
    config, number, (exchange, notes) = run.config, state.round, _noting(exchange)
    shared = run.roles.only("shared", state.model)
    honest = [client for client in run.clients if client not in config.liars]
    result = run.strategy.evaluation_round(shared, number, honest, exchange)
    sound = {client: notes[client] for client in result.sound}
    recount = _reminding(exchange, shared, number)
    (breakdown, pooled), unanswered = break_down(number, sound, run.data, recount)
    means = mean_scores(list(result.sound.values()))
    given = {name.replace("-", "_"): value for name, value in means.items()} | pooled
    if config.private:  # a site may withhold its scores
        given["clients_evaluated"] = sum(
            bool(row.keys() - {"num-examples"}) for row in result.sound.values()
        )
    if config.plants_backdoor:
        given[BACKDOOR] = liars.backdoor_success(sound.values())
    if run.privacy:
        given["dp_epsilon"] = run.privacy.spent(config, number, state.charged)
    scores = {name: given.get(name, math.nan) for name in metric_columns(config)}
    # An off-schedule last evaluation must not choose, or extending a run would change it.
    if config.validation_share and number % config.eval_every == 0:
        score = scores[config.best_by] * (-1 if config.best_by.endswith("loss") else 1)
        if score > (-math.inf if state.best_score is None else state.best_score):
            state = replace(state, best=state.model, best_round=number, best_score=score)
            state = replace(state, best_versions=state.versions if run.roles.local else {})
    row: Row = {**scores, "round": number}
    return state, Outcome(breakdown | {METRICS: [row]}, sound, result.failures | unanswered)


def hand_over(state: Checkpoint, exchange: Exchange) -> Checkpoint:
    """Give each site the state that a run folder of format 2 holds for it."""
    content = RecordDict({"config": ConfigRecord({"server-round": state.round})})
    replies = exchange(HANDOVER, ((int(client), content) for client in state.client_states))
    sound = {client: reply for client, reply in replies if not isinstance(reply, Error)}
    return _with_versions(state, state.round, sound)


def deliver(run: Federation, state: Checkpoint, exchange: Exchange) -> dict[int, Failure]:
    """Send every site the shared weights, from which it makes its own model. Return who did not."""
    facts = Delivery(
        classes=run.data.classes, heterogeneity=run.data.heterogeneity, best_round=state.best_round
    )
    latest, best = (to_record(run.roles.only("shared", each)) for each in (state.model, state.best))
    content = instructions(latest, state.round, ConfigRecord({"delivery": facts.model_dump_json()}))
    content["best"] = best
    replies = exchange(DELIVERY, ((client, content) for client in run.clients))
    return {client: reply for client, reply in replies if isinstance(reply, Error)}


def _round(
    run: Federation, state: ServerState, number: int, exchange: Exchange, hold: Hold
) -> tuple[ServerState, Aggregate]:
    """A round that cannot be made without the sites whose budgets are spent changes nothing.

    Those sites will never be back, so to stop the run would be to end it for good.
    """
    untrained: dict[int, Failure] = {}

    def watched(
        kind: str, contents: Iterable[tuple[int, RecordDict]]
    ) -> Iterator[tuple[int, RecordDict | Error]]:
        for client, reply in exchange(kind, contents):
            if kind == MessageType.TRAIN and isinstance(reply, Error):
                untrained[client] = reply
            yield client, reply

    try:
        if run.config.secure_aggregation:
            return run.strategy.secure_round(state, number, run.clients, watched, run.sums)
        return run.strategy.train_round(state, number, run.clients, watched, hold)
    except (QuorumError, StepError) as error:
        if not (run.config.private and untrained and all(map(is_excused, untrained.values()))):
            raise
        failures = error.failures if isinstance(error, QuorumError) else untrained
        return state, Aggregate(state.model, [], [], dict(failures))


def _charged(
    run: Federation,
    before: Checkpoint,
    replied: Mapping[int, RecordDict],
    failed: Mapping[int, Failure],
) -> dict[str, int]:
    """Count the rounds that each site has paid for. One that failed may have paid too.

    A site's own count is the higher after a round that was never committed.
    """
    assert run.privacy
    absent = {c for c, why in failed.items() if isinstance(why, Error) and why.code == Code.ABSENT}
    charged = dict(before.charged)
    for client in {*replied, *failed} - absent:
        own = site_record(replied[client]).get("charged") if client in replied else None
        so_far, planned = charged.get(str(client), 0), run.privacy.sites[client].rounds
        least = so_far + 1
        if run.config.dp_epsilon:  # a site then pays for no more rounds than were planned
            least = (
                planned if client in failed and is_excused(failed[client]) else min(least, planned)
            )
        charged[str(client)] = max(so_far, least, own if isinstance(own, int) else 0)
    return charged


def _with_versions(state: Checkpoint, number: int, used: Mapping[int, RecordDict]) -> Checkpoint:
    """Make a site's new version count, if the reply that came with it was used."""
    stored = {str(c): number for c, reply in used.items() if site_record(reply).get("stored")}
    held = {client: h for client, h in state.client_states.items() if client not in stored}
    return replace(state, versions=state.versions | stored, client_states=held)


def _reminding(exchange: Exchange, model: Arrays, number: int) -> Exchange:
    """A site that has restarted since its evaluation does that again, and is asked again."""

    def reminded(
        kind: str, contents: Iterable[tuple[int, RecordDict]]
    ) -> Iterator[tuple[int, RecordDict | Error]]:
        asked, restarted = dict(contents), []
        for client, reply in exchange(kind, asked.items()):
            if isinstance(reply, Error) and reply.code == Code.FORGOTTEN:
                restarted.append(client)
            else:
                yield client, reply
        if restarted:
            content = instructions(to_record(model), number)
            list(exchange(MessageType.EVALUATE, ((client, content) for client in restarted)))
            yield from exchange(kind, ((client, asked[client]) for client in restarted))

    return reminded


def _noting(exchange: Exchange) -> tuple[Exchange, dict[int, RecordDict]]:
    """Return an exchange that also keeps each first reply without its arrays, and what it keeps."""
    notes: dict[int, RecordDict] = {}

    def noted(
        kind: str, contents: Iterable[tuple[int, RecordDict]]
    ) -> Iterator[tuple[int, RecordDict | Error]]:
        for client, reply in exchange(kind, contents):
            if not isinstance(reply, Error) and client not in notes:
                notes[client] = RecordDict(
                    {k: r for k, r in reply.items() if not isinstance(r, ArrayRecord)}
                )
            yield client, reply

    return noted, notes

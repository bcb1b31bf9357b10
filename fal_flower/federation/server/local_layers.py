"""Rounds in which each site keeps some layers, and so has a model of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, ConfigRecord, Error

from fal_flower.data.facts import DataFacts
from fal_flower.federation.server.briefing import Briefing
from fal_flower.federation.server.diagnostics import Diagnostics
from fal_flower.federation.server.rounds import Outcome, Rounds
from fal_flower.federation.transport.messages import DELIVERY, STARTING_LOCAL, Delivery
from fal_flower.runs.checkpoint import Checkpoint
from strategies.replies import to_record
from strategies.rounds import Exchange, instructions
from strategies.tally import Failure


@dataclass(frozen=True)
class OwnModels:
    """Notes the versions that go with the best model, and any site whose model has collapsed."""

    inner: Rounds
    sites: Sequence[str]
    diagnostics: Diagnostics

    def train(self, before: Checkpoint, exchange: Exchange) -> Outcome:
        return self.inner.train(before, exchange)

    def evaluate(self, state: Checkpoint, exchange: Exchange) -> Outcome:
        outcome = self.inner.evaluate(state, exchange)
        if not outcome.state.collapsed:
            named = {self.sites[client]: note for client, note in outcome.notes.items()}
            self.diagnostics.collapsed_sites(state.round, named)
        if outcome.state.best_round != state.round:
            return outcome
        return outcome._replace(state=replace(outcome.state, best_versions=state.versions))


@dataclass
class LocalBriefing(Briefing):
    """A site needs its version for every task, and until it has one, the `first` local layers."""

    first: ArrayRecord
    alike: bool
    """Whether the sites check that they were all sent the same."""

    def _version(self, client: int, kind: str, state: Checkpoint) -> int:
        return state.versions.get(str(client), 0)

    def _starting(self, client: int, kind: str, state: Checkpoint) -> dict[str, ArrayRecord]:
        records = super()._starting(client, kind, state)
        if self.first and (self.alike or not self._version(client, kind, state)):
            records[STARTING_LOCAL] = self.first
        return records


def deliver(
    data: DataFacts, clients: Iterable[int], state: Checkpoint, exchange: Exchange
) -> dict[int, Failure]:
    """Send every site the shared weights, from which it makes its own model. Return who did not."""
    facts = Delivery(
        classes=data.classes, heterogeneity=data.heterogeneity, best_round=state.best_round
    )
    config = ConfigRecord({"delivery": facts.model_dump_json()})
    content = instructions(to_record(state.model), state.round, config)
    content["best"] = to_record(state.best)
    replies = exchange(DELIVERY, ((client, content) for client in clients))
    return {client: reply for client, reply in replies if isinstance(reply, Error)}

"""Rounds under `privacy=example`, in which the sites add the noise and the server keeps count."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from flwr.app import Error, MessageType, RecordDict

from fal_flower.federation.server.rounds import Outcome, Rounds, Training, noting
from fal_flower.federation.transport.messages import NOISY_COUNTS, Code, SiteBrief, site_record
from fal_flower.privacy.guarantee import Guarantee
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.support.events import Emit, Event
from strategies.replies import read_scores
from strategies.rounds import Aggregate, Exchange, Hold
from strategies.step import ServerState, StepError
from strategies.tally import Failure, QuorumError, is_excused


def with_noise(brief: SiteBrief, privacy: Guarantee, client: int) -> SiteBrief:
    brief = brief._replace(noise=privacy.sites[client].noise, rounds=privacy.sites[client].rounds)
    for noise, _, count in privacy.held_out:
        brief = brief._replace(score_noise=noise, evaluations=count)
    return brief


@dataclass(frozen=True)
class SittingOut:
    """A round that cannot be made without the sites whose budgets are spent changes nothing.

    Those sites will never be back, so to stop the run would be to end it for good.
    """

    inner: Training
    emit: Emit

    def __call__(
        self, state: ServerState, number: int, clients: Sequence[int], send: Exchange, hold: Hold
    ) -> tuple[ServerState, Aggregate]:
        untrained: dict[int, Failure] = {}

        def watched(
            kind: str, contents: Iterable[tuple[int, RecordDict]]
        ) -> Iterator[tuple[int, RecordDict | Error]]:
            for client, reply in send(kind, contents):
                if kind == MessageType.TRAIN and isinstance(reply, Error):
                    untrained[client] = reply
                yield client, reply

        try:
            return self.inner(state, number, clients, watched, hold)
        except (QuorumError, StepError) as error:
            if not (untrained and all(map(is_excused, untrained.values()))):
                raise
            self.emit(Event("warning", f"Round {number} had too few sites, and was skipped"))
            failures = error.failures if isinstance(error, QuorumError) else untrained
            return state, Aggregate(state.model, [], [], dict(failures))


@dataclass(frozen=True)
class Charging:
    """Counts the rounds that each site has paid for, and keeps its noisy class counts."""

    inner: Rounds
    planned: Sequence[int]
    capped: bool
    """Whether a site pays for no more rounds than were planned for it."""
    classes: int

    def train(self, before: Checkpoint, exchange: Exchange) -> Outcome:
        exchange, replied = noting(exchange)
        outcome = self.inner.train(before, exchange)
        charged = self._charged(before.charged, replied, outcome.failures)
        counts = before.noisy_counts | self._noisy_counts(outcome.notes)
        return outcome._replace(state=replace(outcome.state, charged=charged, noisy_counts=counts))

    def evaluate(self, state: Checkpoint, exchange: Exchange) -> Outcome:
        """A site may withhold its scores."""
        outcome = self.inner.evaluate(state, exchange)
        scored = sum(bool(read_scores(note, ())) for note in outcome.notes.values())
        return outcome.scoring({"clients_evaluated": scored})

    def _charged(
        self,
        before: dict[str, int],
        replied: Mapping[int, RecordDict],
        failed: Mapping[int, Failure],
    ) -> dict[str, int]:
        """One that failed may have paid too. Its own count is the higher after a lost round."""
        absent = {
            c for c, why in failed.items() if isinstance(why, Error) and why.code == Code.ABSENT
        }
        charged = dict(before)
        for client in {*replied, *failed} - absent:
            own = site_record(replied[client]).get("charged") if client in replied else None
            so_far, planned = charged.get(str(client), 0), self.planned[client]
            least = so_far + 1
            if self.capped:
                spent = client in failed and is_excused(failed[client])
                least = planned if spent else min(least, planned)
            charged[str(client)] = max(so_far, least, own if isinstance(own, int) else 0)
        return charged

    def _noisy_counts(self, replies: Mapping[int, RecordDict]) -> dict[str, list[float]]:
        found = {}
        for client, reply in replies.items():
            sent = site_record(reply).get(NOISY_COUNTS)
            if isinstance(sent, list) and len(sent) == self.classes:
                counts = [count for count in sent if isinstance(count, float) and abs(count) < 1e12]
                if len(counts) == self.classes:
                    found[str(client)] = counts
        return found

"""What each site is told beside a round's own content: the task, its keys, and its version."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from flwr.app import ConfigRecord, Error, MessageType, RecordDict

from fal_flower.config.sites import entries_by_client
from fal_flower.federation.server.rounds import Federation
from fal_flower.federation.transport.messages import (
    FROZEN,
    HANDOVER,
    RECOUNT,
    STARTING_LOCAL,
    STARTING_STATE,
    Code,
    RunBrief,
    SiteBrief,
)
from fal_flower.federation.transport.roster import Roster
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.runs.class_prior import Offsets, offsets_of
from fal_flower.runs.states import read_state
from strategies.replies import to_record
from strategies.rounds import Exchange
from strategies.secure.protocol import SECURE


class Briefing:
    """Makes the exchanges that rounds use. It remembers who has been sent the frozen weights."""

    def __init__(self, run: Federation, roster: Roster, folder: Path, first: Checkpoint) -> None:
        self._run, self._roster, self._folder = run, roster, folder
        self._entries = entries_by_client(run.config, run.data.sites)
        store_id = "" if roster.simulated else first.store_id
        self._brief = RunBrief(task=run.data, roles=run.roles, run=first.run, store_id=store_id)
        self._frozen = to_record(run.roles.only("frozen", first.model))
        self._have_frozen: set[int] = set()
        # Without `init`, a site draws the same first weights from the seed.
        self._local = to_record(run.roles.only("local", first.model) if run.config.init else {})
        self._state = to_record(first.initial_state)

    def exchange_at(self, state: Checkpoint) -> Exchange:
        """Return an exchange whose messages name the versions that count in `state`."""
        return partial(self._exchange, state, self._brief.record())

    def _exchange(
        self,
        state: Checkpoint,
        brief: ConfigRecord,
        kind: str,
        contents: Iterable[tuple[int, RecordDict]],
    ) -> Iterator[tuple[int, RecordDict | Error]]:
        """A site that has restarted has lost the frozen weights, and is asked again."""
        waiting, offsets = dict(contents), self._run.priors.offsets_at(state)
        for last_try in (False, True):
            briefed = (
                (client, self._briefed(content, client, kind, state, brief, offsets))
                for client, content in list(waiting.items())
            )
            for client, reply in self._roster.exchange(kind, briefed):
                if isinstance(reply, Error):
                    if reply.code == Code.FORGOTTEN and not last_try:
                        self._have_frozen.discard(client)
                        continue
                else:
                    self._have_frozen.add(client)
                del waiting[client]
                yield client, reply
            if not waiting:
                return

    def _briefed(
        self,
        content: RecordDict,
        client: int,
        kind: str,
        state: Checkpoint,
        brief: ConfigRecord,
        offsets: Offsets,
    ) -> RecordDict:
        if kind in (SECURE, RECOUNT):  # the site has all the rest from the message before
            return content
        trains = kind in (MessageType.TRAIN, HANDOVER)
        version = state.versions.get(str(client), 0) if trains or self._run.roles.local else 0
        name, keys = self._run.data.sites[client], self._entries.get(client, "")
        site = SiteBrief(name, keys, version, state.best_versions.get(str(client), 0))
        site = site._replace(
            offsets=offsets_of(offsets, client), pooled_offsets=offsets_of(offsets, None)
        )
        if (privacy := self._run.privacy) and privacy.sites:
            site = site._replace(
                noise=privacy.sites[client].noise, rounds=privacy.sites[client].rounds
            )
        for noise, _, count in privacy.held_out if privacy else ():
            site = site._replace(score_noise=noise, evaluations=count)
        content = RecordDict({**content, "run": brief, "site": site.record()})
        if self._frozen and client not in self._have_frozen:
            content[FROZEN] = self._frozen
        # Under secure aggregation, sites check that they were all sent the same.
        if self._local and (not version or self._run.config.secure_aggregation):
            content[STARTING_LOCAL] = self._local
        if trains and str(client) in state.client_states:
            held = read_state(self._folder, state.client_states, client)
            content[STARTING_STATE] = to_record(held)
        elif trains and self._state and not version:
            content[STARTING_STATE] = self._state
        return content

"""The nodes of a federation, addressed by client number."""

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import ValidationError

from fal_flower.config.schema import Config
from fal_flower.errors import InputError, RunError
from fal_flower.events import Emit, Event
from fal_flower.federation.description import BAD_INPUT, CLIENT_FAILED, Description
from fal_flower.launch.internals import EXPIRED
from fal_flower.wording import listed
from strategies.sampling import quorum_count

_NO_LIMIT = 1e9  # seconds; without a time to live, Flower drops a message after 12 hours
_REMIND_EVERY = 30


class Failure(NamedTuple):
    status: Literal["absent", "timeout", "failed", "rejected"]
    reason: str
    code: int | None = None


class Answers(NamedTuple):
    replies: dict[int, RecordDict]
    failures: dict[int, Failure]


class Roster:
    """`fingerprints` are those of a run that is being resumed."""

    def __init__(
        self, grid: Grid, config: Config, emit: Emit, fingerprints: list[str] | None
    ) -> None:
        self._grid, self._config, self._emit = grid, config, emit
        self._resumed = fingerprints is not None
        self._fingerprints = dict(enumerate(fingerprints or ()))
        self._nodes: dict[int, int] = {}
        self._met: set[int] = set()
        self.sites: dict[int, Description] = {}

    @property
    def simulated(self) -> bool:
        return any(site.simulated for site in self.sites.values())

    def needed(self, asked: int) -> int:
        return asked if self.simulated else quorum_count(asked, self._config.quorum)

    def gather(self) -> None:
        """Wait for every client. A resumed deployment settles for a quorum when time is up."""
        config, start = self._config, time.monotonic()
        reminded = start - _REMIND_EVERY + 2
        while True:
            if problems := self._admit(max(config.round_timeout, config.wait_timeout)):
                raise InputError("\n".join(dict.fromkeys(problems)))
            missing = [client for client in range(config.clients) if client not in self.sites]
            if not missing:
                return
            if time.monotonic() - start > config.wait_timeout and not self.simulated:
                break
            if time.monotonic() - reminded > _REMIND_EVERY:
                self._emit(Event("note", f"Waiting for {listed('site', missing)}"))
                reminded = time.monotonic()
            time.sleep(0.25)
        late = (
            f"{listed('site', missing)} did not connect in wait-timeout={config.wait_timeout:g} s"
        )
        if not self._resumed or len(self.sites) < self.needed(config.clients):
            raise RunError(late)
        self._emit(Event("warning", f"{late}; going on with the others"))

    def ask(self, clients: Iterable[int], kind: str, content: RecordDict) -> Answers:
        """Send each client the message. Every one ends up among the replies or the failures."""
        limit = None if self.simulated else self._config.round_timeout
        if limit is not None:
            for problem in self._admit(limit):
                self._emit(Event("warning", f"A node was turned away: {problem}"))
        online, answers = set(self._grid.get_node_ids()), Answers({}, {})
        nodes = {client: self._nodes.get(client) for client in clients}
        reachable = [node for node in nodes.values() if node is not None and node in online]
        results = self._exchange(reachable, kind, content, limit)
        for client, node in nodes.items():
            result = results.get(node or 0, Failure("absent", "it is not connected"))
            if isinstance(result, Failure):
                answers.failures[client] = result
            elif site_record(result).get("fingerprint") != self._fingerprints[client]:
                answers.failures[client] = Failure("rejected", "its data has changed")
            else:
                answers.replies[client] = result
        return answers

    def _admit(self, limit: float) -> list[str]:
        """Ask new nodes who they are, and return what is wrong with any of them."""
        online = set(self._grid.get_node_ids())
        self._met &= online | set(self._nodes.values())  # a refused node may come back mended
        problems = []
        results = self._exchange(sorted(online - self._met), MessageType.QUERY, RecordDict(), limit)
        for node, result in results.items():
            try:
                if not isinstance(result, Failure):
                    self._enrol(node, Description.read(result), online)
                elif result.status == "timeout":
                    continue
                elif result.code in (BAD_INPUT, CLIENT_FAILED):
                    problems.append(result.reason)
                else:
                    problems.append(f"node {node}: {result.reason}")
            except InputError as error:
                problems.append(str(error))
            except ValidationError:
                problems.append(f"node {node} did not describe its data as fal-flower does")
            self._met.add(node)
        return problems

    def _enrol(self, node: int, site: Description, online: set[int]) -> None:
        client, clients = site.client, self._config.clients
        if not 0 <= client < clients:
            raise InputError(
                f"site {client}: with clients={clients}, partition-id runs from 0 to {clients - 1}"
            )
        if self._nodes.get(client) in online:
            raise InputError(
                f"site {client}: nodes {self._nodes[client]} and {node} both have "
                f"partition-id={client}; give each its own"
            )
        if self._fingerprints.setdefault(client, site.fingerprint) != site.fingerprint:
            who = "the data" if site.simulated else f"site {client}: its data"
            raise InputError(
                f"{who} differs from the data that this run began with; restore it, or choose "
                f"another out"
            )
        self._met.discard(self._nodes.get(client, 0))
        self._nodes[client], self.sites[client] = node, site

    def _exchange(
        self, nodes: list[int], kind: str, content: RecordDict, limit: float | None
    ) -> dict[int, RecordDict | Failure]:
        if not nodes:
            return {}
        messages = [Message(content, node, kind, ttl=limit or _NO_LIMIT) for node in nodes]
        # The reply for a dead node does not name it, so match replies to messages instead.
        replies = {
            reply.metadata.reply_to_message_id: reply
            for reply in self._grid.send_and_receive(messages, timeout=limit)
        }
        results: dict[int, RecordDict | Failure] = {}
        for node, message in zip(nodes, messages, strict=True):
            reply = replies.get(message.metadata.message_id)
            if reply is None or (reply.has_error() and reply.error.code in EXPIRED):
                results[node] = Failure("timeout", "it did not reply in time")
            elif reply.has_error():
                results[node] = Failure("failed", reply.error.reason or "", reply.error.code)
            else:
                results[node] = reply.content
        return results


def site_record(content: RecordDict) -> ConfigRecord:
    return content.config_records.get("site", ConfigRecord())

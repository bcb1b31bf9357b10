"""A SuperLink's grid, as our own two apps use it."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from flwr.app import ArrayRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fal_flower.federation.transport.messages import Code
from fal_flower.federation.transport.packing import Packer, probe, unpacked
from fal_flower.support.internals import set_message_id
from fal_flower.support.internals.runtime import VANISHED, Announcement, Mailbox

_SOONEST, _LATEST = 0.02, 3.0  # seconds between looks; Flower's own grid always waits the longer
_MOMENT = 0.2  # seconds
_FIRST_PROBE = 5.0  # seconds; a site that is listening has its question long before


class Link:
    """Packs messages, sends again those that are lost, and yields each reply as it arrives.

    Replies wait at the SuperLink until they are whole and wanted, so one large reply is in memory
    at a time. `sources` are the hashes of the server's plug-ins, for sites to compare with theirs.
    """

    def __init__(self, grid: Grid, sources: Mapping[str, str]) -> None:
        self._grid, self._sources, self._mailbox = grid, sources, Mailbox(grid)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        began, questions, mailbox = time.monotonic(), list(messages), self._mailbox
        packer = Packer(self._sources, _shared(questions))
        waiting = [_Delivery(question, mailbox, packer) for question in questions]
        names = mailbox.post(delivery.copy() for delivery in waiting)
        for delivery, name in zip(waiting, names, strict=True):
            delivery.follow(name)
            set_message_id(delivery.question, name)
        looked = began

        def note_replies() -> None:
            nonlocal looked
            if unanswered := {each.sent: each for each in waiting if each.upload is None}:
                for name, upload in mailbox.announced(list(unanswered)).items():
                    if name in unanswered:
                        unanswered[name].upload = upload
            looked = time.monotonic()

        while waiting:
            late = timeout is not None and time.monotonic() - began >= timeout
            note_replies()
            for delivery in list(waiting):
                if reply := delivery.advance():
                    waiting.remove(delivery)
                    yield reply
                    del reply
                    if time.monotonic() - looked > _MOMENT:
                        note_replies()  # the SuperLink drops one that is unnoticed when time is up
            if late or not waiting:
                break
            time.sleep(max(_SOONEST, min(_LATEST, (time.monotonic() - began) / 10)))
        for delivery in waiting:
            delivery.discard()


@dataclass
class _Delivery:
    """One question, on its way to a site and back.

    The SuperLink hands a message out once, whether or not the site hears it. A site downloads its
    messages in order. So while a question lies there, small probes are sent after it, and if one
    of those is downloaded first, the question was lost. A slow download is never repeated.
    """

    question: Message
    mailbox: Mailbox
    packer: Packer
    upload: Announcement | None = None
    _vanished: bool = False

    def copy(self) -> Message:
        content = self.packer.packed(self.question.content)
        return self._message(content, self.question.metadata.message_type)

    def follow(self, sent: str) -> None:
        """Wait from now on for the reply to the copy with this ID."""
        self.sent, self.upload = sent, None
        self._probe: str | None = None
        self._pause = _FIRST_PROBE
        self._next_probe = time.monotonic() + self._pause

    def advance(self) -> Message | None:
        if self.upload is None:
            self._chase()
            return None
        if (result := self._download(self.upload)) is None:
            return None
        if isinstance(result, Error):
            self.discard()
            if result.code == VANISHED and not self._vanished and self._left() > _LATEST:
                self._vanished = True
                self._send()
                return None
        return Message(result, reply_to=self.question)

    def discard(self) -> None:
        self.mailbox.discard(self.sent)
        if self.upload is not None:
            self.mailbox.discard(self.upload.tree.object_id)

    def _send(self) -> None:
        self.follow(*self.mailbox.post([self.copy()]))

    def _chase(self) -> None:
        overtaken = self._probe is not None and not self.mailbox.holds(self._probe)
        if not (overtaken or time.monotonic() > self._next_probe):
            return
        if not self.mailbox.holds(self.sent) or self._left() < _LATEST:
            self._probe, self._next_probe = None, float("inf")
        elif overtaken:
            lost = self.sent
            self._send()
            self.mailbox.discard(lost)  # only now, so that its arrays need no second upload
        else:
            (self._probe,) = self.mailbox.post([self._message(probe(), MessageType.QUERY)])
            self._pause *= 2
            self._next_probe = time.monotonic() + self._pause

    def _download(self, upload: Announcement) -> RecordDict | Error | None:
        try:
            if (reply := self.mailbox.download(upload)) is None:
                return None
            return reply.error if reply.has_error() else unpacked(reply.content)
        except FileNotFoundError:
            return Error(VANISHED, "its upload broke off")
        except (KeyError, ValueError) as error:  # ours and Flower's, for what cannot be read
            return Error(Code.FAILED, f"the server: {error}")

    def _message(self, content: RecordDict, kind: str) -> Message:
        node, ttl = self.question.metadata.dst_node_id, max(self._left(), _MOMENT)
        return Message(content, node, kind, ttl=ttl)

    def _left(self) -> float:
        about = self.question.metadata
        return about.created_at + about.ttl - time.time()


def _shared(questions: list[Message]) -> list[ArrayRecord]:
    records = [r for q in questions for r in q.content.values() if isinstance(r, ArrayRecord)]
    uses = Counter(map(id, records))
    return list({id(record): record for record in records if uses[id(record)] > 1}.values())

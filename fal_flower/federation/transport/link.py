"""A SuperLink's grid, as our own two apps use it."""

import threading
import time
from collections.abc import Iterable, Iterator
from queue import Empty, SimpleQueue

from flwr.app import Error, Message
from flwr.serverapp import Grid

from fal_flower.federation.transport.messages import Code
from fal_flower.federation.transport.packing import packed, unpacked
from fal_flower.support.errors import InputError

_SOONEST, _LATEST = 0.2, 3.0  # seconds between looks; Flower's own grid always waits the longer
_LOOKS_A_SECOND = 20  # for all sites together


class Link:
    """Packs messages, and yields each reply as it arrives.

    Each is awaited by a thread of its own. Flower waits minutes for a reply that is half uploaded,
    and that must hold up neither the others nor the deadline.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        began, questions, over = time.monotonic(), list(messages), threading.Event()
        arrived: SimpleQueue[Message | Exception] = SimpleQueue()
        soonest = max(_SOONEST, len(questions) / _LOOKS_A_SECOND)

        def watch(question: Message, ids: list[str]) -> None:
            try:
                while not over.wait(max(soonest, min(_LATEST, (time.monotonic() - began) / 10))):
                    for reply in self._grid.pull_messages(ids):
                        return arrived.put(_opened(reply, question))
            except Exception as error:  # it is raised again in the caller's thread
                arrived.put(error)

        try:
            for question in questions:
                question.content = packed(question.content)
                ids = list(self._grid.push_messages([question]))
                threading.Thread(target=watch, args=(question, ids), daemon=True).start()
            for _ in questions:
                left = timeout and max(0, began + timeout - time.monotonic())
                if isinstance(result := arrived.get(timeout=left), Exception):
                    raise result
                yield result
        except Empty:
            return
        finally:
            over.set()


def _opened(reply: Message, question: Message) -> Message:
    try:
        if reply.has_content():
            reply.content = unpacked(reply.content)
    except InputError as error:
        return Message(Error(Code.FAILED, f"the server: {error}"), reply_to=question)
    return reply

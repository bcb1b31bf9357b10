"""A SuperLink's grid, as our own two apps use it."""

import time
from collections.abc import Iterable, Iterator

from flwr.app import Error, Message
from flwr.serverapp import Grid

from fal_flower.federation.messages import Code
from fal_flower.federation.packing import packed, unpacked
from fal_flower.support.errors import InputError

_SOONEST, _LATEST = 0.2, 3.0  # seconds between looks; Flower's own grid always waits the longer


class Link:
    """Packs messages, and yields each reply as it arrives."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        began, asked = time.monotonic(), dict[str, Message]()
        for message in messages:
            message.content = packed(message.content)
            asked |= dict.fromkeys(self._grid.push_messages([message]), message)
        while asked and (waited := time.monotonic() - began) < (timeout or float("inf")):
            time.sleep(min(_LATEST, max(_SOONEST, waited / 10)))
            for reply in self._grid.pull_messages(list(asked)):
                question = asked.pop(reply.metadata.reply_to_message_id)
                try:
                    if reply.has_content():
                        reply.content = unpacked(reply.content)
                except InputError as error:
                    reply = Message(Error(Code.FAILED, f"the server: {error}"), reply_to=question)
                yield reply

"""A ServerApp's connection to its SuperLink, in smaller steps than Flower's grid offers."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from flwr.app import Message
from flwr.common import serde
from flwr.common.constant import ErrorCode
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PushAppMessagesRequest
from flwr.serverapp import Grid
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer

from fal_flower.support.internals import inline

VANISHED = ErrorCode.MESSAGE_UNAVAILABLE
"""The SuperLink's error for a message, or a reply, that it no longer has."""


class Announcement(NamedTuple):
    """A reply as Flower's protocol has it. The head of an inline one holds its content."""

    head: Any
    tree: Any


class Mailbox:
    """The SuperLink holds a message as a tree of objects, until its receiver confirms it.

    A small one goes `inline` instead. No method waits long for a site.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid: Any = grid
        self._take_inline: set[int] = set()  # those that send it; a stock SuperNode does neither

    def post(self, messages: Iterable[Message]) -> list[str]:
        """Return the messages' IDs. Those that go inline share one request."""
        small, posted = [], []
        for message in messages:
            posted.append(message.metadata)
            if message.metadata.dst_node_id in self._take_inline and inline.fits(message):
                small.append(message)
                continue
            try:
                self._grid.push_messages([message])
            except transfer.ObjectPushError:  # Flower refuses an object that it got twice
                self._grid.push_messages([message])
        if small:
            request = PushAppMessagesRequest(**inline.announcement(small))
            self._grid._runtime_client.PushMessages(request)
        return [about.message_id for about in posted]

    def holds(self, message_id: str) -> bool:
        """Whether the message has yet to be downloaded."""
        try:
            self._pull(message_id)
        except transfer.ObjectPullError:
            return False
        return True

    def discard(self, message_id: str) -> None:
        self._grid._runtime_client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=self._grid.node, run_id=self._grid.run.run_id, message_object_id=message_id
            )
        )

    def announced(self, message_ids: list[str]) -> dict[str, Announcement]:
        """Return the new replies, by the message that each answers. Each comes once."""
        found = self._grid._runtime_client.PullMessages(
            PullAppMessagesRequest(message_ids=message_ids)
        )
        pairs = zip(found.messages_list, found.message_object_trees, strict=True)
        return {head.metadata.reply_to_message_id: Announcement(head, tree) for head, tree in pairs}

    def download(self, reply: Announcement) -> Message | None:
        """Return None during the upload, and raise `FileNotFoundError` if that was given up."""
        head, tree = reply
        if inline.is_inline(head.HasField("content"), tree):
            self._take_inline.add(head.metadata.src_node_id)
            return serde.message_from_proto(head)
        try:
            self._pull(tree.object_id)  # a site uploads the root last
            names = dict.fromkeys(part.object_id for part in objects.iterate_object_tree(tree))
            contents = {name: self._pull(name) for name in names}
        except transfer.ObjectUnavailableError:
            return None
        except transfer.ObjectPullError:
            raise FileNotFoundError(tree.object_id) from None
        self.discard(tree.object_id)
        return cast("Message", transfer.inflate_object_from_contents(tree.object_id, contents))

    def _pull(self, name: str) -> bytes:
        place = self._grid.node, self._grid.run.run_id
        pull = calls.make_pull_object_fn_protobuf(self._grid._runtime_client.PullObject, *place)
        return pull(name)

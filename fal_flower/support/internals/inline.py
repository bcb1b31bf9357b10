"""A small message travels inline: whole, in the request that announces it.

Flower otherwise spends two requests on each object of a message, which has ten or more.
"""

import time
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.common import serde
from flwr.proto.message_pb2 import ObjectTree

from fal_flower.support.internals import set_message_id

_MOST_BYTES = 2**20  # the server may hold this much for every site at once
_DELETE_EXPIRED = "DELETE FROM message_ins WHERE created_at + ttl < :now"


def fits(message: Message) -> bool:
    if message.has_error():
        return False
    sizes = [
        # A ConfigRecord's own count fails on an empty string.
        record.count_bytes() if isinstance(record, ArrayRecord) else len(record.deflate())
        for record in message.content.values()
    ]
    return sum(sizes) <= _MOST_BYTES


def announcement(messages: list[Message]) -> dict[str, Any]:
    """Give the messages their IDs, and return the fields of a request that pushes them."""
    for message in messages:
        set_message_id(message, message.object_id)
    return {
        "messages_list": [serde.message_to_proto(message) for message in messages],
        "message_object_trees": [ObjectTree(object_id=m.metadata.message_id) for m in messages],
    }


def is_inline(has_content: bool, tree: Any) -> bool:
    return has_content and not tree.children


def take_inline(state: Any) -> None:
    """Make a SuperLink's state take inline messages, which Flower's table of messages can hold.

    Flower looks for every message in its store of objects too. There a name in memory stands in
    for an inline one, until a site confirms the question or the ServerApp is given the reply.
    """
    objects, questions, replies = state.object_store, set[str](), set[str]()
    their_store, their_tree = state.store_message_and_object_tree, objects.get_object_tree
    their_get, their_delete = objects.get, objects.delete

    def store(message: Message, tree: Any, session_id: str) -> Any:
        is_reply = bool(message.metadata.reply_to_message_id)
        with state.session():
            if not is_reply:  # Flower keeps unanswered ones until the run ends, and scans them all
                state.query(_DELETE_EXPIRED, {"now": time.time()})
            if not is_inline(message.has_content(), tree):
                return their_store(message, tree, session_id)
            state._cleanup_push_session(session_id, cleanup_messages=False)  # no upload follows
            name = (state.store_message_res if is_reply else state.store_message_ins)(message)
            if name is None:
                return False, []
            (replies if is_reply else questions).add(name)
            return True, [name]

    def get_object_tree(name: str) -> Any:
        if name not in questions and name not in replies:
            return their_tree(name)
        replies.discard(name)
        return ObjectTree(object_id=name)

    def get(name: str) -> Any:
        return b"inline" if name in questions else their_get(name)

    def delete(name: str) -> None:
        if name in questions:
            questions.discard(name)
        else:
            their_delete(name)

    state.store_message_and_object_tree = store
    objects.get_object_tree, objects.get, objects.delete = get_object_tree, get, delete

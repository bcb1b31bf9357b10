"""A small message travels inline: whole, in the request that announces it.

Flower otherwise spends two requests on each object of a message, which has ten or more. The root
of an inline message is registered but never uploaded, so that it can be confirmed as any other.
"""

from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.common import serde
from flwr.proto.message_pb2 import ObjectTree

from fal_flower.support.internals import set_message_id

_MOST_BYTES = 2**20  # the server may hold this much for every site at once


def fits(message: Message) -> bool:
    if message.has_error():
        return False
    sizes = [
        # A ConfigRecord's own count fails on an empty string.
        record.count_bytes() if isinstance(record, ArrayRecord) else len(record.deflate())
        for record in message.content.values()
    ]
    return sum(sizes) <= _MOST_BYTES


def announcement(message: Message) -> dict[str, Any]:
    """Give the message its ID, and return the fields of a request that pushes it."""
    set_message_id(message, message.object_id)
    return {
        "messages_list": [serde.message_to_proto(message)],
        "message_object_trees": [ObjectTree(object_id=message.metadata.message_id)],
    }


def is_inline(has_content: bool, tree: Any) -> bool:
    return has_content and not tree.children

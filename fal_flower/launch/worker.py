"""What runs on a Ray worker."""

import gc

from flwr.app import Context, Message

from fal_flower.assembly import plugins
from fal_flower.data.labelled import Splits
from fal_flower.support import siblings

_LARGE = 2**23  # bytes


def answer(message: Message, context: Context, shard: Splits) -> Message:
    """Give a message to the ClientApp, with the data already in hand."""
    from fal_flower.federation.client_app import make_client_app

    return make_client_app(lambda *_: shard)(message, context)


class Worker:
    """A Ray actor that serves any client."""

    def __init__(self, plugin_folders: list[str]) -> None:
        siblings.pin()
        plugins.search_in(plugin_folders)

    def answer(self, message: Message, context: Context, shard: Splits) -> Message:
        if message.content.array_records["arrays"].count_bytes() > _LARGE:
            gc.collect()
        return answer(message, context, shard)

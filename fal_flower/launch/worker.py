"""What runs on a Ray worker."""

from flwr.app import Context, Message

from fal_flower.assembly import plugins
from fal_flower.data.labelled import Splits
from fal_flower.support import siblings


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
        reply = answer(message, context, shard)
        for record in message.content.array_records.values():
            record.clear()  # it is in a reference cycle, and would hold a model until a collection
        return reply

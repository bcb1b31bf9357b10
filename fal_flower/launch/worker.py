"""What runs on a Ray worker."""

import pickle

from flwr.app import ArrayRecord, Context, Message

from fal_flower import plugins
from fal_flower.data.examples import Splits
from fal_flower.federation.transport.messages import FROZEN
from fal_flower.plugins import objects
from fal_flower.support import siblings
from fal_flower.support.compute import usable_gpus


def answer(
    message: Message, context: Context, shard: Splits, frozen: ArrayRecord | None
) -> Message:
    """Give a message to the ClientApp, with the data and the frozen weights already in hand."""
    from fal_flower.federation.client_app import make_client_app

    if frozen:
        context.state[FROZEN] = frozen
    return make_client_app(lambda *_: shard)(message, context)


class Worker:
    """A Ray actor that serves any client. `parts` is the caller's objects, from `shipping`."""

    def __init__(self, plugin_folders: list[str], parts: bytes) -> None:
        siblings.pin()
        plugins.search_in(plugin_folders)
        objects.HELD.update(pickle.loads(parts))

    def has_gpu(self) -> bool:
        return bool(usable_gpus())

    def answer(
        self, message: Message, context: Context, shard: Splits, frozen: ArrayRecord | None
    ) -> Message:
        reply = answer(message, context, shard, frozen)
        for record in (*message.content.array_records.values(), frozen or ArrayRecord()):
            record.clear()  # it is in a reference cycle, and would hold a model until a collection
        return reply

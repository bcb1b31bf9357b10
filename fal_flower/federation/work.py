"""A client's answer to a train or evaluate message."""

import time
from typing import cast

from flwr.app import ConfigRecord, Message, MetricRecord

from fal_flower.assembly.client import build_client
from fal_flower.config.schema import Config
from fal_flower.data.images import Splits
from fal_flower.support.compute import reproducibly
from fal_flower.support.logged import collecting


def work(message: Message, config: Config, shard: Splits, client: int) -> Message:
    instructions = message.content.config_records["config"]
    classes = cast("list[str]", instructions["classes"])
    round_number = cast("int", instructions["server-round"])
    start = time.perf_counter()
    with reproducibly(config.threads), collecting() as logged:
        worker = build_client(config, shard, classes, client, round_number)
        reply = worker.reply(message)
    device = next(worker.model.parameters()).device.type
    reply.content["site"] = ConfigRecord(
        {"fingerprint": shard.fingerprint, "device": device, "seconds": time.perf_counter() - start}
    )
    if means := logged.means():
        reply.content["logged"] = MetricRecord({**means})
    return reply

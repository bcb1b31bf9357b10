"""A client's answer to a train or evaluate message."""

import time
from typing import cast

from flwr.app import ConfigRecord, Message, MetricRecord

from fal_flower.assembly.client import build_client
from fal_flower.config.schema import Config
from fal_flower.data.inputs import Task
from fal_flower.data.labelled import Splits
from fal_flower.federation.messages import counting
from fal_flower.support.compute import reproducibly
from fal_flower.support.logged import collecting


def work(message: Message, config: Config, shard: Splits, client: int) -> Message:
    instructions = message.content.config_records["config"]
    task = Task.model_validate_json(str(instructions["task"]))
    round_number = cast("int", instructions["server-round"])
    start = time.perf_counter()
    with reproducibly(config.threads), collecting() as logged:
        worker = build_client(config, shard, task, client, round_number)
        reply = worker.reply(message)
    device = next(worker.model.parameters()).device.type
    reply.content["site"] = ConfigRecord(
        {"fingerprint": shard.fingerprint, "device": device, "seconds": time.perf_counter() - start}
    )
    if worker.scores:
        reply.content["counts"] = counting(worker.scores, task.input.encode(shard.test))
    if means := logged.means():
        reply.content["logged"] = MetricRecord({**means})
    return reply

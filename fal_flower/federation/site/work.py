"""A client's answer to a message that brings a model."""

import time
from contextlib import suppress
from functools import lru_cache
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict

from clients.fast.fallbacks import collecting_fallbacks, fallback_warning
from fal_flower import plugins
from fal_flower.assembly.client import build_client
from fal_flower.assembly.trial import try_model
from fal_flower.config.schema import Config
from fal_flower.data.examples import Splits
from fal_flower.data.inputs import Task
from fal_flower.federation.transport.messages import FROZEN, Code, counting, site_record
from fal_flower.plugins.logged_metrics import collecting
from fal_flower.support.compute import reproducibly
from strategies.replies import to_arrays


def trial(message: Message, config: Config, shard: Splits) -> Message:
    weights = to_arrays(message.content.array_records["arrays"])
    with reproducibly(config.threads):
        found = try_model(config, shard, _task(message), weights)
    record = ConfigRecord({"fingerprint": shard.fingerprint, "findings": found.model_dump_json()})
    return Message(RecordDict({"site": record}), reply_to=message)


def work(
    message: Message, config: Config, shard: Splits, client: int, frozen: ArrayRecord | None
) -> Message:
    instructions, task = message.content.config_records["config"], _task(message)
    if instructions.get(FROZEN) and not frozen:
        return Message(Error(Code.FORGOTTEN, "it lacks the frozen weights"), reply_to=message)
    round_number = cast("int", instructions["server-round"])
    start = time.perf_counter()
    with reproducibly(config.threads), collecting() as logged, collecting_fallbacks() as reasons:
        worker = build_client(config, shard, task, client, round_number)
        worker.frozen = to_arrays(frozen) if frozen else {}
        reply = worker.reply(message)
    device = next(worker.model.parameters()).device.type
    reply.content["site"] = ConfigRecord(
        {"fingerprint": shard.fingerprint, "device": device, "seconds": time.perf_counter() - start}
    )
    if reasons:
        site_record(reply.content)["fallback"] = fallback_warning(reasons)
    if round_number == 1 and not worker.scores and plugins.imports_code(config):
        from fal_flower.assembly.cost import flops_per_example

        # A report counts our own parts itself, but imports nobody else's.
        with suppress(Exception), reproducibly(config.threads):  # it is not worth a failed run
            flops = flops_per_example(
                config, task.input.shape, len(task.labels), pretrained=task.pretrained
            )
            site_record(reply.content)["flops"] = flops
    if worker.scores:
        reply.content["counts"] = counting(worker.scores, task.input.encode(shard.test))
    if means := logged.means():
        reply.content["logged"] = MetricRecord({**means})
    return reply


def _task(message: Message) -> Task:
    return _parsed(str(message.content.config_records["config"]["task"]))


@lru_cache(maxsize=1)
def _parsed(task: str) -> Task:
    """Every message brings the same one, which is long for a wide table."""
    return Task.model_validate_json(task)

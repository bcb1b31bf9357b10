"""The ClientApp. It imports torch late, since a stock SuperNode starts a process a message."""

import logging
import traceback
from collections.abc import Callable
from typing import TypeAlias

from flwr.app import Context, Error, Message, MessageType, UserConfig
from flwr.clientapp import ClientApp

from fal_flower import plugins
from fal_flower.config.parse import validate
from fal_flower.config.schema import Config
from fal_flower.data.examples import Splits
from fal_flower.data.facts import SiteFacts
from fal_flower.data.shards import cached_shards, site_shard
from fal_flower.federation.transport.messages import FROZEN, TRIAL, Code, describing
from fal_flower.federation.transport.packing import STAMP, packed, unpacked
from fal_flower.support import internals
from fal_flower.support.errors import InputError, RunError
from fal_flower.support.wording import counted

LoadShard: TypeAlias = Callable[[Config, UserConfig], Splits]


def make_client_app(shard_of: LoadShard) -> ClientApp:
    def answer(message: Message, context: Context, config: Config) -> Message:
        node, kind = context.node_config, message.metadata.message_type
        client, shard = _client_number(node), shard_of(config, node)
        if kind == MessageType.QUERY:
            return Message(describing(_facts(shard, client, node)), reply_to=message)
        from fal_flower.federation.site.work import trial, work

        if kind == TRIAL:
            return trial(message, config, shard)
        if FROZEN in message.content:
            context.state[FROZEN] = message.content[FROZEN]
        return work(message, config, shard, client, context.state.array_records.get(FROZEN))

    def handle(message: Message, context: Context) -> Message:
        config = Config()
        try:
            if linked := STAMP in message.content:
                message.content = unpacked(message.content)
            reply = answer(message, context, config := validate(context.run_config))
            if linked and reply.has_content():
                reply.content = packed(reply.content)
        except (Exception, SystemExit) as error:  # Flower's own reply would lose the type and site
            return Message(_report(error, config, context.node_config), reply_to=message)
        return reply

    app = ClientApp()
    for register in (app.query, app.train, app.evaluate):
        register()(handle)
    app.query(TRIAL.partition(".")[2])(handle)
    return app


def load_shard(config: Config, node: UserConfig) -> Splits:
    if not _holds_a_partition(node):
        if not node.get("data-path"):
            raise InputError("""its node config has no data-path; add data-path="/path/to/data" """)
        return site_shard(str(node["data-path"]), config)
    if len(shards := cached_shards(config)) != config.clients:
        raise InputError(f"the data has {len(shards)} sites; set clients={len(shards)}")
    if node["num-partitions"] != config.clients:
        raise InputError(
            f"Flower simulates {node['num-partitions']} nodes, but clients={config.clients}; add "
            f"--federation-config 'num-supernodes={config.clients} client-resources-num-cpus=1'"
        )
    return shards[_client_number(node)]


def _facts(shard: Splits, client: int, node: UserConfig) -> SiteFacts:
    """A real site keeps its remarks in its own log, since they name files."""
    facts = SiteFacts.of(shard, client)
    remarks = [*(f"Not read: {text}" for text in facts.unread), *facts.warnings]
    if _holds_a_partition(node) or not remarks:
        return facts
    for remark in remarks:
        logging.getLogger("flwr").warning("%s", remark)
    told = f"The log of site {facts.name} has {counted(len(remarks), 'remark')} on its data"
    return facts.model_copy(update={"unread": (), "warnings": (told,)})


def _holds_a_partition(node: UserConfig) -> bool:
    """Whether the node's data is its part of `dataset`, and so no secret from the server."""
    return "num-partitions" in node and "data-path" not in node


def _client_number(node: UserConfig) -> int:
    if not (number := str(node.get("partition-id", ""))).isdecimal():
        raise InputError("its node config needs a partition-id, a whole number from 0")
    return int(number)


def _report(error: BaseException, config: Config, node: UserConfig) -> Error:
    ours = isinstance(error, InputError | RunError)
    reason = str(error).strip() if ours else plugins.blamed(config, error)
    if not _holds_a_partition(node):
        logging.getLogger("flwr").error(reason, exc_info=None if ours else error)
        reason = f"site {node.get('partition-id', '?')}: {reason}"
    elif not isinstance(error, InputError):
        reason += "\n" + "".join(traceback.format_exception(error))
    return Error(Code.BAD_INPUT if isinstance(error, InputError) else Code.FAILED, reason)


# Flower's simulation imports this module just before it starts Ray: our one chance to act.
if internals.in_flower_simulation():
    internals.keep_ray_on_loopback()

app = make_client_app(load_shard)

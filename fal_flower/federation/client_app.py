"""The ClientApp. It imports torch late, since a stock SuperNode starts a process a message."""

import logging
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypeAlias

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fal_flower import plugins
from fal_flower.config.attackers import refuse_at_real_sites
from fal_flower.config.identity import run_path
from fal_flower.config.parse import validate
from fal_flower.config.schema import Config
from fal_flower.data.examples import Splits
from fal_flower.data.facts import SiteFacts, private_fingerprint, public_facts
from fal_flower.data.shards import cached_shards, site_shard
from fal_flower.federation.site import gate, recounting
from fal_flower.federation.transport.messages import (
    DELIVERY,
    FROZEN,
    HANDOVER,
    QUERIES,
    RECOUNT,
    TRIAL,
    Code,
    RunBrief,
    describing,
    read_arrays,
    read_run_brief,
    read_site_brief,
    site_record,
)
from fal_flower.federation.transport.packing import STAMP, packed, unpacked
from fal_flower.privacy.terms import NODE_KEY, check_task, terms_of
from fal_flower.runs.ledger import check_simulated_data, fix_split, site_secret
from fal_flower.runs.site_ledger import folder_ledger, holding_ledger, ledger_path
from fal_flower.runs.stores import STORES, FolderStore, SiteStore, Store, simulated_store
from fal_flower.support import internals
from fal_flower.support.errors import BudgetSpentError, InputError, PublicError, RunError
from fal_flower.support.wording import counted
from strategies.secure.protocol import SECURE

if TYPE_CHECKING:
    from fal_flower.federation.site.secure import SecureSite

LoadShard: TypeAlias = Callable[[Config, UserConfig], Splits]

_DEFAULTS = Config()


def make_client_app(shard_of: LoadShard, store: Store | None = None) -> ClientApp:
    """Without a `store`, each site opens its own."""

    def answer(message: Message, context: Context, config: Config) -> RecordDict | Error:
        node, kind = context.node_config, message.metadata.message_type
        terms, real = terms_of(node), not _holds_a_partition(node)
        if real:
            refuse_at_real_sites(config)
            terms.admit(config, required=NODE_KEY in node)
        client, shard = _client_number(node), shard_of(config, node)
        exact, scored = terms.scoring(config, real=real) == "exact", terms.scores != "none"
        if real and config.private:
            fix_split(_real_store(node), shard, config)
        if kind == MessageType.QUERY:
            facts = _facts(shard, client, node)
            if config.private:
                facts = public_facts(shard, config, client, exact=exact, scored=scored)
            if config.private and not real:
                check_simulated_data(store or _simulated_store(config, client), shard)
            return describing(facts)
        known_by = shard.fingerprint
        if config.private:
            known_by = private_fingerprint(shard, config, scored=scored)
        if kind == SECURE:
            reply: RecordDict | Error = _secure_site(config, context).answer(message.content)
        elif kind == RECOUNT:
            reply = recounting.recount(message.content, context.state)
        else:
            recounting.forget(context.state)
            reply = work_on(message, context, config, shard, known_by)
        if not isinstance(reply, Error):
            reply = gate.released(reply, exact_scores=exact) if config.private else reply
            reply["site"] = ConfigRecord({**site_record(reply), "fingerprint": known_by})
        return reply

    def work_on(
        message: Message, context: Context, config: Config, shard: Splits, fingerprint: str
    ) -> RecordDict | Error:
        from fal_flower.federation.site import delivery, private, private_scores, work

        node, kind, content = context.node_config, message.metadata.message_type, message.content
        if FROZEN in content:
            context.state[FROZEN] = content[FROZEN]
        client, run, site = _client_number(node), read_run_brief(content), read_site_brief(content)
        if not (frozen := read_arrays(context.state, FROZEN)) and run.roles.frozen:
            return Error(Code.FORGOTTEN, "it lacks the frozen weights")
        own = SiteStore(store or _open_store(config, node, run), run.run, client)
        train: Callable[[work.Request], RecordDict] = work.train
        evaluate: Callable[[work.Request], RecordDict] = partial(work.evaluate, state=context.state)
        if config.private:
            check_task(run.task, shard, config)
            terms = terms_of(node)
            scores = terms.scoring(config, real=not _holds_a_partition(node))
            train = partial(private.train, terms=terms)
            evaluate = partial(private_scores.evaluate, score=evaluate, scores=scores, terms=terms)
        if config.secure_aggregation:
            if kind == HANDOVER:
                raise InputError("under secure aggregation, it takes no state from the server")
            train = partial(_secure_site(config, context).train, train)
        data_path = str(node.get("data-path", ""))
        answers: dict[str, Callable[[work.Request], RecordDict]] = {
            MessageType.TRAIN: train,
            MessageType.EVALUATE: evaluate,
            TRIAL: work.trial,
            HANDOVER: work.take_over,
            DELIVERY: partial(delivery.keep_model, data_path=data_path, fingerprint=fingerprint),
        }
        return answers[kind](work.Request(content, run, site, config, shard, client, frozen, own))

    def handle(message: Message, context: Context) -> Message:
        config = _DEFAULTS
        try:
            if linked := STAMP in message.content:
                message.content = unpacked(message.content)
            config = _config(*context.run_config.items())
            with _own_ledger(config, context.node_config):
                reply = answer(message, context, config)
            if linked and not isinstance(reply, Error):
                reply = packed(reply)
        except (Exception, SystemExit) as error:  # Flower's own reply would lose the type and site
            reply = _report(error, config, context.node_config)
        return Message(reply, reply_to=message)

    app = ClientApp()
    for register in (app.query, app.train, app.evaluate):
        register()(handle)
    for kind in QUERIES:
        app.query(kind.partition(".")[2])(handle)
    return app


def load_shard(config: Config, node: UserConfig) -> Splits:
    if not _holds_a_partition(node):
        if not node.get("data-path"):
            raise InputError("""its node config has no data-path; add data-path="/path/to/data" """)
        secret = site_secret(_real_store(node)) if config.private and config.protects_data else b""
        return site_shard(str(node["data-path"]), config, secret=secret)
    if len(shards := cached_shards(config)) != config.clients:
        raise InputError(f"the data has {len(shards)} sites; set clients={len(shards)}")
    if node["num-partitions"] != config.clients:
        raise InputError(
            f"Flower simulates {node['num-partitions']} nodes, but clients={config.clients}; add "
            f"--federation-config 'num-supernodes={config.clients} client-resources-num-cpus=1'"
        )
    return shards[_client_number(node)]


@lru_cache(maxsize=1)
def _config(*keys: tuple[str, object]) -> Config:
    return validate(dict(keys))


def _open_store(config: Config, node: UserConfig, run: RunBrief) -> FolderStore:
    """A real site's store is in its own folder, wherever the server says that the run is."""
    if _holds_a_partition(node) and not run.store_id:
        return _simulated_store(config, _client_number(node))
    # A private run must not open what a run without noise has stored.
    return _real_store(node, "private-" * config.private + run.store_id)


def _simulated_store(config: Config, client: int) -> FolderStore:
    return simulated_store(run_path(config, internals.flower_home()), client)


def _real_store(node: UserConfig, store_id: str = "") -> FolderStore:
    home, client, data = internals.flower_home(), _client_number(node), node.get("data-path")
    ledger = ledger_path(str(data)) if data else folder_ledger(home, client)
    return FolderStore(home / STORES / store_id / str(client), ledger)


def _own_ledger(config: Config, node: UserConfig) -> AbstractContextManager[object]:
    if not (config.private and node.get("data-path")):
        return nullcontext()
    data, capped = str(node["data-path"]), bool(terms_of(node).cap)
    return holding_ledger(data, internals.flower_home(), _client_number(node), capped=capped)


def _secure_site(config: Config, context: Context) -> "SecureSite":
    from fal_flower.federation.site.identity import real_identity, simulated_identity
    from fal_flower.federation.site.secure import SecureSite

    client = _client_number(node := context.node_config)
    if _holds_a_partition(node):
        return SecureSite(simulated_identity(client, config.clients), context.state, None)
    identity, sums = real_identity(client, node)
    return SecureSite(identity, context.state, sums)


def _facts(shard: Splits, client: int, node: UserConfig) -> SiteFacts:
    """A real site keeps its remarks in its own log, since they name files."""
    facts = SiteFacts.of(shard, client)
    remarks = [*(f"Not read: {text}" for text in facts.unread), *facts.warnings]
    if not _holds_a_partition(node) and remarks:
        for remark in remarks:
            logging.getLogger("flwr").warning("%s", remark)
        told = f"The log of site {facts.name} has {counted(len(remarks), 'remark')} on its data"
        facts = facts.model_copy(update={"unread": (), "warnings": (told,)})
    return facts


def _holds_a_partition(node: UserConfig) -> bool:
    """Whether the node's data is its part of `dataset`, and so no secret from the server."""
    return "num-partitions" in node and "data-path" not in node


def _client_number(node: UserConfig) -> int:
    if not (number := str(node.get("partition-id", ""))).isdecimal():
        raise InputError("its node config needs a partition-id, a whole number from 0")
    return int(number)


def _report(error: BaseException, config: Config, node: UserConfig) -> Error:
    if isinstance(error, BudgetSpentError):
        return Error(Code.SPENT, str(error))
    ours = isinstance(error, InputError | RunError)
    reason = str(error).strip() if ours else plugins.blamed(config, error)
    if not _holds_a_partition(node):
        logging.getLogger("flwr").error(reason, exc_info=None if ours else error)
        if (config.private or NODE_KEY in node) and not isinstance(error, PublicError):
            return Error(Code.FAILED, f"site {node.get('partition-id', '?')}: {gate.WITHHELD}")
        reason = f"site {node.get('partition-id', '?')}: {reason}"
    elif not isinstance(error, InputError):
        reason += "\n" + "".join(traceback.format_exception(error))
    return Error(Code.BAD_INPUT if isinstance(error, InputError) else Code.FAILED, reason)


# Flower's simulation imports this module just before it starts Ray: our one chance to act.
if internals.in_flower_simulation():
    internals.keep_ray_on_loopback()

app = make_client_app(load_shard)

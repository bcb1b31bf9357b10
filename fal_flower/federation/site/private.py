"""A site's training under `privacy=example`: within its budget, and charged before it replies."""

import hashlib
import logging
from collections.abc import Sequence

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from clients.private.mechanism import DPSGD, noisy_counts
from fal_flower.assembly.client import Noise
from fal_flower.config.identity import changed_keys
from fal_flower.config.privacy import LEAST_NOISE, MOST_NOISE, noise_secret
from fal_flower.data.splitting import take_validation
from fal_flower.federation.site import work
from fal_flower.federation.site.gate import NOISED, released
from fal_flower.federation.site.work import Request
from fal_flower.federation.transport.messages import NOISY_COUNTS, read_arrays, site_record
from fal_flower.privacy.accounting import Charge, epsilon
from fal_flower.privacy.guarantee import COUNTS_NOISE, Workload, shown
from fal_flower.privacy.terms import PrivacyTerms
from fal_flower.runs.checkpoint import checksum
from fal_flower.runs.ledger import Account, Ledger, read_ledger
from fal_flower.support.errors import PublicError
from strategies.replies import records_of, to_arrays, to_record


def train(request: Request, terms: PrivacyTerms) -> RecordDict:
    """A request that comes again gets the same reply, so that an interruption costs nothing."""
    config, site, store = request.config, request.site, request.store.store
    ledger, asked = read_ledger(store), _hash_of(request)
    if ledger.request == asked:
        return _kept_reply(ledger)
    if not LEAST_NOISE <= site.noise <= 2 * MOST_NOISE or site.noise != (
        config.dp_noise or site.noise
    ):
        raise PublicError("the server's instruction does not have the noise that the run needs")
    account = ledger.runs.setdefault(request.run.store_id, Account())
    load = Workload.of(config, site.keys, len(request.shard.train))
    counts = load.counts_classes and account.labels != request.run.task.labels
    once = [Charge(COUNTS_NOISE * site.noise, 1.0, 1)] * counts
    rounds_left = max(1, site.rounds - account.rounds)
    ahead = [*once, Charge(site.noise, load.rate, rounds_left * load.uses)]
    _check_budget(config.dp_epsilon, config.dp_delta, account.charges, ahead, "dp-epsilon")
    _check_budget(terms.epsilon, terms.delta, ledger.charges, ahead, "the cap in its site.toml")
    if terms.epsilon and not account.rounds:
        total = shown(epsilon([*ledger.charges, *ahead], terms.delta))
        logging.getLogger("flwr").info(
            "This run takes ε to %s, of %g allowed", total, terms.epsilon
        )
    request.kept()  # a lost store is found before anything is charged
    if counts:
        account.labels, account.class_counts = request.run.task.labels, _noisy_counts(request)
    mechanism = DPSGD(site.noise, config.dp_clip, noise_secret(config))
    account.charge([*once, Charge(site.noise, load.rate, load.uses)])

    def pay() -> None:
        store.write_ledger(ledger.encode())

    try:
        # What the store holds can leave in a later round, so it is paid for before it is written.
        reply = work.train(request, Noise(mechanism, account.class_counts, load.figures), pay)
    except (Exception, SystemExit):  # that the noised weights overflowed also says something
        pay()
        raise
    site_record(reply)["charged"] = account.rounds
    if load.counts_classes:
        site_record(reply)[NOISY_COUNTS] = list(account.class_counts)
    _keep_reply(ledger, asked, reply)
    pay()
    return reply


def _check_budget(
    budget: float | None, delta: float, spent: Sequence[Charge], ahead: list[Charge], name: str
) -> None:
    """Judge by the rest of the run, so that a site begins only what it can finish."""
    if budget and (total := epsilon([*spent, *ahead], delta)) > budget:
        raise PublicError(
            f"it has spent ε = {shown(epsilon(spent, delta))}, and this run would take it to "
            f"{shown(total)} at δ = {delta:g}, above {name}, which is {budget:g}; train "
            f"with a smaller dp-epsilon, or ask the site's owner"
        )


def _noisy_counts(request: Request) -> list[float]:
    config, task = request.config, request.run.task
    kept, _ = take_validation(task.relabelled(request.shard), config, request.client)
    exact = torch.from_numpy(kept.indices(task.labels)).bincount(minlength=len(task.labels))
    secret = hashlib.sha256(noise_secret(config) + str(request.client).encode()).digest()
    return noisy_counts(exact, COUNTS_NOISE * request.site.noise, secret).tolist()


def _hash_of(request: Request) -> str:
    """Cover all that the reply depends on, but for the noise.

    Keys at their defaults are left out, so that a later version's new keys change nothing.
    """
    records = [key for key in records_of(request.content, ArrayRecord) if key != "frozen"]
    arrays = {f"{k}/{n}": a for k in records for n, a in read_arrays(request.content, k).items()}
    site = request.site.keys, request.site.version, request.site.noise
    facts = [changed_keys(request.config), request.run.model_dump(), site, request.round]
    return checksum(facts, {**arrays, **request.frozen})


def _keep_reply(ledger: Ledger, asked: str, reply: RecordDict) -> None:
    safe = released(reply, PrivacyTerms())
    ledger.request, arrays = asked, records_of(safe, ArrayRecord)
    ledger.reply_arrays = {f"{k}/{n}": a for k in arrays for n, a in to_arrays(arrays[k]).items()}
    ledger.reply_figures = {key: dict(safe[key]) for key in ("metrics", "site")}
    ledger.reply_figures[NOISED] = dict(reply[NOISED])


def _kept_reply(ledger: Ledger) -> RecordDict:
    reply = RecordDict(
        {key: MetricRecord(ledger.reply_figures[key]) for key in ("metrics", NOISED)}
    )
    reply["site"] = ConfigRecord(ledger.reply_figures["site"])
    for key in {"arrays", *(name.partition("/")[0] for name in ledger.reply_arrays)}:
        own = (name for name in ledger.reply_arrays if name.startswith(f"{key}/"))
        reply[key] = to_record({n.partition("/")[2]: ledger.reply_arrays[n] for n in own})
    return reply

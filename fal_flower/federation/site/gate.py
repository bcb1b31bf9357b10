"""The gate that all replies pass under `privacy=example`. What it does not list stays behind."""

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fal_flower.data.examples import Splits
from fal_flower.data.facts import SiteFacts, private_fingerprint
from fal_flower.federation.transport.messages import NOISY_COUNTS
from fal_flower.privacy.terms import PrivacyTerms
from strategies.replies import records_of
from strategies.secure.protocol import MASKED, RECORD

NOISED = "noised"
"""The record of the figures that have had noise added, and have been charged for."""

WITHHELD = "it failed. The cause is in its own log, since a message could describe its data"

_HELD_OUT = ("test", "validation")
_SCORES = ("clean-accuracy", "robust-accuracy", "robust-loss")
_COUNTS = ("", "-confusion", "-histograms")
# What follows from noised gradients alone, as the weights do.
_NOISED_ARRAYS = ("arrays", "state-change")
# What the keys and the number of examples decide, and a trial's findings on made-up inputs.
_PUBLIC = {
    "metrics": {"num-examples", "steps"},
    "site": {"device", "stored", "findings", "charged"},
}
# What had noise added, and was charged for, before the site first trained.
_NOISED_ONCE = {"site": {NOISY_COUNTS}}
# What the guarantee does not cover, and says so.
_NOT_COVERED = {
    "metrics": {f"{split}-{score}" for split in _HELD_OUT for score in _SCORES},
    "counts": {"clipped", "unseen", *(split + part for split in _HELD_OUT for part in _COUNTS)},
}


def released(reply: RecordDict, terms: PrivacyTerms) -> RecordDict:
    """Secure aggregation's records hold keys, shares and the masked form of `_NOISED_ARRAYS`."""
    out = RecordDict({key: record for key, record in reply.items() if key in (RECORD, MASKED)})
    for key, arrays in records_of(reply, ArrayRecord).items():
        if key in _NOISED_ARRAYS:
            out[key] = arrays
    for key, kind in (("metrics", MetricRecord), ("site", ConfigRecord), ("counts", ConfigRecord)):
        allowed = _PUBLIC.get(key, set()) | _NOISED_ONCE.get(key, set())
        if terms.scores:
            allowed |= _NOT_COVERED.get(key, set())
        if isinstance(record := reply.get(key), kind):
            fields = {name: value for name, value in record.items() if name in allowed}
            out[key] = kind({**fields, **(reply.get(NOISED, {}) if key == "metrics" else {})})  # type: ignore[dict-item]
    return out


def described(shard: Splits, client: int, terms: PrivacyTerms) -> SiteFacts:
    """Build the description afresh, so that a field that is added to it stays behind."""
    about, declared = shard.about, list(terms.classes)
    name = about.site or str(client)
    return SiteFacts(
        client=client,
        name=name,
        shape=shard.train.shape,
        columns=tuple(column.unobserved() for column in shard.train.columns),
        sound=about.sound,
        train_labels=declared or shard.classes,
        private_examples=len(shard.train),
        test_labels=[],
        test_examples=len(shard.test),
        test_origin=about.test_origin,
        class_names={} if declared else {**about.class_names},
        label_groups=(tuple(shard.classes),) if about.label_groups and not declared else (),
        warnings=() if terms.scores else (f"Site {name} withholds its test scores",),
        fingerprint=private_fingerprint(shard, scored=terms.scores),
    )

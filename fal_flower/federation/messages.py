"""What our two apps say to each other, beyond what any strategy and client do."""

from enum import IntEnum

from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fal_flower.data.facts import SiteFacts
from fal_flower.support.logged import MAX_NAMES, is_name


class Code(IntEnum):
    """Of error replies, clear of Flower's own. The last three come from the roster."""

    BAD_INPUT = 100
    FAILED = 101
    ABSENT = 102
    TIMEOUT = 103
    REJECTED = 104


def site_record(content: RecordDict) -> ConfigRecord:
    return content.config_records.get("site", ConfigRecord())


def describing(facts: SiteFacts) -> RecordDict:
    return RecordDict({"site": ConfigRecord({"description": facts.model_dump_json()})})


def read_description(content: RecordDict) -> SiteFacts:
    return SiteFacts.model_validate_json(str(site_record(content).get("description")))


def read_logged(content: RecordDict) -> dict[str, float]:
    """Return what a client's plug-ins logged, without anything that `log_metric` would refuse."""
    record = content.metric_records.get("logged", MetricRecord())
    sound = [(n, value) for n, value in record.items() if is_name(n) and isinstance(value, float)]
    return dict(sorted(sound)[:MAX_NAMES])

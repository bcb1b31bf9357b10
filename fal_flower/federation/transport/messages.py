"""What our two apps say to each other, beyond what any strategy and client do."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ConfigRecord, MessageType, MetricRecord, RecordDict
from numpy.typing import NDArray

from fal_flower.data.facts import SiteFacts
from fal_flower.data.inputs import Encoded, Task
from fal_flower.plugins.logged_metrics import MAX_NAMES, is_name

if TYPE_CHECKING:
    from clients.scoring import Score


TRIAL = f"{MessageType.QUERY}.trial"
FROZEN = "frozen"
"""The record of the arrays that never change. A node is sent it once, and keeps it in its state."""


class Code(IntEnum):
    """Of error replies, clear of Flower's own. From `ABSENT` on, they come from the roster."""

    FORGOTTEN = 99
    BAD_INPUT = 100
    FAILED = 101
    ABSENT = 102
    TIMEOUT = 103
    REJECTED = 104


def site_record(content: RecordDict) -> ConfigRecord:
    return content.config_records.get("site", ConfigRecord())


def telling_task(data: Task) -> dict[str, Any]:
    return {"task": data.model_dump_json(include=set(Task.model_fields))}


def describing(facts: SiteFacts) -> RecordDict:
    return RecordDict({"site": ConfigRecord({"description": facts.model_dump_json()})})


def read_description(content: RecordDict) -> SiteFacts:
    return SiteFacts.model_validate_json(str(site_record(content).get("description")))


def counting(scores: "Mapping[str, Score]", test: Encoded) -> ConfigRecord:
    by_class = {split: np.ravel(score.by_class).tolist() for split, score in scores.items()}
    return ConfigRecord({**by_class, "clipped": test.clipped, "unseen": test.unseen})


def read_counts(content: RecordDict, split: str, classes: int) -> NDArray[np.int64] | None:
    """Return each class's examples, and its clean and robust successes, if those are possible."""
    counts = np.array(content.config_records.get("counts", ConfigRecord()).get(split, ()))
    if counts.shape != (3 * classes,) or counts.dtype != np.int64 or not counts.any():
        return None
    table = counts.reshape(classes, 3)
    return table if table.min() >= 0 and (np.diff(table) <= 0).all() else None


def read_total(replies: Iterable[RecordDict], name: str) -> int:
    counts = (reply.config_records.get("counts", ConfigRecord()).get(name) for reply in replies)
    return sum(count for count in counts if isinstance(count, int))


def read_logged(content: RecordDict) -> dict[str, float]:
    """Return what a client's plug-ins logged, without anything that `log_metric` would refuse."""
    record = content.metric_records.get("logged", MetricRecord())
    sound = [(n, value) for n, value in record.items() if is_name(n) and isinstance(value, float)]
    return dict(sorted(sound)[:MAX_NAMES])

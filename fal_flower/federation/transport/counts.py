"""The counts in a site's reply to an evaluation. The server takes only those that are possible."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from clients.score_bins import BINS
from fal_flower.data.inputs import Encoded
from fal_flower.federation.transport.messages import config_record
from fal_flower.runs.classification import Counts

if TYPE_CHECKING:
    from clients.scoring import Score


class Details(NamedTuple):
    """Each is given for the clean examples, and then for the attacked ones."""

    confusion: Counts
    """By true class and predicted class."""
    histograms: Counts
    """By class, whether the example is of that class, and the bin of its score for it."""


def counting(scores: "Mapping[str, Score]", test: Encoded) -> ConfigRecord:
    record = ConfigRecord({"clipped": test.clipped, "unseen": test.unseen})
    for split, score in scores.items():
        record[split] = np.ravel(score.by_class).tolist()
        for name, cells in score.details.items():
            record[f"{split}-{name}"] = np.array(list(cells.items()), "<i8").tobytes()
    return record


def read_counts(content: RecordDict, split: str, classes: int) -> Counts | None:
    """Return each class's examples, and its clean and robust successes."""
    counts = np.array(config_record(content, "counts").get(split, ()))
    if counts.shape != (3 * classes,) or counts.dtype != np.int64 or not counts.any():
        return None
    table = counts.reshape(classes, 3)
    return table if table.min() >= 0 and (np.diff(table) <= 0).all() else None


def read_details(content: RecordDict, split: str, counts: Counts) -> Details | None:
    """Return them if they agree with the site's `counts`."""
    record, examples = config_record(content, "counts"), counts[:, 0]
    try:
        confusion = _filled(record[f"{split}-confusion"], (2, len(counts), len(counts)))
        histograms = _filled(record[f"{split}-histograms"], (2, len(counts), 2, BINS))
    except (KeyError, IndexError, TypeError, ValueError):
        return None
    agree = (
        (confusion.sum(2) == examples).all()
        and (confusion.diagonal(axis1=1, axis2=2) == counts[:, 1:].T).all()
        and (histograms.sum(3) == np.stack([examples.sum() - examples, examples], 1)).all()
    )
    return Details(confusion, histograms) if agree else None


def read_total(replies: Iterable[RecordDict], name: str) -> int:
    counts = (config_record(reply, "counts").get(name) for reply in replies)
    return sum(count for count in counts if isinstance(count, int))


def _filled(pairs: object, shape: tuple[int, ...]) -> Counts:
    """Make a table from the place and the count of each cell that is not empty."""
    places, counts = np.frombuffer(pairs, "<i8").reshape(-1, 2).T  # type: ignore[call-overload]
    table = np.zeros(math.prod(shape), np.int64)
    table[places] = counts.clip(min=0)
    return table.reshape(shape)

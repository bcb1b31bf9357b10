"""The scores of a site's last evaluation, which it keeps in memory to count them in finer bins."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Error, RecordDict

from clients.score_bins import MOST_RECOUNTS, Curves
from fal_flower.federation.transport.counts import read_edges, recounted
from fal_flower.federation.transport.messages import Code
from fal_flower.support.errors import PublicError

_KEPT = "held-out-scores"


def keep(state: RecordDict, curves: Mapping[str, Curves]) -> None:
    state[_KEPT] = record = ConfigRecord({"recounts": 0})
    for split, own in curves.items():
        record[split] = [own.scores.tobytes(), own.labels.tobytes()]


def forget(state: RecordDict) -> None:
    state.pop(_KEPT, None)


def recount(content: RecordDict, state: RecordDict) -> RecordDict | Error:
    """The number of answers is limited, since ever finer bins would locate every score."""
    if not isinstance(kept := state.get(_KEPT), ConfigRecord):
        return Error(Code.FORGOTTEN, "it does not hold the scores of an evaluation")
    done = kept["recounts"]
    if not isinstance(done, int) or done >= MOST_RECOUNTS:
        raise PublicError(f"it counts an evaluation's scores again only {MOST_RECOUNTS} times")
    kept["recounts"] = done + 1
    histograms = {}
    for (split, curve), edges in read_edges(content).items():
        if split in kept:
            histograms[split, curve] = _curves(kept, split).histograms(curve, edges)
    return recounted(histograms)


def _curves(kept: ConfigRecord, split: str) -> Curves:
    scores, labels = cast("list[bytes]", kept[split])
    classes = np.frombuffer(labels, np.int64)
    return Curves(np.frombuffer(scores).reshape(-1, len(classes)), classes)

"""An evaluation's figures for each site and each class."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from flwr.app import RecordDict
from numpy.typing import NDArray

from fal_flower.data.facts import DataFacts
from fal_flower.federation.transport.messages import read_counts
from fal_flower.runs.tables import Row
from fal_flower.support.wording import inert


class Breakdown(NamedTuple):
    sites: list[Row]
    classes: list[Row]
    scores: dict[str, float]
    """Further columns of `metrics.csv`."""


def break_down(number: int, replies: Mapping[int, RecordDict], data: DataFacts) -> Breakdown:
    result = Breakdown([], [], {})
    for split in ("train", "validation", "test"):
        found = {client: read_counts(r, split, len(data.labels)) for client, r in replies.items()}
        if not (counts := {client: table for client, table in found.items() if table is not None}):
            continue
        where: Row = {"round": number, "split": split}
        sites: list[Row] = [
            {**where, "client": client, "site": inert(data.sites[client]), **_figures(table.sum(0))}
            for client, table in counts.items()
        ]
        pooled = zip(data.class_names, np.sum(list(counts.values()), axis=0), strict=True)
        classes: list[Row] = [
            {**where, "class": inert(name), **_figures(own)} for name, own in pooled if own[0]
        ]
        result.sites.extend(sites)
        result.classes.extend(classes)
        for kind in ("robust_accuracy", "clean_accuracy"):
            recalls = [float(row[kind]) for row in classes]
            result.scores[f"{split}_balanced_{kind}"] = float(np.mean(recalls))
            result.scores[f"{split}_worst_site_{kind}"] = min(float(row[kind]) for row in sites)
    return result


def _figures(counts: NDArray[np.int64]) -> Row:
    examples, clean, robust = counts.tolist()
    return {
        "examples": examples,
        "clean_accuracy": clean / examples,
        "robust_accuracy": robust / examples,
    }

"""An evaluation's figures for each site, for each class, and for all examples together."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from flwr.app import RecordDict

from fal_flower.data.facts import DataFacts
from fal_flower.federation.transport.counts import Details, read_counts, read_details
from fal_flower.runs.classification import ByClass, Counts, auc, confusion_figures, macro
from fal_flower.runs.tables import CLASSES, CONFUSION, SITES, Row


class Breakdown(NamedTuple):
    rows: dict[str, list[Row]]
    """By file."""
    scores: dict[str, float]
    """Further columns of `metrics.csv`."""


def break_down(number: int, replies: Mapping[int, RecordDict], data: DataFacts) -> Breakdown:
    result = Breakdown({SITES: [], CLASSES: [], CONFUSION: []}, {})
    for split in ("train", "validation", "test"):
        found = {client: read_counts(r, split, len(data.labels)) for client, r in replies.items()}
        if counts := {client: table for client, table in found.items() if table is not None}:
            rows, scores = _of_split(split, counts, replies, data)
            for name, own in rows.items():
                result.rows[name] += [{"round": number, "split": split, **row} for row in own]
            result.scores.update({f"{split}_{name}": score for name, score in scores.items()})
    return result


def _of_split(
    split: str, counts: Mapping[int, Counts], replies: Mapping[int, RecordDict], data: DataFacts
) -> Breakdown:
    names, sites, confusion = list(data.class_names), list[Row](), list[Row]()
    total, complete = None, True
    for client, table in counts.items():
        site: Row = {"client": client, "site": data.sites[client]}
        sites.append({**site, **_accuracies(table.sum(0))})
        if details := read_details(replies[client], split, table):
            sites[-1].update({name: macro(own) for name, own in _by_class(details).items()})
            confusion += [site | cell for cell in _cells(details.confusion, names)]
            total = Details(*map(np.add, total, details)) if total else details
        else:
            complete = False
    pooled = np.sum(list(counts.values()), axis=0)
    figures = _by_class(total) if total and complete else {}
    classes: list[Row] = [
        {"class": names[k], **_accuracies(own), **{n: float(f[k]) for n, f in figures.items()}}
        for k, own in enumerate(pooled)
        if own[0]
    ]
    scores = {name.replace("f1", "macro_f1"): macro(own) for name, own in figures.items()}
    for kind in ("robust_accuracy", "clean_accuracy"):
        scores[f"balanced_{kind}"] = float(np.mean([float(row[kind]) for row in classes]))
        scores[f"worst_site_{kind}"] = min(float(row[kind]) for row in sites)
        scores[f"pooled_{kind}"] = float(_accuracies(pooled.sum(0))[kind])
    return Breakdown({SITES: sites, CLASSES: classes, CONFUSION: confusion}, scores)


def _accuracies(counts: Counts) -> Row:
    examples, clean, robust = counts.tolist()
    return {
        "examples": examples,
        "clean_accuracy": clean / examples,
        "robust_accuracy": robust / examples,
    }


def _by_class(details: Details) -> dict[str, ByClass]:
    return {
        prefix + name: figures
        for prefix, confusion, histograms in zip(("", "robust_"), *details, strict=True)
        for name, figures in {"auc": auc(histograms), **confusion_figures(confusion)}.items()
    }


def _cells(confusion: Counts, names: list[str]) -> Iterator[Row]:
    for true, predicted in np.argwhere(confusion.any(0)):
        clean, attacked = confusion[:, true, predicted].tolist()
        cell: Row = {"class": names[true], "predicted": names[predicted]}
        yield cell | {"clean": clean, "attacked": attacked}

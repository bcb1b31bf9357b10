"""Precision, recall, F1 and the area under the ROC curve (AUC), from counts that sites can sum."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Counts: TypeAlias = NDArray[np.int64]
ByClass: TypeAlias = NDArray[np.float64]


def confusion_figures(confusion: Counts) -> dict[str, ByClass]:
    """Rows are true classes, and columns predicted ones. A class with no example gets NaN.

    As in scikit-learn, a class that is never predicted has a precision of 0.

    >>> {name: own.tolist() for name, own in confusion_figures(np.array([[3, 1], [0, 0]])).items()}
    {'precision': [1.0, nan], 'recall': [0.75, nan], 'f1': [0.8571428571428571, nan]}
    """
    right, predicted = confusion.diagonal(), confusion.sum(0)
    examples = np.where(confusion.any(1), confusion.sum(1), np.nan)
    return {
        "precision": np.where(confusion.any(1), right / predicted.clip(min=1), np.nan),
        "recall": right / examples,
        "f1": 2 * right / (examples + predicted),
    }


def auc(histograms: Counts) -> ByClass:
    """Return the chance that a class's example gets a higher score for it than another example.

    For each class, `histograms` counts the other examples, and then its own, by rising score.
    Two in one bin are a tie, which counts a half. A class without both kinds gets NaN.

    >>> auc(np.array([[[1, 1, 0], [0, 1, 1]], [[2, 0, 0], [0, 0, 0]]])).tolist()
    [0.875, nan]
    """
    others, own = histograms[:, 0].astype(float), histograms[:, 1].astype(float)
    pairs = others.sum(1) * own.sum(1)
    won: ByClass = (own * (others.cumsum(1) - others / 2)).sum(1)
    return won / np.where(pairs > 0, pairs, np.nan)


def macro(figures: ByClass) -> float:
    """Return the mean over the classes that have the figure."""
    known = figures[~np.isnan(figures)]
    return float(known.mean()) if len(known) else np.nan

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


def auc(points: int, histograms: Counts) -> float:
    """Return the chance that a class's example gets a higher score for it than another example.

    `histograms` counts the other examples, and then the class's own. A pair of the two is worth two
    `points`, and one if it is a tie. Without both kinds, the figure is NaN.

    >>> auc(7, np.array([[1, 1, 0], [0, 1, 1]])), auc(0, np.array([[2, 0, 0], [0, 0, 0]]))
    (0.875, nan)
    """
    pairs = int(histograms.sum(1).prod())
    return points / (2 * pairs) if pairs else np.nan


def macro(figures: ByClass) -> float:
    """Return the mean over the classes that have the figure."""
    known = figures[~np.isnan(figures)]
    return float(known.mean()) if len(known) else np.nan

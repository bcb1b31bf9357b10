"""The bins in which a site counts its examples' scores, so that it need not send the scores.

A curve is one class against the rest, on the clean or on the attacked examples. Its pairs are those
of an example of the class and an example of another.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

BINS = 256
_FINEST, _WIDEST = 0.1, 50

EDGES = _FINEST * np.sinh(np.linspace(-1, 1, BINS - 1) * math.asinh(_WIDEST / _FINEST))
"""Of a class's log-odds, less those of a blind guess.

A bin is 0.005 wide near zero, where a robust model's scores crowd, and 5% of its value further out.
"""

MOST_RECOUNTS, MOST_NEW_EDGES = 4, 512
"""How often a site counts an evaluation's scores again, and the edges that a curve gains by it."""


class Curves(NamedTuple):
    """A split's scores, which stay at the site. The clean curves come first, class by class."""

    scores: NDArray[np.float64]
    """By curve and example."""
    labels: NDArray[np.int64]

    @classmethod
    def of(
        cls,
        logits: NDArray[Any],
        labels: NDArray[np.int64],
        offsets: Sequence[float] = (),
        blind: Sequence[float] = (),
    ) -> Self:
        """Take the clean and the attacked `logits`, which `offsets` turn into log-probabilities.

        `blind` holds the logits of a blind guess, and must be the same at all sites.
        """
        zeros = np.zeros(logits.shape[-1])
        scores = log_odds(logits + np.array(offsets or zeros)) - log_odds(np.array(blind or zeros))
        return cls(np.nan_to_num(scores).transpose(0, 2, 1).reshape(-1, len(labels)), labels)

    def histograms(self, curve: int, edges: NDArray[np.float64]) -> NDArray[np.int64]:
        """Count the other classes' examples, and then the class's own, by rising score."""
        bins = len(edges) + 1
        cells = self._is_own(curve) * bins + edges.searchsorted(self.scores[curve])
        return np.bincount(cells, minlength=2 * bins).reshape(2, bins)

    def points(self, curve: int) -> int:
        """Return the exact `points` of a curve, from a bin for each different score."""
        return points(self.histograms(curve, np.unique(self.scores[curve])))

    def _is_own(self, curve: int) -> NDArray[np.bool_]:
        return np.equal(self.labels, curve % (len(self.scores) // 2))


def points(histograms: NDArray[np.int64]) -> int:
    """Give 2 for each pair in which the class's own example is in the higher bin, and 1 for a tie.

    Divided by twice the number of pairs, this is the area under the ROC curve (AUC).

    >>> points(np.array([[1, 1, 0], [0, 1, 1]]))
    7
    """
    others, own = histograms
    return int(own @ (2 * others.cumsum() - others))


def log_odds(z: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return log p / (1 - p) for each class, even where p would round to 1.

    >>> log_odds(np.array([0.0, 90.0])).tolist()
    [-90.0, 90.0]
    """
    edge, summed = np.full_like(z[..., :1], -np.inf), np.logaddexp.accumulate
    with np.errstate(invalid="ignore"):  # a model that has diverged is reported elsewhere
        before = summed(np.concatenate([edge, z[..., :-1]], -1), -1)
        after = summed(np.concatenate([edge, z[..., :0:-1]], -1), -1)[..., ::-1]
        odds: NDArray[np.float64] = z - np.logaddexp(before, after)
    return odds

"""The bins in which a site counts its examples' scores, so that it need not send the scores."""

import math

import numpy as np

BINS = 256
_FINEST, _WIDEST = 0.1, 50

EDGES = _FINEST * np.sinh(np.linspace(-1, 1, BINS - 1) * math.asinh(_WIDEST / _FINEST))
"""Of a class's log-odds, less those of a blind guess.

A bin is 0.005 wide near zero, where a robust model's scores crowd, and 5% of its value further out.
"""

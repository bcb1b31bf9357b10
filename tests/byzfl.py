"""Seven vectors, and what ByzFL (github.com/LPD-EPFL/byzfl, commit 69bd1ac) made of them."""

import numpy as np

_VECTORS = [[1, 2, -3], [4, -1, 0], [-2, 5, 1], [3, 3, 7], [0, -6, 2], [9, 1, -4], [-5, -2, -8]]
MODELS = [{"w": vector[None, :2], "b": vector[2:]} for vector in np.array(_VECTORS, float)]

ATTACKS = {  # at their default strengths
    "sign-flip": [-1.4285714286, -0.2857142857, 0.7142857143],
    "ipm": [-2.8571428571, -0.5714285714, 1.4285714286],
    "alie": [8.1845211873, 5.7433432843, 6.5166004199],
}
MIXED = [  # NNM(f=2)
    [1.4, 1.0, -2.8],
    [3.4, -0.2, 0.4],
    [1.2, 0.6, 1.4],
    [1.2, 0.6, 1.4],
    [1.2, 0.6, 1.4],
    [3.0, 2.0, 0.2],
    [-0.4, -0.4, -1.6],
]
AFTER_MIXING = {
    "mean": [1.5714285714, 0.6, 0.0571428571],
    "median": [1.2, 0.6, 0.4],
    "trimmed-mean": [1.2666666667, 0.6, 0.6666666667],
    "krum": [1.2, 0.6, 1.4],  # its Krum(f=3), which counts the three neighbours of the paper's f=2
}


def flat(model):
    return np.concatenate([model["w"].ravel(), model["b"]])

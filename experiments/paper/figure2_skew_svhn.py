"""Figure 2: the gap against the skew parameter a, on SVHN."""

from experiments.paper.reproduce import reproduce

if __name__ == "__main__":
    reproduce(__file__)

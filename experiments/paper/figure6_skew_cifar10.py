"""Figure 6: the gap against the skew parameter a, on CIFAR-10."""

from experiments.paper.reproduce import reproduce

if __name__ == "__main__":
    reproduce(__file__)

"""Figure 7: the gap against the number of clients m, on CIFAR-10."""

from experiments.paper.reproduce import reproduce

if __name__ == "__main__":
    reproduce(__file__)

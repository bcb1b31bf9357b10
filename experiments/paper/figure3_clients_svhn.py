"""Figure 3: the gap against the number of clients m, on SVHN."""

from experiments.paper.reproduce import reproduce

if __name__ == "__main__":
    reproduce(__file__)

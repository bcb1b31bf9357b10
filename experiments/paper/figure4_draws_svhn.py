"""Figure 4: the gap against RSA's number of draws Q, on SVHN."""

from experiments.paper.reproduce import reproduce

if __name__ == "__main__":
    reproduce(__file__)

"""Figure 1: the gap against the radius ρ, on SVHN."""

from experiments.paper.reproduce import reproduce

if __name__ == "__main__":
    reproduce(__file__)

"""Figure 5: the gap against the radius ρ, on CIFAR-10."""

from experiments.paper.reproduce import reproduce

if __name__ == "__main__":
    reproduce(__file__)

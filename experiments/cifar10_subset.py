"""Write the data that `experiments/studies` use, from the official CIFAR-10 (Krizhevsky 2009).

Both parts come from the official training set, in its order: images 0-9,999 train, and images
10,000-13,999 test.
"""

from pathlib import Path

from fal_flower.data.labelled import Splits
from fal_flower.data.named import read_named
from fal_flower.data.npz import write_npz

PATH = Path("data/cifar10-subset.npz")


def main() -> None:
    official = read_named("cifar10").train
    PATH.parent.mkdir(exist_ok=True)
    write_npz(PATH, Splits(official[:10_000], official[10_000:14_000]))
    print(f"Wrote {PATH}")


if __name__ == "__main__":
    main()

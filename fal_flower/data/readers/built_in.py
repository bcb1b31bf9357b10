"""Data sets known by name: the embedded digits, and torchvision's downloads."""

import socket

import numpy as np
from filelock import FileLock

from clients.seeds import stream
from fal_flower.config.schema import Config
from fal_flower.data.cache import cache_folder
from fal_flower.data.examples import Labelled, Source, Splits
from fal_flower.data.holding_out import of_each_class, parted
from fal_flower.data.image_arrays import clean
from fal_flower.data.readers.npz import read_npz, write_npz
from fal_flower.data.readers.reading import Reading
from fal_flower.support.errors import InputError

_TIMEOUT = 60  # seconds of silence from the server
_TORCHVISION = {
    "svhn": "SVHN",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}


def read_built_in(name: str) -> Source:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = clean(digits.images / 16, digits.target, name)
        return Source(*parted(images, of_each_class(images, 0.2, stream(0, "digits"))))
    decoded = cache_folder() / f"{name}.npz"
    if not decoded.exists():
        decoded.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(decoded.with_suffix(".lock")):  # the first worker downloads; the rest wait
            if not decoded.exists():
                write_npz(decoded, Splits(_download(name, "train"), _download(name, "test")))
    return read_npz(decoded, Reading(Config()))


def _download(name: str, split: str) -> Labelled:
    from torchvision import datasets

    which = {"split": split} if name == "svhn" else {"train": split == "train"}
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT)  # torchvision takes none
    try:
        data = getattr(datasets, _TORCHVISION[name])(cache_folder(), download=True, **which)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download {name}: {error}\nPut the official files in {cache_folder()}, or "
            f"give dataset= the path of a copy"
        ) from None
    finally:
        socket.setdefaulttimeout(before)
    labels = data.labels if name == "svhn" else data.targets
    return clean(np.asarray(data.data), np.asarray(labels), name)

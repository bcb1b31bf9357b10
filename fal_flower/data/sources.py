"""From the `dataset` key, or a site's path, to a training and a test set."""

from pathlib import Path

import numpy as np

from clients.seeds import stream
from fal_flower.config.values import DATASETS, suggestion
from fal_flower.data.arrays import resized
from fal_flower.data.folders import read_folders
from fal_flower.data.hub import read_hub
from fal_flower.data.images import Images, Source, Splits
from fal_flower.data.named import read_named
from fal_flower.data.npz import read_npz
from fal_flower.data.official import read_official
from fal_flower.support.errors import InputError

TEST_SHARE = 0.2


def read(dataset: str, image_size: int) -> Source:
    """Pictures are resized as they are decoded, since they may come in any size."""
    try:
        if dataset in DATASETS:
            return read_named(dataset)
        if dataset.startswith("hf:"):
            return read_hub(dataset.removeprefix("hf:"), image_size)
        path = Path(dataset).expanduser()
        if path.is_dir():
            return read_official(path) or read_folders(path, image_size)
        if not path.exists():
            raise InputError(f"there is no data at {path}{suggestion(path.name, DATASETS)}")
        if path.suffix.lower() == ".mat" or "ubyte" in path.name:
            raise InputError(f"{path} is one part of a data set; give its folder, {path.parent}")
        return read_npz(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or dataset}: {error.strerror}") from None


def prepare(
    source: Source,
    dataset: str,
    *,
    seed: int,
    image_size: int,
    train_size: int = 0,
    test_size: int = 0,
) -> Splits:
    """Hold out a test set if there is none, take the subsets and resize."""
    train, test = source
    if test is None:
        if len(train) < 2:
            raise InputError(f"{dataset} has one image, too few to hold out a test set")
        train, test = train.hold_out(TEST_SHARE, stream(seed, "test set"))
    train, test = _subset(train, train_size, "train", seed), _subset(test, test_size, "test", seed)
    train, test = (Images(resized(part.pixels, image_size), part.labels) for part in (train, test))
    if train.shape != test.shape:
        raise InputError(
            f"{dataset} has training images of shape {train.shape} but test images of shape "
            f"{test.shape}; give them the same channels, and the same size or set image-size"
        )
    return Splits(train, test)


def _subset(images: Images, size: int, split: str, seed: int) -> Images:
    if size > len(images):
        raise InputError(
            f"{split}-size={size} is more than the {len(images)} images there are; 0 keeps all"
        )
    if not size:
        return images
    return images[np.sort(stream(seed, f"{split} subset").permutation(len(images))[:size])]

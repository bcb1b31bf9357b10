"""The names behind a torch `Dataset`'s labels. An `ImageFolder` numbers only its own folders."""

from collections.abc import Collection
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fal_flower.data.labels import spellings, text_label


class Numbered(NamedTuple):
    numbers: list[int]
    names: list[str]
    """Both are by example."""
    classes: list[list[str]]
    """Those of each dataset that the examples come from, whether or not any example has them."""


class _Origin(NamedTuple):
    names: dict[int, str]
    file: PurePath | None


def numbered(dataset: Any, labels: NDArray[Any]) -> Numbered | None:
    """Name the `labels` that the dataset gave. Return None if any is not its class's number."""
    if labels.dtype.kind not in "iuf" or labels.ndim > 2 or not (origins := _origins(dataset)):
        return None
    one_hot = labels.size > len(labels)
    numbers = (labels.argmax(1) if one_hot else np.ravel(labels)).tolist()
    if len(numbers) != len(origins):
        return None
    names = []
    for number, (known, file) in zip(numbers, origins, strict=True):
        # A caller who has renumbered the examples leaves `class_to_idx` out of date.
        if number not in known or (file and known[number] not in file.parts):
            return None
        names.append(text_label(known[number], "the dataset"))
    lists = {id(known): known for known, _ in origins}.values()
    classes = [[text_label(name, "the dataset") for name in known.values()] for known in lists]
    return Numbered(numbers, names, classes)


def numbered_differently(datasets: Collection[Numbered]) -> bool:
    """Whether a number stands for two classes, or a class has two numbers."""
    same = spellings([group for each in datasets for group in each.classes])
    pairs = {
        (number, same[name])
        for each in datasets
        for number, name in zip(each.numbers, each.names, strict=True)
    }
    return any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))


def _origins(dataset: Any) -> list[_Origin]:
    """Return one for each example, or none if any is unknown."""
    from torch.utils.data import ConcatDataset, Dataset, Subset

    if isinstance(dataset, Subset):
        whole = _origins(dataset.dataset)
        return whole and [whole[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = list(map(_origins, dataset.datasets))
        return [origin for part in parts for origin in part] if all(parts) else []
    held = [v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, Dataset)]
    if len(held) == 1:  # a wrapper, as for a transform; only the files can show what it has kept
        inner = _origins(held[0])
        return inner if all(origin.file for origin in inner) else []
    places = getattr(dataset, "class_to_idx", None)
    if not isinstance(places, dict) or not hasattr(dataset, "__len__"):
        return []
    names = {number: str(name) for name, number in places.items()}
    if hasattr(dataset, "make_dataset"):  # torchvision's `DatasetFolder`
        return [_Origin(names, PurePath(str(sample[0]))) for sample in dataset.samples]
    # torchvision's downloads have fixed numbers, under names of their own such as "0 - zero".
    fixed = any(kind.__name__ == "VisionDataset" for kind in type(dataset).__mro__)
    if fixed or getattr(dataset, "target_transform", None):
        return []
    return [_Origin(names, None)] * len(dataset)

"""Hugging Face data sets, through flwr-datasets."""

import io
from typing import Any

import numpy as np

from fal_flower.data.arrays import clean_labels
from fal_flower.data.images import Images, Source
from fal_flower.data.pictures import decode_all
from fal_flower.support.errors import InputError

_LABEL_COLUMNS = ("label", "labels", "fine_label")


def read_hub(reference: str, side: int) -> Source:
    """Read `NAME` or `NAME:SUBSET`."""
    try:
        from flwr_datasets import FederatedDataset
    except ImportError:
        raise InputError(
            "hf: data needs flwr-datasets; install fal-flower with its `datasets` extra"
        ) from None
    name, _, subset = reference.partition(":")
    try:
        hub = FederatedDataset(dataset=name, subset=subset or None, partitioners={}, shuffle=False)
        train = hub.load_split("train")
    except Exception as error:  # the hub's client has error types of its own
        raise InputError(f"cannot load hf:{reference}: {error}") from None
    for split in ("test", "validation", "valid"):
        try:
            test = hub.load_split(split)
        except ValueError:
            continue
        return _decode([train, test], f"hf:{reference}", side)
    return _decode([train], f"hf:{reference}", side)


def _decode(splits: list[Any], name: str, side: int) -> Source:
    from datasets import ClassLabel, Image

    features = splits[0].features
    pictures = [key for key, kind in features.items() if isinstance(kind, Image)]
    labels = [key for key in _LABEL_COLUMNS if key in features][:1] or [
        key for key, kind in features.items() if isinstance(kind, ClassLabel)
    ]
    if len(pictures) != 1 or len(labels) != 1:
        raise InputError(
            f"{name} needs one image column and one label column, but has {', '.join(features)}"
        )
    raw = [label for split in splits for label in split[labels[0]]]
    if None in raw or (isinstance(features[labels[0]], ClassLabel) and -1 in raw):
        raise InputError(f"{name} has unlabelled images; export the labelled ones to an .npz")
    files = (
        (f"{row} of {name}", io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"])
        for split in splits
        for row, cell in enumerate(split.cast_column(pictures[0], Image(decode=False))[pictures[0]])
    )
    both = Images(decode_all(files, len(raw), side), clean_labels(np.array(raw), name))
    return both.cut(len(splits[0]))

"""Arrays of inputs, labels and sites, under the names that people give them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from fal_flower.config.input_kinds import RANGED
from fal_flower.config.values import squeezed
from fal_flower.data.examples import Labelled, Source
from fal_flower.data.labels import text_labels
from fal_flower.data.readers.arrays import Stored, read_array
from fal_flower.data.readers.reading import Reading
from fal_flower.support.errors import InputError

_INPUTS, _LABELS = ("x", "images", "data"), ("y", "labels", "targets", "target")
_HELD_OUT = ("test", "val", "valid", "validation", "eval", "dev")


def input_names(kind: str) -> tuple[str, ...]:
    return (*_INPUTS, f"{kind}s") if kind in RANGED else _INPUTS


def read_named_arrays(
    arrays: Mapping[str, NDArray[Any]],
    where: str,
    reading: Reading,
    stored: Callable[[str], Stored] | None = None,
) -> Source:
    """Arrays in a file come with a way to get their inputs as `stored`."""
    config, unread = reading.config, dict.fromkeys(arrays)
    inputs = input_names(config.input_kind)
    reading.headings += unread

    def find(split: str, words: tuple[str, ...]) -> str | None:
        wanted = {squeezed(name) for word in words for name in (word + split, split + word)}
        found = [name for name in arrays if squeezed(name) in wanted]
        if len(found) > 1:
            raise InputError(f"{where} holds both {found[0]} and {found[1]}; keep one")
        return found[0] if found else None

    def load(split: str) -> Labelled | None:
        x, y = find(split, inputs), find(split, _LABELS) or find(split, (config.label_column,))
        if x is None or y is None:
            return None
        part = read_array(stored(x) if stored else arrays[x], arrays[y], f"{x} in {where}", reading)
        if owners := find(split, (config.site_column, f"{config.site_column}s")):
            part = replace(part, sites=text_labels(arrays[owners], f"{owners} in {where}"))
            if part.sites is None or len(part.sites) != len(part):
                raise InputError(f"{owners} in {where} must name a site for each of {x}")
        for name in (x, y, owners or ""):
            unread.pop(name, None)
        return part

    for split in ("train", *_HELD_OUT[:3]):
        if (labels := find(split, _LABELS)) and not find(split, inputs):
            raise InputError(f"{labels} in {where} has no matching array of images")
    if (train := load("train") or load("")) is None:
        raise InputError(
            f"{where} holds {', '.join(list(arrays)[:12]) or 'nothing'}; name its arrays x_train, "
            f"y_train, x_test and y_test, or train_images, train_labels and so on, or x and y"
        )
    others = {name: partial(load, split) for split in _HELD_OUT if (name := find(split, inputs))}
    test = reading.held_out(others)
    reading.unread += [name for name in unread if name not in others]
    return Source(train, test)

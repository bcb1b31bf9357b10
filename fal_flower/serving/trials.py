"""Seeded raw data on which to try an exported graph, with what `predict` makes of it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients.seeds import stream
from fal_flower.data.columns import Column
from fal_flower.data.readers.tables.sheet import Sheet
from fal_flower.runs.manifest import Manifest
from fal_flower.serving import preparation

_ROWS = 64
_NAME = "the trial data"


class Trial(NamedTuple):
    feed: dict[str, NDArray[Any]]
    x: NDArray[np.float32]
    """The model's input."""
    rows: NDArray[np.intp] | slice = slice(None)
    """Those of the feed that `x` holds, since `predict` leaves out empty ones."""


def raw_trials(manifest: Manifest, types: Mapping[str, np.dtype[Any]]) -> Iterator[Trial]:
    """`types` are those of the graph's inputs."""
    rng, wanted, ignored = stream(0, "export"), manifest.input, list[str]()
    if wanted.kind == "table":
        feed = {c.name: _cells(c, rng).astype(types[c.name]) for c in wanted.columns}
        sheet = Sheet.in_memory(pd.DataFrame(feed), _NAME)
        for _, rows, x in preparation.from_sheet(sheet, manifest, ignored.append):
            assert rows is not None
            yield Trial(feed, x, rows)
        return
    for raw in _pixels(manifest, rng) if wanted.kind == "image" else _values(manifest, rng):
        given = raw.astype(types["input"])
        batches = preparation.from_array(given, _NAME, manifest, ignored.append)
        x = np.concatenate([preparation.as_floats(batch.values) for batch in batches])
        yield Trial({"input": given}, x)


def _cells(column: Column, rng: np.random.Generator) -> NDArray[Any]:
    """Include numbers beyond the range, categories that training lacks, and empty cells."""
    if column.kind == "category":
        cells = rng.choice(np.array([*column.categories, "-7777"], object), _ROWS)
    else:
        assert column.low is not None
        assert column.high is not None
        margin = (column.high - column.low) / 8
        cells = rng.uniform(column.low - margin, column.high + margin, _ROWS).clip(-3e38, 3e38)
    cells[rng.random(_ROWS) < 0.1] = "nan" if column.kind == "category" else np.nan
    return cells


def _pixels(manifest: Manifest, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
    wanted = manifest.input
    channels, height, width = wanted.shape
    sizes = [(height, width)]
    if wanted.image_size:
        sizes += [(2 * height + 5, height // 2 + 5)]
    for size in sizes:
        shape = (2, *size, channels) if channels > 1 else (2, *size)
        yield np.floor(rng.uniform(0, wanted.pixel_max or 256, shape))
        if wanted.pixel_max:
            yield rng.uniform(0, 0.999 * wanted.pixel_max, shape)


def _values(manifest: Manifest, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
    assert manifest.input.value_range is not None
    low, high = manifest.input.value_range
    margin = (high - low) / 8
    yield rng.uniform(low - margin, high + margin, (2, *manifest.input.shape))

"""Raw signals and volumes to classify, from any kind of file that training reads them from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fal_flower.config.schema import Config
from fal_flower.data.inputs import Input
from fal_flower.data.readers import signal_files
from fal_flower.data.readers.data_files import is_table
from fal_flower.data.readers.file_tree import scan
from fal_flower.data.readers.named_arrays import input_names
from fal_flower.data.readers.npz import opened_npz
from fal_flower.data.readers.reading import Reading
from fal_flower.data.readers.tables.reader import read_unlabelled_signals
from fal_flower.data.readers.tables.sheet import Sheet
from fal_flower.support.errors import InputError
from fal_flower.support.wording import joined


def read_raw(
    source: Path | pd.DataFrame, wanted: Input, config: Config, warn: Callable[[str], object]
) -> tuple[pd.DataFrame, NDArray[np.float32]]:
    """Return the `file` and the `row` of each example, and the model's inputs."""
    if isinstance(source, Path) and source.is_dir():
        if not (paths := scan(source, wanted.kind).images):
            suffixes = " or ".join(signal_files.SUFFIXES[wanted.kind])
            raise InputError(f"{source} holds no {suffixes} files")
        names, inputs = zip(*(read_raw(path, wanted, config, warn) for path in paths), strict=True)
        return pd.concat(names, ignore_index=True), np.concatenate(inputs)
    if isinstance(source, pd.DataFrame):
        return _rows(Sheet.in_memory(source, "the DataFrame"), wanted, config, warn)
    if is_table(source):
        return _rows(Sheet.open(source, []), wanted, config, warn)
    x = wanted.prepare(_array(source, wanted.kind), str(source), warn)
    return _places(str(source), np.arange(len(x))), x


def _rows(
    sheet: Sheet, wanted: Input, config: Config, warn: Callable[[str], object]
) -> tuple[pd.DataFrame, NDArray[np.float32]]:
    raw, places = read_unlabelled_signals(sheet, Reading(config))
    return _places(sheet.name, places), wanted.prepare(raw[:, None], sheet.name, warn)


def _places(name: str, rows: NDArray[np.intp]) -> pd.DataFrame:
    return pd.DataFrame({"file": name, "row": rows + 1})


def _array(path: Path, kind: str) -> NDArray[Any]:
    if path.suffix.lower() in signal_files.SUFFIXES[kind]:
        return signal_files.load(str(path)).values
    if path.suffix.lower() != ".npz":
        suffixes = joined([*signal_files.SUFFIXES[kind], ".npz"] + [".csv"] * (kind == "signal"))
        raise InputError(f"this model takes {kind}s ({suffixes}), and {path} is not such a file")
    with opened_npz(path) as archive:
        if archive.is_exported:
            raise InputError(f"{path} holds a site's scaled data; give the raw {kind}s")
        names = [name for name in archive if name.lower() in input_names(kind)] or list(archive)
        if len(names) != 1:
            raise InputError(f"{path} holds {joined(names) or 'nothing'}; name the {kind}s x")
        return archive[names[0]]

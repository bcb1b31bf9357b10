"""Classify raw files or rows, prepared as the run's training data was."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from fal_flower.data.image_arrays import resized
from fal_flower.data.inputs import Input
from fal_flower.data.readers.decoding import decode
from fal_flower.data.readers.image_files import is_picture
from fal_flower.data.readers.reading import Reading
from fal_flower.data.readers.tables.reader import read_unlabelled
from fal_flower.data.readers.tables.sheet import Sheet
from fal_flower.data.summary import strange_cells
from fal_flower.runs.manifest import Manifest
from fal_flower.support.errors import InputError

_BATCH_VALUES = 2**20


def predict(
    model: nn.Module,
    manifest: Manifest,
    sources: Sequence[Path | pd.DataFrame],
    warn: Callable[[str], object],
) -> pd.DataFrame:
    """Return `file` or `row`, `label` and `confidence`. Rows of several files have both."""
    if not sources:
        raise InputError("give at least one file to classify")
    if missing := [path for path in sources if isinstance(path, Path) and not path.exists()]:
        raise InputError(f"there is no {missing[0]}")
    size = max(1, _BATCH_VALUES // int(np.prod(manifest.input.shape)))
    if manifest.input.columns:
        tables = [_rows(source, manifest, warn) for source in sources]
        names = pd.concat([place for place, _ in tables], ignore_index=True)
        names = names if len(tables) > 1 else names.drop(columns="file")
        batches = (x[i : i + size] for _, x in tables for i in range(0, len(x), size))
    else:
        paths = [path for source in sources for path in _pictures(source)]
        names = pd.DataFrame({"file": list(map(str, paths))})
        batches = (
            np.stack([_pixels(path, manifest.input, warn) for path in paths[i : i + size]])
            for i in range(0, len(paths), size)
        )
    with torch.no_grad():
        confidence, chosen = torch.cat([model(torch.tensor(x)).softmax(1) for x in batches]).max(1)
    labels = [manifest.classes[index] for index in chosen.tolist()]
    return names.assign(label=labels, confidence=confidence.numpy())


def _rows(
    source: Path | pd.DataFrame, manifest: Manifest, warn: Callable[[str], object]
) -> tuple[pd.DataFrame, NDArray[Any]]:
    columns = manifest.input.columns
    if isinstance(source, pd.DataFrame):
        sheet = Sheet.in_memory(source, "the DataFrame")
    elif source.is_dir() or is_picture(source.name):
        raise InputError(
            f"this model takes the rows of a CSV or Parquet file, and {source} is none"
        )
    else:
        sheet = Sheet.open(source, [column.name for column in columns])
    reading = Reading(manifest.config, expected=columns)
    rows, places = read_unlabelled(sheet, reading)
    if not len(rows):
        raise InputError(f"{sheet.name} has no rows")
    for text in (*(f"Not read: {part}" for part in reading.unread), *reading.warnings):
        warn(text)
    values, clipped, unseen = manifest.input.encode(rows)
    if clipped or unseen:
        warn(f"In {sheet.name}, {strange_cells(clipped, unseen)}")
    return pd.DataFrame({"file": sheet.name, "row": places + 1}), values


def _pictures(source: Path | pd.DataFrame) -> Iterator[Path]:
    if isinstance(source, pd.DataFrame):
        raise InputError("this model takes image files, not a DataFrame")
    if not source.is_dir():
        yield source
        return
    found = [p for p in sorted(source.rglob("[!.]*")) if is_picture(p.name) and p.is_file()]
    if not found:
        raise InputError(f"{source} holds no images")
    yield from found


def _pixels(path: Path, wanted: Input, warn: Callable[[str], object]) -> NDArray[np.float32]:
    channels, height, width = wanted.shape
    pixels = resized(
        decode(str(path), str(path), wanted.pixel_max).pixels[None], wanted.image_size
    )[0]
    if pixels.shape[1:] != (height, width):
        raise InputError(
            f"{path} is {pixels.shape[2]} x {pixels.shape[1]}, and the model was trained on "
            f"{width} x {height} images with no image-size; resize it"
        )
    if channels not in (1, 3):
        raise InputError(f"the model takes {channels} channels, which no image file is read as")
    if len(pixels) > channels:
        warn("Colour images are turned grey, since the model was trained on grey ones")
        pixels = np.asarray(Image.fromarray(pixels.transpose(1, 2, 0)).convert("L"))[None]
    return np.asarray(pixels.repeat(channels // len(pixels), axis=0), np.float32) / np.float32(255)

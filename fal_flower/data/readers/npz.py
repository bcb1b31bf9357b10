"""NumPy's `.npz` archives."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fal_flower.data.columns import Column
from fal_flower.data.examples import Labelled, Source, Splits
from fal_flower.data.image_arrays import clean
from fal_flower.data.labels import text_labels
from fal_flower.data.limits import check_size
from fal_flower.data.readers.named_arrays import read_named_arrays
from fal_flower.data.readers.reading import Reading
from fal_flower.data.signal_arrays import Range
from fal_flower.support.errors import InputError
from fal_flower.support.files import replacing

_MARK = "fal_flower"


class _Exported(BaseModel):
    """What an archive of ours holds beside its arrays, which are clean already."""

    site: str
    class_names: dict[str, str]
    columns: tuple[Column, ...]
    value_range: Range | None = None


def read_npz(path: Path, reading: Reading) -> Source:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            _check(archive, path)
            if _MARK in archive:
                return _read_exported(archive, path, reading)
            return read_named_arrays(archive, str(path), reading)
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        MemoryError,
        KeyError,
        RuntimeError,
        ValueError,
    ) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, and those are never unpickled. Save labels with "
                f".astype(str), and images as one array of a single size"
            ) from None
        raise InputError(f"{path} is damaged or is no .npz archive: {error}") from None


def write_npz(path: Path, data: Splits) -> None:
    about = data.about
    mark = _Exported(
        site=about.site,
        class_names={**about.class_names},
        columns=data.train.columns,
        value_range=about.value_range,
    )
    arrays: dict[str, Any] = {_MARK: np.array(mark.model_dump_json())}
    for split, part in (("train", data.train), ("test", data.test)):
        arrays |= {f"x_{split}": part.inputs, f"y_{split}": part.labels}
    with replacing(path) as file:
        np.savez(file, **arrays)


def _check(archive: Any, path: Path) -> None:
    members = archive.zip.infolist()
    if members and not any(member.filename.endswith(".npy") for member in members):
        raise InputError(
            f"{path} is a zip archive of other files, such as {members[-1].filename}; unzip it, "
            f"and give the folder"
        )
    for member in members:
        check_size(f"{member.filename} in {path}", [member.file_size])


def _read_exported(arrays: Mapping[str, NDArray[Any]], path: Path, reading: Reading) -> Source:
    mark = _Exported.model_validate_json(str(arrays[_MARK]))
    reading.exported = True
    reading.class_names |= mark.class_names
    reading.test_origins.append("x_test")
    if mark.value_range:
        reading.ranges[str(path)] = mark.value_range

    def part(split: str) -> Labelled | None:
        x, y, name = arrays[f"x_{split}"], arrays[f"y_{split}"], f"x_{split}"
        if not len(y):
            return None
        is_image = not (mark.columns or mark.value_range)
        found = clean(x, y, name) if is_image else Labelled(x, text_labels(y, name))
        found = replace(found, columns=mark.columns)
        return found.at_site(mark.site) if mark.site else found

    if (train := part("train")) is None:
        raise ValueError("x_train is empty")
    return Source(train, part("test"))

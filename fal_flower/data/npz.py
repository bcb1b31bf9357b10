"""NumPy's `.npz` archives."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fal_flower.config.values import squeezed
from fal_flower.data.arrays import clean
from fal_flower.data.images import Images, Source, Splits
from fal_flower.data.limits import check_size
from fal_flower.support.errors import InputError
from fal_flower.support.files import replacing

_IMAGES, _LABELS = ("x", "images", "data"), ("y", "labels", "targets", "target")


def read_npz(path: Path) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            train = _split(archive, "train") or _split(archive, "")
            if train is None:
                found = ", ".join(name.removesuffix(".npy") for name in archive.namelist()[:12])
                raise InputError(
                    f"{path} holds {found or 'nothing'}; name its arrays x_train, y_train, x_test "
                    f"and y_test, or train_images, train_labels and so on"
                )
            test = _split(archive, "test") or _split(archive, "val") or _split(archive, "valid")
            return Source(train, test)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is damaged or is no .npz archive: {error}") from None


def write_npz(path: Path, data: Splits) -> None:
    with replacing(path) as file:
        np.savez(
            file,
            x_train=data.train.pixels,
            y_train=data.train.labels,
            x_test=data.test.pixels,
            y_test=data.test.labels,
        )


def _split(archive: zipfile.ZipFile, split: str) -> Images | None:
    images, labels = (_member(archive, split, words) for words in (_IMAGES, _LABELS))
    if images is None and labels is None:
        return None
    name = f"{(images or labels or '').removesuffix('.npy')} in {archive.filename}"
    if images is None or labels is None:
        raise InputError(f"{name} has no matching array of {'labels' if images else 'images'}")
    return clean(_array(archive, images), _array(archive, labels), name)


def _member(archive: zipfile.ZipFile, split: str, words: tuple[str, ...]) -> str | None:
    wanted = {name for word in words for name in (word + split, split + word)}
    found = [name for name in archive.namelist() if squeezed(name.removesuffix(".npy")) in wanted]
    if len(found) > 1:
        raise InputError(f"{archive.filename} holds both {found[0]} and {found[1]}; keep one")
    return found[0] if found else None


def _array(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    name = f"{member.removesuffix('.npy')} in {archive.filename}"
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise InputError(
                f"{name} holds Python objects, and those are never unpickled. Save labels with "
                f".astype(str), and images as one array of a single size"
            )
        check_size(name, shape, dtype.itemsize)
        if math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
            raise EOFError(f"{member} is shorter than its header says")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)

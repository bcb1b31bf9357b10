"""Folders of images by class, with or without `train/` and `test/`."""

import re
import unicodedata
from pathlib import Path

import numpy as np

from fal_flower.data.arrays import clean_labels
from fal_flower.data.images import Images, Source, sorted_classes
from fal_flower.data.pictures import decode_all
from fal_flower.support.errors import InputError

# The last few cannot be read. They are listed so that they are named, not skipped as strays.
_IMAGE = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[pgb]m|heic|avif|dcm)", re.I)
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")


def read_folders(root: Path, side: int) -> Source:
    folders = {path.name.lower(): path for path in _entries(root) if path.is_dir()}
    train, test = (
        next((folders[n] for n in names if n in folders), None) for names in (_TRAIN, _TEST)
    )
    if train is None and test is not None and not any(map(_is_image, _entries(test))):
        raise InputError(f"{root} has {test.name}/ but no train/")
    listed = _by_class(train or root)
    count = len(listed)
    if train and test:
        listed += _by_class(test)
    pixels = decode_all(((str(path), str(path)) for _, path in listed), len(listed), side)
    return Images(pixels, np.array([label for label, _ in listed])).cut(count)


def _by_class(folder: Path) -> list[tuple[str, Path]]:
    found: dict[str, list[Path]] = {}
    for entry in _entries(folder):
        if entry.is_dir() and (files := _images_under(entry, ())):
            label = str(clean_labels(np.array([entry.name]), str(folder))[0])
            found.setdefault(label, []).extend(files)
    if not found:
        raise InputError(
            f"found no data in {folder}: it needs a folder of images for each class, SVHN's .mat "
            f"files or IDX files. For an .npz, name the file itself; pickled batches are not read"
        )
    return [(label, path) for label in sorted_classes(found) for path in found[label]]


def _images_under(folder: Path, above: tuple[Path, ...]) -> list[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return []
    files = []
    for entry in _entries(folder):
        if entry.is_dir():
            files += _images_under(entry, (*above, real))
        elif _is_image(entry):
            files.append(entry)
    return files


def _is_image(path: Path) -> bool:
    return bool(_IMAGE.fullmatch(path.suffix))


def _entries(folder: Path) -> list[Path]:
    """List a folder without its hidden entries, in the same order on every system."""
    shown = (path for path in folder.iterdir() if not path.name.startswith((".", "__", "@eaDir")))
    return sorted(shown, key=_natural)


def _natural(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", unicodedata.normalize("NFC", path.stem))
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name

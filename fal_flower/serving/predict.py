"""Classify raw files, rows or arrays."""

import math
import secrets
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clients.private.streams import SECRET_BYTES, SecretStreams
from clients.voting import Ballot, DependentDrawsError, Vote, Voter
from fal_flower.config.input_kinds import RANGED
from fal_flower.data.readers import signal_files
from fal_flower.data.readers.image_files import is_picture
from fal_flower.data.readers.npz import opened_npz
from fal_flower.data.readers.tables.sheet import Sheet
from fal_flower.data.readers.unlabelled import read_raw
from fal_flower.runs.manifest import Manifest
from fal_flower.serving import preparation
from fal_flower.serving.preparation import Rows, Warn
from fal_flower.support.errors import InputError
from fal_flower.support.progress import showing_tasks
from fal_flower.support.wording import joined

_BATCH_VALUES = 2**20


class _Prepared(NamedTuple):
    places: pd.DataFrame
    """The `file` of each example and, unless that is a picture, its `row`."""
    batches: Iterator[NDArray[Any]]


def predict(
    model: nn.Module,
    manifest: Manifest,
    sources: Sequence[Any],
    warn: Warn,
    *,
    probabilities: bool = False,
    vote: Vote | None = None,
) -> pd.DataFrame:
    """Return `file` or `row`, `label` and `confidence`. Rows of several files have both."""
    if not sources:
        raise InputError("give at least one file to classify")
    numbers = [f" {n + 1}" * (len(sources) > 1) for n in range(len(sources))]
    parts = [_prepared(s, n, manifest, warn) for s, n in zip(sources, numbers, strict=True)]
    table = pd.concat([part.places for part in parts], ignore_index=True)
    if len(parts) == 1 and "row" in table and not _is_folder(sources[0]):
        table = table.drop(columns="file")
    batches = (torch.tensor(preparation.as_floats(x)) for part in parts for x in part.batches)
    if vote:
        return table.assign(**_votes(model, manifest, batches, vote, len(table)))
    with torch.no_grad():
        shares = torch.cat([model(x).softmax(1) for x in batches])
    confidence, chosen = shares.max(1)
    labels = [manifest.classes[index] for index in chosen.tolist()]
    table = table.assign(label=labels, confidence=confidence.numpy())
    if not probabilities:
        return table
    headings = [f"probability_{name}" for name in manifest.classes]
    return pd.concat([table, pd.DataFrame(shares.numpy(), columns=headings)], axis=1)


def _votes(
    model: nn.Module, manifest: Manifest, batches: Iterator[Tensor], vote: Vote, total: int
) -> dict[str, Any]:
    """The noise is secret, or an attacker could choose an input to suit it."""
    rng = SecretStreams(secret=secrets.token_bytes(SECRET_BYTES)).generator("vote")
    voter, ballots = None, list[Ballot]()
    with showing_tasks() as show:
        for x in chain.from_iterable(batches):
            try:
                voter = voter or Voter(model, x[None], vote, manifest.input.movable)
            except DependentDrawsError as error:
                raise InputError(str(error)) from None
            ballots.append(voter(x, rng))
            show("Voting", len(ballots) / total)
    labels = [manifest.classes[each.winner] if each.radius else None for each in ballots]
    return {
        "label": pd.Series(labels, dtype=object),
        "confidence": [each.share for each in ballots],
        "radius": [math.floor(1e4 * each.radius) / 1e4 for each in ballots],  # as it is printed
    }


def _prepared(source: Any, number: str, manifest: Manifest, warn: Warn) -> _Prepared:
    """`number` tells apart several sources that have no name."""
    wanted = manifest.input
    size = max(1, _BATCH_VALUES // int(np.prod(wanted.shape)))
    if isinstance(source, str | Path) and not (source := Path(source).expanduser()).exists():
        raise InputError(f"there is no {source}")
    if wanted.kind == "table" and isinstance(source, pd.Series):  # a row, whose index names columns
        source = source.to_frame().T.infer_objects()
    if wanted.kind == "image" and isinstance(source, Path) and not _holds_array(source):
        paths = _pictures(source)
        batches = (
            np.stack([preparation.from_picture(each, wanted, warn) for each in paths[i : i + size]])
            for i in range(0, len(paths), size)
        )
        return _Prepared(pd.DataFrame({"file": list(map(str, paths))}), batches)
    unnamed = "DataFrame" if isinstance(source, pd.DataFrame) else "array"
    name = str(source) if isinstance(source, Path) else unnamed + number
    if wanted.kind in RANGED and isinstance(source, Path | pd.DataFrame):
        places, values = read_raw(source, wanted, manifest.config, warn)
        places = places if isinstance(source, Path) else places.assign(file=name)
    else:
        rows, values = _rows(source, f"the {name}" if name == unnamed else name, manifest, warn)
        places = pd.DataFrame({"file": name, "row": rows + 1})
    return _Prepared(places, (values[i : i + size] for i in range(0, len(values), size)))


def _rows(source: Any, name: str, manifest: Manifest, warn: Warn) -> tuple[Rows, NDArray[Any]]:
    if not isinstance(source, Path | pd.DataFrame):
        return preparation.from_array(_array(source, name), name, manifest, warn)
    if isinstance(source, pd.DataFrame):
        if manifest.input.kind == "image":
            raise InputError("this model takes image files, folders of them or arrays, not rows")
        return preparation.from_sheet(Sheet.in_memory(source, name), manifest, warn)
    if _holds_array(source):
        return preparation.from_array(_loaded(source), name, manifest, warn)
    if source.is_dir() or is_picture(source.name):
        raise InputError(f"this model takes the rows of a table or an array, and {name} is neither")
    headings = [column.name for column in manifest.input.columns]
    return preparation.from_sheet(Sheet.open(source, headings), manifest, warn)


def _array(source: Any, name: str) -> NDArray[Any]:
    if isinstance(source, list) and source and all(map(_is_path, source)):
        raise InputError("give each path as an argument of its own: predict(*paths)")
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu().to_dense()
        source = source.float() if source.dtype == torch.bfloat16 else source
    try:
        if np.ma.is_masked(source):
            source = np.where(source.mask, np.nan, source.data)
        array = np.asarray(source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} is not one array of a single shape ({error}); give the inputs alone, with "
            f"no labels"
        ) from None
    if not array.ndim:
        raise InputError(
            f"predict takes paths, DataFrames, arrays and tensors, not a {type(source).__name__}"
        )
    return array


def _is_folder(source: Any) -> bool:
    return isinstance(source, str | Path) and Path(source).expanduser().is_dir()


def _is_path(item: Any) -> bool:
    if isinstance(item, str):
        return is_picture(item) or item.lower().endswith((".csv", ".parquet", ".npy", ".wav"))
    return isinstance(item, Path)


def _holds_array(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") and path.is_file()


def _loaded(path: Path) -> NDArray[Any]:
    if path.suffix.lower() == ".npy":
        return signal_files.load(str(path)).values
    with opened_npz(path) as archive:
        names = list(archive)
        if len(names := ["x"] if "x" in names else names) == 1:
            return archive[names[0]]
    raise InputError(f"{path} holds {joined(names) or 'nothing'}; name the array to classify x")


def _pictures(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    found = [p for p in sorted(source.rglob("[!.]*")) if is_picture(p.name) and p.is_file()]
    if not found:
        raise InputError(f"{source} holds no images")
    return found

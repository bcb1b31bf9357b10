"""What a run's input is: its shape, what an attacker may change, and how raw data becomes it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt

from fal_flower.config.values import suggestion
from fal_flower.data.columns import Cells, Column, codes_in, column_key
from fal_flower.data.examples import Labelled, Splits
from fal_flower.data.labels import LabelGroups, first_spellings, renamed
from fal_flower.data.limits import MAX_FEATURES, check_size
from fal_flower.support.errors import InputError


class Encoded(NamedTuple):
    values: NDArray[Any]
    clipped: int = 0
    """Numbers outside their training range."""
    unseen: int = 0
    """Cells of a category that training lacks, or empty where training's never were."""


class Input(BaseModel):
    """Every value of an input lies in [0, 1].

    An image has the shape (C, H, W). A table's row has, for each of `columns` in turn, its scaled
    number or a 1 for its category, and then a 1 if it is empty, for a column that has `gaps`.
    """

    model_config = ConfigDict(frozen=True)

    shape: tuple[PositiveInt, ...]
    image_size: int = 0
    pixel_max: float = 0
    columns: tuple[Column, ...] = ()
    fixed: tuple[str, ...] = ()
    """The columns of numbers that an attacker cannot change. Categories never can be changed."""

    @property
    def movable(self) -> list[int] | None:
        """The places of the values that an attacker may change, or None for all of an image."""
        if not self.columns:
            return None
        return [place for place, column in self.places() if self.moves(column)]

    def moves(self, column: Column) -> bool:
        return column.kind == "number" and column.name not in self.fixed

    def places(self) -> Iterator[tuple[int, Column]]:
        place = 0
        for column in self.columns:
            yield place, column
            place += _width(column)

    def encode(self, data: Labelled) -> Encoded:
        if not self.columns:
            return Encoded(data.inputs)
        check_size("the table, with a value for each category,", (len(data), *self.shape), 4)
        result, clipped, unseen = np.zeros((len(data), *self.shape), np.float32), 0, 0
        for (place, column), (values, own) in zip(self.places(), self._cells(data), strict=True):
            empty = np.isnan(values)
            if column.kind == "number":
                assert column.low is not None
                assert column.high is not None
                span = column.high - column.low or 1
                scaled = (values.astype(np.float64) - column.low) / span
                clipped += int(((values < column.low) | (values > column.high)).sum())
                result[:, place] = np.nan_to_num(scaled).clip(0, 1)
            else:
                codes = codes_in(values, own, column)
                known = np.flatnonzero(codes >= 0)
                unseen += int((codes < 0).sum())
                result[known, place + codes[known].astype(int)] = 1
            if column.gaps:
                result[:, place + _width(column) - 1] = empty
            else:
                unseen += int(empty.sum())
        return Encoded(result, clipped, unseen)

    def _cells(self, data: Labelled) -> Iterator[tuple[Cells, Column]]:
        found = {own.key: (data.inputs[:, place], own) for place, own in enumerate(data.columns)}
        for column in self.columns:
            if column.key not in found:
                raise InputError(f"the data has no column {column.name}, which the model needs")
            if found[column.key][1].kind not in (column.kind, "empty"):
                raise InputError(f"the column {column.name} no longer holds a {column.kind}")
            yield found[column.key]


class Task(BaseModel):
    """What the sites must agree on: the input, and the label of each of the model's outputs."""

    input: Input
    labels: list[str]
    pretrained: bool = False
    """Whether the weights descend from published ones, for which timm may build another network."""
    spellings: dict[str, str] = {}
    """For labels as real sites write them, the one of `labels`, if a site alone finds another."""

    def renaming(self, groups: LabelGroups) -> dict[str, str]:
        """Map the labels of a site that has these `groups` to the task's, where they differ."""
        return {
            own: self.spellings[written]
            for own, written in first_spellings(groups).items()
            if self.spellings.get(written, own) != own
        }

    def relabelled(self, shard: Splits) -> Splits:
        if not (names := self.renaming(shard.about.label_groups)):
            return shard
        train, test = (
            replace(part, labels=renamed(part.labels, lambda label: names.get(label, label)))
            for part in (shard.train, shard.test)
        )
        return Splits(train, test, replace(shard.about, label_groups=()))


def table_input(columns: Sequence[Column], fixed: Sequence[str], dropped: Sequence[str]) -> Input:
    """Keep the columns that can tell rows apart. `dropped` ones may be called fixed too."""
    known = [column.key for column in columns]
    for name in fixed:
        if column_key(name) not in [*known, *map(column_key, dropped)]:
            raise InputError(
                f"fixed-columns names {name}, which is not a feature{suggestion(name, known)}"
            )
    used = tuple(column for column in columns if not why_unused(column))
    width = sum(map(_width, used))
    if not 0 < width <= MAX_FEATURES:
        raise InputError(
            f"the table's usable columns make {width:,} values, counting one for each category, "
            f"and a run needs 1 to {MAX_FEATURES:,}; check drop-columns"
        )
    keys = set(map(column_key, fixed))
    names = tuple(c.name for c in used if c.key in keys and c.kind == "number")
    return Input(shape=(width,), columns=used, fixed=names)


def why_unused(column: Column) -> str:
    if column.kind in ("id", "empty"):
        return "ids" if column.kind == "id" else "empty"
    varies = column.low != column.high or len(column.categories) > 1 or column.gaps
    return "" if varies else "constant"


def _width(column: Column) -> int:
    return (len(column.categories) or 1) + column.gaps

"""What a node tells the server about its data. The server holds none itself."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from fal_flower.config.schema import Config
from fal_flower.data.columns import Column, merged, observed
from fal_flower.data.examples import Splits
from fal_flower.data.inputs import Input, Task, table_input
from fal_flower.data.labels import is_whole, sorted_classes
from fal_flower.data.partition import heterogeneity
from fal_flower.data.shards import check_class_count
from fal_flower.support.errors import InputError


class SiteFacts(BaseModel):
    client: int
    name: str = Field(min_length=1)
    shape: tuple[PositiveInt, ...]
    value_range: tuple[float, float] = (0, 1)
    columns: tuple[Column, ...] = ()
    train_counts: dict[str, PositiveInt] = Field(min_length=1)
    test_labels: list[str]
    test_examples: NonNegativeInt
    test_origin: str
    class_names: dict[str, str]
    fingerprint: str
    unread: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, shard: Splits, client: int) -> Self:
        train, about = shard.train, shard.about
        white = 255 if train.inputs.dtype == np.uint8 else 1
        extremes = (0, 1) if train.columns else (train.inputs.min(), train.inputs.max())
        return cls(
            client=client,
            name=about.site or str(client),
            shape=train.shape,
            value_range=(extremes[0] / white, extremes[1] / white),
            columns=observed(train.inputs, train.columns) if train.columns else (),
            train_counts=train.counts(),
            test_labels=list(shard.test.counts()),
            test_examples=len(shard.test),
            test_origin=about.test_origin,
            class_names={**about.class_names},
            fingerprint=shard.fingerprint,
            unread=about.unread,
            warnings=about.warnings,
        )

    @property
    def train_examples(self) -> int:
        return sum(self.train_counts.values())


class DataFacts(Task):
    """What all the sites' data is, taken together."""

    image_shape: tuple[PositiveInt, ...] | None
    classes: list[int | str]
    """The labels or, where those are numbers that the data also names, the names."""
    sites: list[str]
    fingerprints: list[str]
    heterogeneity: float

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if "input" in fields:
            return fields
        size = fields["keys"]["image-size"]
        return fields | {
            "input": {"shape": fields["image_shape"], "image_size": size},
            "labels": list(map(str, fields["classes"])),
            "sites": list(map(str, range(len(fields["fingerprints"])))),
        }

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.classes))


def facts_of(shards: Sequence[Splits]) -> list[SiteFacts]:
    return [SiteFacts.of(shard, client) for client, shard in enumerate(shards)]


def combine(sites: Sequence[SiteFacts], config: Config) -> DataFacts:
    """Agree on the input, and fix the classes as the sorted union of the sites' labels."""
    labels = sorted_classes(
        label for site in sites for label in (*site.train_counts, *site.test_labels)
    )
    check_class_count(len(labels))
    if not any(site.test_examples for site in sites):
        raise InputError("no site has a test example, or two examples to take one from")
    if config.validation_share and all(site.train_examples < 2 for site in sites):
        raise InputError(
            "one training example is too few for a validation split; set validation-share=0, "
            "or use fewer clients"
        )
    counts = [[site.train_counts.get(label, 0) for label in labels] for site in sites]
    found, names = _input(sites, config), _class_names(sites)
    repeated = Counter(site.name for site in sites)
    return DataFacts(
        input=found,
        image_shape=None if found.columns else found.shape,
        classes=[
            names.get(label) or (int(label) if is_whole(label) else label) for label in labels
        ],
        labels=labels,
        sites=[s.name + f" ({s.client})" * (repeated[s.name] > 1) for s in sites],
        fingerprints=[site.fingerprint for site in sites],
        heterogeneity=heterogeneity(counts),
    )


def all_columns(sites: Sequence[SiteFacts]) -> tuple[Column, ...]:
    return merged({f"site {site.name}": site.columns for site in sites})


def _input(sites: Sequence[SiteFacts], config: Config) -> Input:
    if all(site.columns for site in sites):
        if config.augment != "none":
            raise InputError(f"augment={config.augment} is for images, and the data is a table")
        dropped = [*config.listed("drop-columns"), config.site_column]
        found = table_input(all_columns(sites), config.listed("fixed-columns"), dropped)
        if config.radius and not found.movable:
            raise InputError(
                "an attacker can change no column, since each is a category or in fixed-columns; "
                "free a column of numbers, or set rho=0"
            )
        return found
    ((shape, _),) = Counter(site.shape for site in sites).most_common(1)
    usual = next(site.name for site in sites if site.shape == shape)
    if odd := [site for site in sites if site.shape != shape]:
        raise InputError(
            "".join(f"site {site.name} has inputs of shape {site.shape}, " for site in odd[:5])
            + f"but site {usual} has {shape}; give all the same channels, and set image-size"
        )
    if config.fixed_columns:
        raise InputError("fixed-columns is for tables, and the data is images")
    return Input(shape=shape, image_size=config.image_size, pixel_max=config.pixel_max)


def _class_names(sites: Sequence[SiteFacts]) -> dict[str, str]:
    names: dict[str, str] = {}
    for site in sites:
        for label, name in site.class_names.items():
            if names.setdefault(label, name) != name:
                raise InputError(
                    f"the label {label} means {name} at site {site.name}, and {names[label]} at "
                    f"another; give all sites the same list of classes"
                )
    return names

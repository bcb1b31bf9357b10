"""What a node tells the server about its data. The server holds none itself."""

from collections import Counter
from typing import Self

from pydantic import BaseModel, Field, PositiveInt

from fal_flower.data.images import Splits, is_whole, sorted_classes
from fal_flower.data.partition import heterogeneity
from fal_flower.data.shards import check_class_count
from fal_flower.support.errors import InputError


class SiteFacts(BaseModel):
    client: int
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    train_counts: dict[str, PositiveInt] = Field(min_length=1)
    test_labels: list[str]
    fingerprint: str

    @classmethod
    def of(cls, shard: Splits, client: int) -> Self:
        return cls(
            client=client,
            shape=shard.train.shape,
            train_counts=shard.train.counts(),
            test_labels=list(shard.test.counts()),
            fingerprint=shard.fingerprint,
        )


class DataFacts(BaseModel):
    """What all the sites' data is, taken together."""

    image_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    classes: list[int | str]
    fingerprints: list[str]
    heterogeneity: float

    @property
    def labels(self) -> list[str]:
        return [str(label) for label in self.classes]


def combine(sites: list[SiteFacts]) -> DataFacts:
    """Fix the image shape, and the classes as the sorted union of the sites' labels."""
    ((shape, _),) = Counter(site.shape for site in sites).most_common(1)
    usual = next(site.client for site in sites if site.shape == shape)
    if odd := [site for site in sites if site.shape != shape]:
        raise InputError(
            "".join(f"site {site.client} has images of shape {site.shape}, " for site in odd)
            + f"but site {usual} has {shape}; give all the same channels, and set image-size"
        )
    classes = sorted_classes(
        label for site in sites for label in (*site.train_counts, *site.test_labels)
    )
    check_class_count(len(classes))
    counts = [[site.train_counts.get(label, 0) for label in classes] for site in sites]
    return DataFacts(
        image_shape=shape,
        classes=[int(label) if is_whole(label) else label for label in classes],
        fingerprints=[site.fingerprint for site in sites],
        heterogeneity=heterogeneity(counts),
    )


def untrained_classes(sites: list[SiteFacts]) -> list[str]:
    trained = {label for site in sites for label in site.train_counts}
    return sorted_classes({label for site in sites for label in site.test_labels} - trained)

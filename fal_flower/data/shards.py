"""Each client's data under a config."""

from functools import lru_cache

import numpy as np

from clients.seeds import stream
from fal_flower.config.schema import Config
from fal_flower.data import partition, sources
from fal_flower.data.images import Images, Source, Splits, sorted_classes
from fal_flower.data.limits import MAX_CLASSES
from fal_flower.support.errors import InputError


def make_shards(config: Config, source: Source | None = None) -> list[Splits]:
    """Split `source`, which by default is read from the config's `dataset`."""
    data = sources.prepare(
        source or sources.read(config.dataset, config.image_size),
        config.dataset,
        seed=config.seed,
        image_size=config.image_size,
        train_size=config.train_size,
        test_size=config.test_size,
    )
    classes = data.classes
    check_class_count(len(classes))
    train = _deal(data.train, "training", classes, config)
    test = _deal(data.test, "test", classes, config)
    return [Splits(*pair) for pair in zip(train, test, strict=True)]


@lru_cache(maxsize=1)
def cached_shards(config: Config) -> list[Splits]:
    """For Flower's own simulation, whose workers each serve many clients of one run."""
    return make_shards(config)


def site_shard(path: str, config: Config) -> Splits:
    """A real site uses all of its own data: the subset and partition keys do not apply."""
    source = sources.read(path, config.image_size)
    return sources.prepare(source, path, seed=config.seed, image_size=config.image_size)


def take_validation(shard: Splits, config: Config, client: int) -> tuple[Images, Images | None]:
    """Return what the client trains on, and what it holds out."""
    if not config.validation_share:
        return shard.train, None
    if len(shard.train) < 2:
        raise InputError(
            "one training example is too few for a validation split; set validation-share=0, "
            "or use fewer clients"
        )
    return shard.train.hold_out(config.validation_share, stream(config.seed, "validation", client))


def classes_of(shards: list[Splits]) -> list[str]:
    return sorted_classes(label for shard in shards for label in shard.classes)


def check_class_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise InputError(
            f"a run needs 2 to {MAX_CLASSES:,} classes, not {count:,}; check the labels"
        )


def _deal(images: Images, split: str, classes: list[str], config: Config) -> list[Images]:
    clients = config.clients
    if clients > len(images):
        raise InputError(
            f"clients={clients} is more than the {len(images)} {split} examples; "
            f"every client needs at least one"
        )
    labels, rng = images.indices(classes), stream(config.seed, f"{split} partition")
    if config.partition == "skew":
        owners = partition.skew(labels, clients, config.shared_percent, rng)
    elif config.partition == "iid":
        owners = partition.iid(len(labels), clients, rng)
    else:
        concentrations = np.full(clients, config.concentration)
        proportions = stream(config.seed, "dirichlet").dirichlet(concentrations, len(classes))
        owners = partition.by_proportions(labels, proportions, rng)
    sizes = np.bincount(owners, minlength=clients)
    if not sizes.all():
        raise InputError(
            f"the {config.partition} split leaves client {sizes.argmin()} with no {split} "
            f"examples; raise concentration, use fewer clients, or try another seed"
        )
    rows = np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])
    return [images[part] for part in rows]

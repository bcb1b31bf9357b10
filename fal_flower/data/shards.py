"""Each client's data under a config."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from clients.seeds import stream
from fal_flower.config.keys import MAX_CLIENTS
from fal_flower.config.schema import Config
from fal_flower.data import partition, sources
from fal_flower.data.columns import with_used_categories
from fal_flower.data.examples import Labelled, Source, Splits, aligned, rows_by_owner
from fal_flower.data.image_arrays import resized_all
from fal_flower.data.labels import sorted_classes
from fal_flower.data.limits import MAX_CLASSES
from fal_flower.data.readers.split_names import natural_order, readable
from fal_flower.data.repeats import repeat_warnings
from fal_flower.support.errors import InputError
from fal_flower.support.wording import counted, listed

_TEST_SHARE = 0.2
_HELD_OUT = "a seeded fifth of each class"


def make_shards(config: Config, source: Source | None = None) -> list[Splits]:
    """Split `source`, which by default is read from the config's `dataset`.

    The first shard alone carries the remarks on the reading.
    """
    # No name is bound to what is read here, so that each copy can be freed once it is used.
    split = _natural if config.partition == "natural" else _made_up
    shards = split([source or sources.read(config.dataset, config)], config)
    check_class_count(len(classes_of(shards)))
    shards = [replace(shard, about=replace(shard.about, label_groups=())) for shard in shards]
    quiet = [
        replace(s, about=replace(s.about, unread=(), changes={}, warnings=())) for s in shards[1:]
    ]
    return [shards[0], *quiet]


def with_clients(config: Config, shards: list[Splits]) -> Config:
    """In a natural federation, the data says how many clients there are."""
    return config.model_copy(update={"clients": len(shards)})


@lru_cache(maxsize=1)
def cached_shards(config: Config) -> list[Splits]:
    """For Flower's own simulation, whose workers each serve many clients of one run."""
    return make_shards(config)


def site_shard(path: str, config: Config, source: Source | None = None) -> Splits:
    """A real site uses all of its own data: the subset and partition keys do not apply."""
    source = source or sources.read(path, config, one_site=True)
    names = [] if source.train.sites is None else np.unique(source.train.sites).tolist()
    if len(names) != 1:
        natural = config.partition == "natural"
        names = [readable(Path(path)).partition(".")[0] if natural else ""]
    source = source._replace(about=replace(source.about, site=names[0]))
    shard = _own(_checked([_prepared(source, config)])[0])
    if config.private and shard.about.label_groups:  # a small group would show its rows' labels
        return replace(shard, about=replace(shard.about, label_groups=(tuple(shard.classes),)))
    return shard


def take_validation(shard: Splits, config: Config, client: int) -> tuple[Labelled, Labelled | None]:
    """Return what the client trains on, and what it holds out. One example cannot be shared."""
    if not config.validation_share or len(shard.train) < 2:
        return shard.train, None
    return _hold_out(shard.train, config.validation_share, config, "validation", client)


def classes_of(shards: list[Splits]) -> list[str]:
    return sorted_classes(label for shard in shards for label in shard.classes)


def check_class_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise InputError(
            f"a run needs 2 to {MAX_CLASSES:,} classes, not {count:,}; check the labels"
        )


def _hold_out(
    data: Labelled, share: float, config: Config, purpose: str, client: int = 0
) -> tuple[Labelled, Labelled]:
    """Held-out examples are scored exactly, so a private run lets each one's content decide.

    A share of each class would give the classes' sizes away, and another seed would score examples
    that an earlier run had protected.
    """
    if config.private:
        return data.hold_out_by_content(share, purpose)
    return data.hold_out(share, stream(config.seed, purpose, client))


def _prepared(source: Source, config: Config, train_size: int = 0, test_size: int = 0) -> Splits:
    """Hold out a test set if there is none, take the subsets and resize."""
    train, test, about = source
    if test is None:
        train, test = _hold_out(train, _TEST_SHARE, config, "test set")
        about = replace(
            about,
            test_origin=("a fixed fifth" if config.private else _HELD_OUT) if len(test) else "",
        )
    train = _subset(train, train_size, "train", config)
    test = _subset(test, test_size, "test", config)
    if not train.columns:
        train, test = (
            replace(p, inputs=resized_all(p.inputs, config.image_size)) for p in (train, test)
        )
        aligned({"the training data": train, "the test data": test})
    return Splits(train, test, about)


def _checked(shards: list[Splits]) -> list[Splits]:
    """Give the first shard the warning, if any, that test examples repeat training examples."""
    first, *others = shards
    warnings = (*first.about.warnings, *repeat_warnings(shards))
    return [replace(first, about=replace(first.about, warnings=warnings)), *others]


def _subset(data: Labelled, size: int, split: str, config: Config) -> Labelled:
    _check_subset(size, len(data), split)
    if not size:
        return data
    return data[np.sort(stream(config.seed, f"{split} subset").permutation(len(data))[:size])]


def _check_subset(size: int, count: int, split: str) -> None:
    if size > count:
        raise InputError(
            f"{split}-size={size} is more than the {count} examples there are; 0 keeps all"
        )


def _own(shard: Splits) -> Splits:
    """Drop what a shard knows of others: who holds what, and categories that it lacks."""
    parts = [replace(part, sites=None) for part in (shard.train, shard.test)]
    if shard.train.columns:
        own = with_used_categories([part.cells for part in parts], shard.train.columns)
        parts = [part.as_columns(own) for part in parts]
    return Splits(parts[0], parts[1], shard.about)


def _made_up(given: list[Source], config: Config) -> list[Splits]:
    (data,) = _checked([_prepared(given.pop(), config, config.train_size, config.test_size)])
    classes, about = data.classes, data.about
    check_class_count(len(classes))
    if config.site_column != Config().site_column and data.train.sites is not None:
        pooled = (
            f"partition={config.partition} pools the sites in {config.site_column}, and makes up "
            f"{counted(config.clients, 'client')}. To keep those sites, set partition=natural."
        )
        about = replace(about, warnings=(*about.warnings, pooled))
    train, test = (
        _deal(data.train, "training", classes, config),
        _deal(data.test, "test", classes, config),
    )
    del data
    return [_own(Splits(train.pop(0), test.pop(0), about)) for _ in range(config.clients)]


def _deal(data: Labelled, split: str, classes: list[str], config: Config) -> list[Labelled]:
    clients = config.clients
    if clients > len(data):
        raise InputError(
            f"clients={clients} is more than the {len(data)} {split} examples; "
            f"every client needs at least one"
        )
    labels, rng = data.indices(classes), stream(config.seed, f"{split} partition")
    if config.partition == "skew":
        owners = partition.skew(labels, clients, config.shared_percent, rng)
    elif config.partition == "iid":
        owners = partition.iid(len(labels), clients, rng)
    else:
        concentrations = np.full(clients, config.concentration)
        proportions = stream(config.seed, "dirichlet").dirichlet(concentrations, len(classes))
        owners = partition.by_proportions(labels, proportions, rng)
        owners = partition.with_none_empty(owners, labels, proportions)
    if not (sizes := np.bincount(owners, minlength=clients)).all():
        raise InputError(
            f"the {config.partition} split leaves client {sizes.argmin()} with no {split} "
            f"examples; use fewer clients"
        )
    return [data[rows] for rows in rows_by_owner(owners, clients)]


def _natural(given: list[Source], config: Config) -> list[Splits]:
    """Each site gets what it would make of its own data, had it been given that alone."""
    train, test, about = given.pop()
    own, tested = dict(train.site_rows()), dict(test.site_rows()) if test else {}
    if len(own) > MAX_CLIENTS:
        raise InputError(
            f"the data has {len(own):,} sites, and the limit is {MAX_CLIENTS:,}; check site-column"
        )
    if strangers := [name for name in tested if name not in own]:
        told = f"the test data of {listed('site', strangers, most=5)}, which has none to train on"
        about = replace(about, unread=(*about.unread, told))
    parts = [
        Source(
            train[own[name]],
            test[tested[name]] if test and name in tested else None,
            replace(about, site=name),
        )
        for name in sorted(own, key=lambda name: (natural_order(name), name))
    ]
    del train, test
    shards = [_prepared(parts.pop(0), config) for _ in own]
    train_sizes = _shares([len(shard.train) for shard in shards], config.train_size, "train")
    test_sizes = _shares([len(shard.test) for shard in shards], config.test_size, "test")
    shards = _checked(
        [
            _prepared(Source(shard.train, shard.test, shard.about), config, *sizes)
            for sizes in zip(train_sizes, test_sizes, strict=True)
            for shard in [shards.pop(0)]
        ]
    )
    return [_own(shards.pop(0)) for _ in own]


def _shares(sizes: list[int], total: int, split: str) -> list[int]:
    """Share out a subset in proportion, leaving no site without an example. Zeros keep all."""
    _check_subset(total, sum(sizes), split)
    if not total:
        return [0] * len(sizes)
    ends = np.rint(np.cumsum([0, *sizes]) * total / sum(sizes)).astype(int)
    shares: list[int] = np.diff(ends).clip(1, sizes).tolist()
    return shares

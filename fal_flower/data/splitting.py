"""A data set's one test set. It is taken at each site, before any partition is made."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from clients.seeds import stream
from fal_flower.config.keys import MAX_CLIENTS
from fal_flower.config.schema import Config
from fal_flower.data import holding_out
from fal_flower.data.examples import Labelled, Source, Splits, aligned
from fal_flower.data.holding_out import Flags, parted
from fal_flower.data.image_arrays import resized_all
from fal_flower.data.labels import Names
from fal_flower.data.readers.split_names import natural_order
from fal_flower.support.errors import InputError
from fal_flower.support.wording import listed

_TEST_SHARE = 0.2


def sites_of(source: Source, config: Config) -> list[Source]:
    """Return each site's data, or all of it as one where sites cannot each be given a test set."""
    train, test, about = source
    natural = config.partition == "natural"
    if not natural and (train.sites is None or config.run_format < 4):
        return [source]
    own, tested = dict(train.site_rows()), dict(test.site_rows()) if test else {}
    strangers = [name for name in tested if name not in own]
    if not natural and (strangers or len(own) > min(MAX_CLIENTS, len(train) - 1)):
        return [source]
    if len(own) > MAX_CLIENTS:
        raise InputError(
            f"the data has {len(own):,} sites, and the limit is {MAX_CLIENTS:,}; check site-column"
        )
    if strangers:
        told = f"the test data of {listed('site', strangers, most=5)}, which has none to train on"
        about = replace(about, unread=(*about.unread, told))
    return [
        Source(
            train[own[name]],
            test[tested[name]] if test and name in tested else None,
            replace(about, site=name),
        )
        for name in sorted(own, key=lambda name: (natural_order(name), name))
    ]


def with_test_sets(
    sites: list[Source], config: Config, train_size: int = 0, test_size: int = 0
) -> list[Splits]:
    """Hold out a test set where there is none, take the subsets and resize.

    Each site gets what it would make of its data alone, unless it shares a person with another.
    `sites` is emptied, so that each copy of the data can be freed once it is used.
    """
    repeated, sides, chosen = _repeated_groups(sites), _given_sides(sites), hashlib.sha256()
    whole = []
    while sites:
        train, test, about = _only_if_repeated(sites.pop(0), repeated)
        if test is None and not about.exported:
            held = _test_flags(train, sides, config)
            chosen.update(held.tobytes())
            train, test = parted(train, held)
            about = replace(about, test_origin=_origin(train, config) if len(test) else "")
        whole.append(Splits(train, test or train[:0], about))
    train_sizes = _shares([len(site.train) for site in whole], train_size, "train")
    test_sizes = _shares([len(site.test) for site in whole], test_size, "test")
    chosen.update(repr([test_size, test_size and config.seed]).encode())
    sampled = []
    for sizes in zip(train_sizes, test_sizes, strict=True):
        sampled.append(_sampled(whole.pop(0), *sizes, config))
        chosen.update(repr(sampled[-1].test.labels.tolist()).encode())
    name = chosen.hexdigest()[:16]
    return [replace(site, about=replace(site.about, test_set=name)) for site in sampled]


def take_validation(shard: Splits, config: Config, client: int) -> tuple[Labelled, Labelled | None]:
    """Return what the client trains on, and what it holds out. One person cannot be shared."""
    train, share = shard.train, config.validation_share
    if not share or train.people_count < 2:
        return train, None
    if config.private and train.groups is not None:
        raise InputError("a private run cannot hold out a share of people; set validation-share=0")
    if config.private:
        return parted(train, _whatever_the_seed(train, share, "validation"))
    if train.groups is not None:
        return parted(train, holding_out.by_group_name(train, share, f"validation {config.seed}"))
    rng = stream(config.seed, "validation", client)
    return parted(train, holding_out.of_each_class(train, share, rng))


def shared_people(sites: Sequence[Splits]) -> Iterator[str]:
    """Warn of the people whom the data's own test set shares with its training data."""
    trained = _named([site.train for site in sites])
    tested = _named([site.test for site in sites])
    if (shared := np.isin(tested, trained)).any():
        yield (
            f"{len(np.unique(tested[shared])):,} of the {len(np.unique(tested)):,} people in the "
            f"test set are in the training data too, with {shared.sum():,} of its examples. Test "
            f"figures may be too high; give each person to one side"
        )


def _whatever_the_seed(data: Labelled, share: float, purpose: str) -> Flags:
    """Held-out examples are scored exactly, so a private run lets each one's content decide.

    A share of each class would give the classes' sizes away, and another seed would score examples
    that an earlier run had protected.
    """
    if data.groups is not None:
        return holding_out.by_group_name(data, share, purpose)
    return holding_out.by_content(data, share, purpose)


def _test_flags(data: Labelled, sides: dict[str, bool], config: Config) -> Flags:
    """`sides` says who is tested, of the people that other sites have settled. It gains these."""
    if config.private:
        held = _whatever_the_seed(data, _TEST_SHARE, "test set")
    else:
        held = holding_out.of_each_class(data, _TEST_SHARE, stream(config.seed, "test set", 0))
    if data.groups is not None:
        for row, person in enumerate(data.groups.tolist()):
            if person:
                held[row] = sides.setdefault(person, held[row])
    if held.all():
        raise InputError(
            "every person of one site is in the test set of another; give the data a split column "
            "or, if each site numbers its own people, put the site's name in their ids"
        )
    return held


def _origin(data: Labelled, config: Config) -> str:
    if data.groups is not None:
        return f"a {'fixed' if config.private else 'seeded'} fifth of the people"
    return "a fixed fifth" if config.private else "a seeded fifth of each class"


def _named(parts: Sequence[Labelled | None]) -> Names:
    """Return the person of each example that has one."""
    groups = [part.groups for part in parts if part and part.groups is not None]
    names = np.concatenate([np.array([], str), *groups])
    return np.asarray(names[names != ""])


def _repeated_groups(sites: Sequence[Source]) -> set[str]:
    everyone = _named([part for site in sites for part in (site.train, site.test)])
    names, counts = np.unique(everyone, return_counts=True)
    return set(names[counts > 1].tolist())


def _given_sides(sites: Sequence[Source]) -> dict[str, bool]:
    given = [site for site in sites if site.test]
    if len(given) == len(sites):
        return {}
    trained, tested = _named([site.train for site in given]), _named([s.test for s in given])
    return dict.fromkeys(trained.tolist(), False) | dict.fromkeys(tested.tolist(), True)


def _only_if_repeated(site: Source, repeated: set[str]) -> Source:
    """Where nobody has a second example, the examples are independent."""
    train, test, about = site
    if about.exported or not repeated.isdisjoint(_named([train, test]).tolist()):
        return site
    return Source(
        replace(train, groups=None),
        replace(test, groups=None) if test else None,
        replace(about, grouped_by=""),
    )


def _shares(sizes: list[int], total: int, split: str) -> list[int]:
    """Share out a subset in proportion, leaving no site without an example. Zeros keep all."""
    if total > sum(sizes):
        raise InputError(
            f"{split}-size={total} is more than the {sum(sizes)} examples there are; 0 keeps all"
        )
    if not total:
        return [0] * len(sizes)
    ends = np.rint(np.cumsum([0, *sizes]) * total / sum(sizes)).astype(int)
    shares: list[int] = np.diff(ends).clip(1, sizes).tolist()
    return shares


def _sampled(site: Splits, train_size: int, test_size: int, config: Config) -> Splits:
    train = _subset(site.train, train_size, "train", config.seed)
    test = _subset(site.test, test_size, "test", config.seed)
    if not train.columns:
        train, test = (
            replace(p, inputs=resized_all(p.inputs, config.image_size)) for p in (train, test)
        )
        aligned({"the training data": train, "the test data": test})
    return Splits(train, test, site.about)


def _subset(data: Labelled, size: int, split: str, seed: int) -> Labelled:
    if not size:
        return data
    return data[np.sort(stream(seed, f"{split} subset").permutation(len(data))[:size])]

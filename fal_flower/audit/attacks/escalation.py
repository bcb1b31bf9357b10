"""Spend the costly attacks where a sample shows that they pay."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from clients.streams import Streams
from fal_flower.audit.attacks.autoattack import Costly
from fal_flower.audit.attacks.search import Search

_SAMPLED_PER_ACCURACY = 300  # finding nothing in these bounds what is left at one point, with 95%
_BATCH_VALUES = 2**18


class Coverage(NamedTuple):
    """Of the `survivors` that an attack could have been tried on, it was `tried` and `broke`."""

    survivors: int
    tried: int
    broke: int
    left_open: float
    """The accuracy that it might still take, at 95% confidence."""


def escalate(search: Search, attack: Costly, streams: Streams, *, everywhere: bool) -> Coverage:
    """Try a seeded sample of the survivors, and then all of them if that broke any."""
    before, waiting = search.robust.clone(), search.open.clone()
    survivors, total = int(waiting.sum()), len(waiting)
    count = survivors if everywhere else math.ceil(_SAMPLED_PER_ACCURACY * survivors / total)
    order = torch.randperm(total, generator=streams.generator(attack.name), device=streams.device)
    sample = torch.zeros_like(waiting).index_fill_(0, order[waiting[order]][:count], True)
    rest, tried = waiting & ~sample, int(sample.sum())
    with streams.as_global(attack.name):
        _attack(search, attack, sample)
        if tried < survivors and (before & ~search.robust).any():
            _attack(search, attack, rest)
            tried = survivors
    left_open = (1 - 0.05 ** (1 / max(1, tried))) * (survivors - tried) / total
    return Coverage(survivors, tried, int((before & ~search.robust).sum()), left_open)


def _attack(search: Search, attack: Costly, among: Tensor) -> None:
    count, values = int(among.sum()), search.target.examples.values
    search.target.progress.begin(f"{attack.name} on {count:,} examples", attack.steps * count)
    batches = math.ceil(count / max(32, _BATCH_VALUES // values))
    for each in attack.passes if count else ():
        search.apply(each, among, math.ceil(count / batches))

"""Members and non-members, matched so that their site and class say nothing."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from clients.seeds import stream
from fal_flower.config.schema import Config
from fal_flower.data.examples import Labelled, Splits, joined
from fal_flower.data.splitting import take_validation
from fal_flower.support.errors import InputError


def matched(shards: Mapping[int, Splits], config: Config) -> Labelled:
    """Return training and test examples in turn, each pair being of one site and class.

    Validation examples are neither: they were not trained on, but may have chosen the model.
    Pairs come in order of site and class, so that every second pair makes a like half.
    """
    parts = {}
    for client, shard in shards.items():
        rng = stream(config.seed, "pairs", client)
        members = _one_each(take_validation(shard, config, client)[0], rng)
        tested = _one_each(shard.test, rng)
        rows: list[tuple[int, int]] = []
        for label in tested.counts():
            inside = rng.permutation(np.flatnonzero(members.labels == label))
            outside = rng.permutation(np.flatnonzero(tested.labels == label))
            rows += zip(inside, outside, strict=False)
        if rows:
            inside, outside = np.transpose(rows)
            both = joined({"training": members[inside], "test": tested[outside]})
            parts[f"site {client}"] = both[np.arange(len(both)).reshape(2, -1).T.ravel()]
    if sum(map(len, parts.values())) < 4:
        raise InputError(
            "a membership audit needs two training examples that each have a test example of the "
            "same site and class, and this data has fewer"
        )
    return joined(parts)


def _one_each(data: Labelled, rng: np.random.Generator) -> Labelled:
    """Keep one example of each person, since the intervals take the examples as independent."""
    if data.groups is None:
        return data
    order = rng.permutation(len(data))
    return data[order[np.unique(data.people()[0][order], return_index=True)[1]]]


def sampled(count: int, most: int, seed: int) -> NDArray[np.intp]:
    """Return the rows of a seeded sample of whole pairs, up to `most` examples. 0 keeps all."""
    rows = np.arange(count).reshape(-1, 2)
    kept = stream(seed, "audit").permutation(len(rows))[: most // 2 or None]
    return rows[np.sort(kept)].ravel()

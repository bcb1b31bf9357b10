"""What a site says of its table holds no single person's cell."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from fal_flower.config.parse import load
from fal_flower.data.coarsening import rounded_out
from fal_flower.data.facts import SiteFacts, combine, facts_of
from fal_flower.data.shards import make_shards, site_shard

FLOATS = st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False)


def saved(**columns):
    rows = pd.DataFrame(columns).assign(split="train")
    rows["label"] = rows.index % 2
    pd.concat([rows, rows[-2:].assign(split="test")]).to_csv("rows.csv", index=False)
    return load(None, {"dataset": "rows.csv", "rho": 0.1, "partition": "natural"})


def described(**columns):
    return SiteFacts.of(site_shard("rows.csv", saved(**columns)), 0)


def test_ends_are_rounded_outwards_and_rare_categories_are_not_named():
    facts = described(
        age=[29.5, *[50] * 8, 113.7],
        flag=[0, 1] * 5,
        drug=["aspirin"] * 4 + ["statin"] * 3 + ["orphan"] * 2 + ["?"],
    )
    age, flag, drug = facts.columns
    assert (age.low, age.high, flag.low, flag.high) == (20, 120, 0, 1)
    assert drug.categories == ("?", "aspirin", "statin")
    assert not any(cell in facts.model_dump_json() for cell in ("113", "29.5", "orphan"))


def test_the_rows_of_one_person_count_once():
    _, age, drug = described(
        patient_id=np.repeat(range(4), 5),
        age=np.repeat([90, 40, 40, 40], 5),
        drug=np.repeat(["orphan", "none", "none", "none"], 5),
    ).columns
    assert (age.low, age.high, drug.categories) == (40, 95, ("none",))


def test_a_site_of_two_rows_neither_shows_them_nor_widens_the_range():
    config = saved(year=[2017, 2018, *range(2010, 2021), 2015], site=["a"] * 2 + ["b"] * 12)
    small, _ = sites = facts_of(make_shards(config))
    assert (small.columns[0].low, small.columns[0].high) == (2000, 2200)
    (year,) = combine(sites, config).input.columns
    assert (year.low, year.high) == (2009, 2021)


@given(FLOATS, FLOATS)
def test_rounding_covers_the_range_and_widens_it_little(a, b):
    low, high = sorted([a, b])
    lower, higher = rounded_out(low, high)
    assert lower <= low <= high <= higher
    if high - low > 1e-4 * max(abs(low), abs(high)):
        assert higher - lower <= 1.26 * (high - low)
        assert (lower < low, higher > high) == (bool(low), bool(high))
        assert (lower < 0) == (low < 0)

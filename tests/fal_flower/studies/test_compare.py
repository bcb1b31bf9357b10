import math

import pandas as pd
import pytest
from scipy import stats

from fal_flower.studies.compare import estimate, gap_at, summarise, weigh_claims
from fal_flower.studies.index import Claim


def run(arm, seed, *accuracies):
    """A run from its (train, test) at each round."""
    return pd.DataFrame(
        {
            "study": "s",
            "arm": arm,
            "seed": seed,
            "round": number + 1,
            "train_robust_accuracy": train,
            "test_robust_accuracy": test,
            "robust_gap": train - test,
            "heterogeneity": 0,
            "elapsed_seconds": 1,
        }
        for number, (train, test) in enumerate(accuracies)
    )


def weigh(*runs):
    claim = Claim(text="", larger="a", smaller="b")
    return weigh_claims(pd.concat(runs), [claim]).to_dict("records")


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([5, 6, 7], "supported"),
        ([-5, -6, -7], "contradicted"),
        ([1, 2, 3], "inconclusive"),
        ([100], "inconclusive"),
        ([math.nan], "inconclusive"),
    ],
)
def test_the_verdict_follows_the_interval(values, verdict):
    assert estimate(values).verdict == verdict


def test_the_interval_is_that_of_a_paired_t_test():
    a, b = [0.30, 0.52, 0.71], [0.28, 0.49, 0.69]
    runs = [run("a", seed, (0.9, 0.9 - gap)) for seed, gap in enumerate(a)]
    runs += reversed([run("b", seed, (0.9, 0.9 - gap)) for seed, gap in enumerate(b)])
    found, _ = weigh(*runs, run("a", 9, (1, 0)))
    assert (found["low"], found["high"]) == pytest.approx(
        stats.ttest_rel(a, b).confidence_interval()
    )
    assert found["test_robust_accuracy_difference"] == pytest.approx(-0.07 / 3)
    assert (found["seeds"], found["verdict"]) == (3, "supported")


def test_a_slow_learner_has_the_smaller_gap_only_at_equal_rounds():
    slow, quick = run("a", 0, (0.2, 0.2), (0.4, 0.3)), run("b", 0, (0.2, 0.2), (0.8, 0.62))
    rounds, accuracy = weigh(slow, quick)
    assert rounds["gap_difference"] == pytest.approx(0.1 - 0.18)
    assert accuracy["gap_difference"] == pytest.approx(0.1 - 0.06)


def test_the_gap_at_an_accuracy_is_never_extrapolated():
    curve = run("a", 0, (0.2, 0.2), (0.6, 0.4), (0.3, 0.0))
    assert [gap_at(curve, level) for level in (0.2, 0.3)] == pytest.approx([0, 0.05])
    assert math.isnan(gap_at(curve, 0.1))
    assert math.isnan(gap_at(curve, 0.7))


def test_the_summary_takes_the_last_round_and_not_the_best():
    rows = pd.concat([run("a", 0, (1, 1), (0.5, 0.2)), run("a", 1, (1, 1), (0.5, 0.4))])
    (arm,) = summarise(rows).to_dict("records")
    assert arm["test_robust_accuracy"] == pytest.approx(0.3)
    assert arm["test_robust_accuracy_margin"] == pytest.approx(12.706 * 0.1, abs=1e-3)

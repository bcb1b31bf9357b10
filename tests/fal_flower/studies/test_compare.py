import math

import pandas as pd
import pytest
from scipy import stats

from fal_flower.studies.index import Claim
from fal_flower.studies.report.comparisons import summarise, value_at, weigh_claims
from fal_flower.studies.report.intervals import estimate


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
            "test_clean_accuracy": 2 * test,
            "teraflops": 10 * (number + 1),
            "heterogeneity": 0,
            "elapsed_seconds": 1,
        }
        for number, (train, test) in enumerate(accuracies)
    )


def weigh(*runs, **keys):
    claim = Claim(text="", larger="a", smaller="b", **keys)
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
    found = estimate(values)
    assert found.verdict(found.p_value) == verdict


def test_the_interval_is_that_of_a_paired_t_test():
    a, b = [0.30, 0.52, 0.71], [0.28, 0.49, 0.69]
    runs = [run("a", seed, (0.9, 0.9 - gap)) for seed, gap in enumerate(a)]
    runs += reversed([run("b", seed, (0.9, 0.9 - gap)) for seed, gap in enumerate(b)])
    found, _ = weigh(*runs, run("a", 9, (1, 0)))
    assert (found["low"], found["high"]) == pytest.approx(
        stats.ttest_rel(a, b).confidence_interval()
    )
    assert found["test_robust_accuracy_difference"] == pytest.approx(-0.07 / 3)
    assert found["p_value"] == pytest.approx(stats.ttest_rel(a, b).pvalue)
    assert (found["seeds"], found["verdict"]) == (3, "supported")


def test_a_slow_learner_has_the_smaller_gap_only_at_equal_rounds():
    slow, quick = run("a", 0, (0.2, 0.2), (0.4, 0.3)), run("b", 0, (0.2, 0.2), (0.8, 0.62))
    rounds, accuracy = weigh(slow, quick)
    assert rounds["gap_difference"] == pytest.approx(0.1 - 0.18)
    assert accuracy["gap_difference"] == pytest.approx(0.1 - 0.06)


def test_a_claim_can_average_evaluations_on_both_bases():
    swinging = run("a", 0, (0.2, 0.2), (0.6, 0.5), (0.8, 0.3))
    steady = run("b", 0, (0.2, 0.2), (0.6, 0.4), (1.0, 0.8))
    rounds, accuracy = weigh(swinging, steady, evaluations=2)
    assert rounds["difference"] == pytest.approx((0.1 + 0.5) / 2 - 0.2)
    # Both averages reach 0.7, which for the second lies between 0.4 and 0.8.
    assert accuracy["difference"] == pytest.approx(0.3 - (0.1 + 0.75 * 0.1))
    assert weigh(swinging, steady, evaluations=9)[0]["difference"] == pytest.approx(
        0.6 / 3 - 0.4 / 3
    )


@pytest.mark.parametrize("column", ["audited_robust_accuracy", "audited_clean_accuracy"])
def test_a_claim_about_the_audit_takes_the_last_models_alone(column):
    a, b = (
        run(arm, 0, (0.2, 0.2), (0.6, test)).assign(**{column: [math.nan, test / 2]})
        for arm, test in (("a", 0.5), ("b", 0.3))
    )
    (found,) = weigh(a, b, column=column, evaluations=2)
    assert (found["at_equal"], found["evaluations"]) == ("seeds", 1)
    assert (found["difference"], found["gap_difference"]) == pytest.approx((0.1, -0.2))


def test_the_gap_at_an_accuracy_is_never_extrapolated():
    curve = run("a", 0, (0.2, 0.2), (0.6, 0.4), (0.3, 0.0))
    assert [value_at(curve, level) for level in (0.2, 0.3)] == pytest.approx([0, 0.05])
    assert math.isnan(value_at(curve, 0.1))
    assert math.isnan(value_at(curve, 0.7))


def test_the_summary_takes_the_last_round_and_not_the_best():
    rows = pd.concat([run("a", 0, (1, 1), (0.5, 0.2)), run("a", 1, (1, 1), (0.5, 0.4))])
    (arm,) = summarise(rows).to_dict("records")
    assert arm["test_robust_accuracy"] == pytest.approx(0.3)
    assert arm["test_robust_accuracy_margin"] == pytest.approx(12.706 * 0.1, abs=1e-3)
    assert arm["test_robust_accuracy_std"] == pytest.approx(0.1 * 2**0.5)


def test_a_claim_on_any_column_is_corrected_for_the_others():
    gains = [0.03, 0.04, 0.055]
    rows = pd.concat(
        run(arm, seed, (0.9, 0.3 + gain * (arm == "a"))).assign(
            audited_robust_accuracy=gain * (arm == "a")
        )
        for seed, gain in enumerate(gains)
        for arm in "ab"
    )
    claim = Claim(text="", larger="a", smaller="b", column="audited_robust_accuracy")
    (alone,) = weigh_claims(rows, [claim]).to_dict("records")
    assert (alone["difference"], alone["verdict"]) == (pytest.approx(sum(gains) / 3), "supported")
    among, *_ = weigh_claims(rows, [claim] * 3).to_dict("records")
    assert among["corrected_p_value"] == pytest.approx(3 * alone["p_value"])
    assert (among["verdict"], among["rules_out_above"]) == ("inconclusive", alone["high"])


@pytest.mark.parametrize(("effect", "seeds"), [(0.5, 34), (1, 10)])
def test_the_seeds_needed_are_those_of_the_textbooks(effect, seeds):
    assert estimate([effect - 1, effect, effect + 1]).seeds_needed(tests=1) == seeds


def test_the_compute_to_reach_an_accuracy():
    rows = pd.concat([run("a", 0, (1, 0.1), (1, 0.3), (1, 0.5)), run("b", 0, (1, 0.3), (1, 0.2))])
    assert list(summarise(rows)["teraflops_to_target"]) == [20, 10]
    assert list(summarise(rows, 0.4)["teraflops_to_target"]) == pytest.approx(
        [30, math.nan], nan_ok=True
    )

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies import weighting
from strategies.arrays import weighted_mean
from strategies.weighting import Report, Slack

RULES = [
    weighting.equal,
    weighting.by_examples,
    weighting.by_drift,
    weighting.by_inverse_drift,
    Slack(),
    Slack("auto", 0.5),
]
figures = st.tuples(st.integers(0, 999), st.floats(0, 1e6), st.floats(0, 1))


def reporting(*losses):
    return [Report(client, 10, loss) for client, loss in enumerate(losses)]


def test_slack_weights_worked_by_hand():
    # One of five is favoured: 7/6 against four times 5/6, which sum to 27/6.
    reports = reporting(0.9, 0.4, 0.2, 0.7, 0.5)
    assert Slack()(reports) == pytest.approx(np.array([5, 5, 7, 5, 5]) / 27)
    # Eq. 9 gives 1 - 0.2 / 2.5 = 0.92: 1.92 against four times 0.08.
    assert Slack("auto")(reports) == pytest.approx(np.array([1, 1, 24, 1, 1]) / 28)


def test_slack_at_the_edges():
    assert Slack(0.5)(reporting(1, 1)).tolist() == [0.75, 0.25]
    assert Slack("auto")(reporting(3)).tolist() == [1]
    assert Slack("auto")(reporting(0, 0)).tolist() == [0.5, 0.5]
    assert Slack("auto")(reporting(0, 1)) == pytest.approx([0.995, 0.005])
    assert weighting.favoured_count(100, 0.29) == 29
    with pytest.raises(ValueError, match="alpha"):
        Slack(1)


def test_the_other_rules_worked_by_hand():
    reports = [Report(0, 30, 1, drift=0.099), Report(1, 10, 1, drift=0.399)]
    assert weighting.equal(reports).tolist() == [0.5, 0.5]
    assert weighting.by_examples(reports).tolist() == [0.75, 0.25]
    assert weighting.by_drift(reports) == pytest.approx([99 / 498, 399 / 498])
    assert weighting.by_inverse_drift(reports) == pytest.approx([0.8, 0.2])


@given(st.sampled_from(RULES), st.lists(figures, min_size=1, unique_by=lambda row: row[1]))
def test_weights_sum_to_one_in_any_order(rule, rows):
    reports = [Report(client, *row) for client, row in enumerate(rows)]
    weights = rule(reports)
    assert (weights >= 0).all()
    assert weights.sum() == pytest.approx(1)
    assert rule(reports[::-1])[::-1] == pytest.approx(weights)


@given(st.lists(st.floats(0, 100), min_size=1))
def test_no_slack_is_the_plain_mean(losses):
    assert np.array_equal(Slack(0)(reporting(*losses)), weighting.equal(reporting(*losses)))


@pytest.mark.parametrize(("sites", "fixed", "auto"), [(3, 0.412, 0.990), (10, 0.130, 0.490)])
def test_the_most_weight_that_a_liar_gains_is_as_documented(sites, fixed, auto):
    assert Slack()(reporting(0, *[1] * (sites - 1)))[0] == pytest.approx(fixed, abs=5e-4)
    # Under Eq. 9 the worst case is the one where the other favoured losses are tiny as well.
    favoured = weighting.favoured_count(sites, 0.2)
    losses = [0] * favoured + [1] * (sites - favoured)
    assert Slack("auto")(reporting(*losses))[0] == pytest.approx(auto, abs=5e-4)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=9))
def test_identical_models_average_to_themselves(scores):
    model = {"w": np.float32([0.1, 1e-8]), "d": np.float64([0.1]), "n": np.array(7)}
    mean = weighted_mean([model] * len(scores), weighting.normalised(scores))
    for name, array in model.items():
        np.testing.assert_array_equal(mean[name], array, strict=True)

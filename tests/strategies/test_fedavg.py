from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict

from clients.seeds import seed_sequence
from strategies.fedavg import SlackFedAvg, VanillaFedAvg, WeightedFedAvg
from strategies.replies import to_record
from strategies.sampling import participants
from strategies.step import ServerState

MODEL = {"w": np.zeros(2, np.float32), "steps": np.array(0)}
GRID = SimpleNamespace(get_node_ids=lambda: [31, 17])


def update(client, value, loss=1.0, **arrays):
    state = {"w": np.float32([value, 1]), "steps": np.array(int(value))} | arrays
    metrics = {"client": client, "num-examples": 10 + client, "adversarial-loss": loss}
    kept = {name: array for name, array in state.items() if array is not None}
    return RecordDict({"arrays": to_record(kept), "metrics": MetricRecord(metrics)})


def one_round(strategy, *contents):
    sent = strategy.configure_train(1, to_record(MODEL), ConfigRecord(), GRID)
    replies = [Message(content, reply_to=m) for content, m in zip(contents, sent, strict=True)]
    return strategy.aggregate_train(1, replies)


def evaluation(strategy, *contents):
    sent = strategy.configure_evaluate(1, to_record(MODEL), ConfigRecord(), GRID)
    replies = [Message(content, reply_to=m) for content, m in zip(contents, sent, strict=True)]
    return strategy.aggregate_evaluate(1, replies)


@pytest.mark.usefixtures("messages")
@pytest.mark.parametrize("order", [1, -1])
def test_a_round_worked_by_hand(order):
    arrays, metrics = one_round(SlackFedAvg(0.5), *[update(0, 4, 0.9), update(1, 8, 0.1)][::order])
    assert metrics["weights"] == [0.25, 0.75]
    np.testing.assert_array_equal(arrays["w"].numpy(), np.float32([7, 1]), strict=True)
    np.testing.assert_array_equal(arrays["steps"].numpy(), np.array(7), strict=True)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (update(1, 8, w=np.float32([np.nan, 1])), "NaN"),
        (update(1, 8, w=np.float32([np.inf, 1])), "infinity"),
        (update(1, 8, w=np.float32([8])), "float32[1], not float32[2]"),
        (update(1, 8, w=np.float64([1e300, 1])), "float64"),
        (update(1, 8, w=None), "not the model's: w"),
        (update(1, 8, extra=np.zeros(1)), "not the model's: extra"),
        (update(1, 8, loss=-0.1), "impossible"),
        (update(1, 8, loss=float("nan")), "is nan"),
        (update(1, 8, loss=[1.0]), "no number"),
        (RecordDict(), "cannot be read"),
    ],
)
def test_a_bad_update_never_reaches_the_model(content, reason):
    replies = {0: update(0, 4), 1: content}.items()
    strategy = SlackFedAvg(quorum=0.5)
    _, result = strategy.train_round(ServerState(MODEL), 1, [0, 1], lambda *_: replies, dict)
    assert result.model["w"].tolist() == [4, 1]
    assert result.weights == [1]
    assert reason in str(result.rejected[1])


@pytest.mark.usefixtures("messages")
def test_a_failed_client_stops_the_round_unless_the_quorum_allows_it():
    replies = update(0, 4), Error(2, "out of memory")
    with pytest.raises(RuntimeError, match=r"1 of 2.*out of memory"):
        one_round(VanillaFedAvg(), *replies)
    assert one_round(VanillaFedAvg(quorum=0.5), *replies)[1]["weights"] == [1]


@pytest.mark.usefixtures("messages")
def test_misconfigured_nodes_are_named():
    with pytest.raises(ValueError, match="call themselves client 0"):
        one_round(VanillaFedAvg(), update(0, 1), update(0, 2))
    with pytest.raises(TimeoutError, match="2 of 3"):
        one_round(VanillaFedAvg(min_nodes=3, wait_timeout=0))


@pytest.mark.usefixtures("messages")
@pytest.mark.parametrize("weights", [[0.5, 0.43], [1.5, -0.5], [1], [np.nan, 1]])
def test_a_rule_whose_weights_are_wrong_is_refused(weights):
    with pytest.raises(ValueError, match="sum to 1"):
        one_round(WeightedFedAvg(lambda _: weights), update(0, 1), update(1, 2))


@pytest.mark.usefixtures("messages")
def test_scores_are_unweighted_means_with_their_gaps():
    def scores(examples, train, test):
        figures = {"num-examples": examples}
        for split, accuracy in (("train", train), ("test", test)):
            figures[f"{split}-clean-accuracy"] = figures[f"{split}-robust-accuracy"] = accuracy
            figures[f"{split}-robust-loss"] = 2 - accuracy
        return RecordDict({"metrics": MetricRecord(figures)})

    means = evaluation(VanillaFedAvg(), scores(1, 1.0, 0.5), scores(99, 0.5, 0.5))
    assert (means["robust-gap"], means["loss-gap"], means["clients-evaluated"]) == (0.25, 0.25, 2)
    with pytest.raises(RuntimeError, match=r"1\.5, which is impossible"):
        evaluation(VanillaFedAvg(), scores(1, 1.0, 0.5), scores(1, 1.5, 0.5))


@pytest.mark.usefixtures("messages")
def test_an_ordinary_flower_client_serves_where_no_loss_is_needed():
    def plain(value):
        arrays = to_record(MODEL | {"w": np.float32([value, 1])})
        return RecordDict({"model": arrays, "figures": MetricRecord({"num-examples": 9})})

    def scores(accuracy):
        return RecordDict({"figures": MetricRecord({"num-examples": 9, "accuracy": accuracy})})

    assert one_round(VanillaFedAvg(), plain(1), plain(2))[0]["w"].numpy().tolist() == [1.5, 1]
    assert evaluation(VanillaFedAvg(), scores(0.5), scores(1.0))["accuracy"] == 0.75
    with pytest.raises(RuntimeError, match="adversarial-loss"):
        one_round(SlackFedAvg(), plain(1), plain(2))


def test_participants_depend_on_the_seed_and_round():
    draws = [
        participants(10, 0.3, seed=s, server_round=r) for s, r in [(0, 1), (0, 1), (0, 2), (1, 1)]
    ]
    assert draws[0] == draws[1]
    assert draws[0] not in draws[2:]
    assert {len(draw) for draw in draws} == {3}
    assert len(participants(10, 0.01, seed=0, server_round=1)) == 1
    stream = np.random.default_rng(seed_sequence(0, "participants", 1))
    assert draws[0] == sorted(stream.permutation(10)[:3])

"""Lost requests and responses, against Flower's real SuperLink app."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Message, RecordDict
from flwr.proto.message_pb2 import PushObjectRequest

from fal_flower.federation.transport.link import Link
from fal_flower.federation.transport.packing import packed
from fal_flower.support.internals.superlink import FLEET_ROUTES
from strategies.replies import to_arrays, to_record
from tests.fal_flower.deploy.in_process import Network
from tests.helpers import wait_for

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(pathspec|alembic)")

ARRAYS = {"weight": np.arange(1000.0), "bias": np.ones(3)}
SITES, ROUND_TIMEOUT = 4, 3600
PATIENCE = 20  # seconds, after which a test gives up


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("network"))
        with (network := Network(patch, SITES, {})).server():
            assert list(map(network.register, range(SITES))) == [0] * SITES
            yield network


@pytest.fixture
def grid(network, messages):
    yield (grid := network.grid())
    network.state.stop_run(grid.run.run_id)
    for node in network.state.get_node_info():
        network.state.deactivate_node(node.node_id)
    network.reset()


def question(node, record=None):
    own = {"config": ConfigRecord({"node": str(node)})}
    content = {"arrays": record, **own} if record else {"arrays": to_record(ARRAYS)}
    return Message(RecordDict(content), node, "train", ttl=ROUND_TIMEOUT)


def exchange(grid, worker):
    asked = question(worker.node)
    (reply,) = Link(grid, {}).send_and_receive([asked], timeout=PATIENCE)
    assert reply.metadata.reply_to_message_id == asked.metadata.message_id != ""
    np.testing.assert_equal(to_arrays(reply.content["arrays"]), ARRAYS)


def brings_something(request, response):
    return bool(response.content)


def is_root(request, response=None):
    return PushObjectRequest.FromString(request.content).object_content.startswith(b"Message")


@pytest.mark.parametrize("route", sorted(path.removeprefix("/v1/") for path in FLEET_ROUTES))
def test_a_loss_on_any_route_costs_seconds_and_no_second_training(network, grid, route, capsys):
    network.lose(route, "request")
    network.lose(route, "response", *[brings_something] * (route == "fleet/pull-messages"))
    with network.site() as worker:
        exchange(grid, worker)
        assert len(worker.asked) == 1
    assert not network.losses
    assert network.waited <= (24 if route == "fleet/activate-node" else 4)
    assert list(grid.get_node_ids()) == []
    assert "broke off" not in capsys.readouterr().out


def test_a_download_goes_on_where_it_broke_off(network, grid):
    chunks = []

    def count(request, response):
        chunks.append(b"ArrayChunk" in response.content)

    network.lose("fleet/pull-object", "response", count)
    network.lose("fleet/pull-object", "response", lambda _, answer: b"Message " in answer.content)
    with network.site() as worker:
        exchange(grid, worker)
    assert (len(network.losses), sum(chunks)) == (1, 1)


def test_a_loss_after_the_server_has_taken_the_reply(network, grid, monkeypatch, capsys):
    taken = threading.Event()
    network.lose("fleet/push-object", "response", is_root)
    monkeypatch.setattr("fal_flower.deploy.site.connection.time.sleep", lambda _: taken.wait(30))
    with network.site() as worker:
        exchange(grid, worker)
        taken.set()
    assert not network.losses
    assert "broke off" not in capsys.readouterr().out


def test_an_announcement_that_is_repeated_after_the_server_has_seen_it(network, grid, monkeypatch):
    network.lose("fleet/push-messages", "response")
    monkeypatch.setattr(
        "fal_flower.deploy.site.connection.time.sleep",
        lambda _: wait_for(lambda: network.state.num_message_res() == 0),
    )
    with network.site() as worker:
        exchange(grid, worker)
    assert not network.losses


@pytest.mark.slow
def test_the_question_the_probe_and_the_second_copy_may_all_be_lost(network, grid):
    for _ in range(2):
        network.lose("fleet/pull-messages", "response", brings_something)
    network.lose("fleet/pull-messages", "response", lambda _, answer: b"train" in answer.content)
    with network.site() as worker:
        exchange(grid, worker)
    assert (network.losses, len(worker.asked)) == ([], 1)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["push-messages", "push-object", "pull-messages", "pull-object"])
def test_a_loss_between_the_serverapp_and_its_superlink(network, grid, route):
    grid._retry_invoker.wait_function = lambda _: None
    network.lose(f"runtime/{route}", "response", brings_something)
    with network.site() as worker:
        exchange(grid, worker)
    assert not network.losses


def test_a_slow_download_is_not_repeated(network, grid):

    def until_probed_twice(route, request):
        if route == "fleet/confirm-message-received":
            wait_for(lambda: network.requests["runtime/push-messages"] > 2)

    network.before = until_probed_twice
    with network.site() as worker:
        exchange(grid, worker)
        wait_for(lambda: network.requests["fleet/confirm-message-received"] > 2)
    assert len(worker.asked) == 1


def test_a_small_request_is_given_up_after_ten_seconds(network, grid):
    limits = []
    network.before = lambda _, request: limits.append(request.extensions["timeout"]["read"])
    network.fleet(0).activate()
    assert limits == [pytest.approx(10, abs=0.1)]


def test_a_half_uploaded_reply_holds_up_neither_the_others_nor_the_deadline(
    network, grid, monkeypatch
):
    over = threading.Event()
    with network.site(0) as stuck, network.site(1) as sound:

        def stall(route, request):
            if route == "fleet/push-object" and is_root(request):
                sender = PushObjectRequest.FromString(request.content).node.node_id
                over.wait(60 * (sender == stuck.node))

        network.before, clock = stall, time.monotonic
        asked = [question(stuck.node), question(sound.node)]
        replies = Link(grid, {}).send_and_receive(asked, timeout=ROUND_TIMEOUT)
        assert next(replies).metadata.src_node_id == sound.node
        monkeypatch.setattr(time, "monotonic", lambda: clock() + ROUND_TIMEOUT)
        assert list(replies) == []
        over.set()


def test_the_servers_memory_does_not_grow_with_the_sites(network, grid, monkeypatch):
    """Every reply is there before the first is wanted, and no cycle is collected."""
    weight, made, make = np.zeros(10_000), [], Array.__init__
    model, fleets = to_record({"weight": weight}), list(map(network.fleet, range(SITES)))
    asked = [question(fleet.activate(), model) for fleet in fleets]
    updates = [packed(RecordDict({"a": to_record({"w": weight + n})})) for n in range(SITES)]

    def noting(self, *arguments, **options):
        make(self, *arguments, **options)
        made.append(weakref.ref(self))

    def models_held():
        return sum(len(array().data) for array in made if array()) // weight.nbytes

    def answer_all(route, request):
        if route == "runtime/pull-messages" and not held:
            held.append(models_held())
            for fleet, update in zip(fleets, updates, strict=True):
                fleet.send(Message(update, reply_to=fleet.poll().head), 0, lambda call: call)

    held, network.before = [], answer_all
    monkeypatch.setattr(Array, "__init__", noting)
    gc.disable()
    try:
        held += [models_held() for _ in Link(grid, {}).send_and_receive(asked, timeout=PATIENCE)]
    finally:
        gc.enable()
    assert held == [1] + [2] * SITES  # the packed model, and one reply

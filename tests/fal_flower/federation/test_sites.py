"""The server's handling of real sites, on a grid whose faults the test decides."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict

import fal_flower
from fal_flower.config.parse import load
from fal_flower.federation import client_app
from fal_flower.federation.server_app import make_server_app
from fal_flower.support.errors import InputError, RunError
from fal_flower.support.internals import NODE_GONE, set_message_id
from tests.helpers import STATEFUL, outcome, rows

pytestmark = pytest.mark.usefixtures("messages")


class Sites:
    """`faults` maps (site, round) to a function that changes the reply, or drops it."""

    def __init__(self, keys, x, y):
        self.keys, self.faults, self.offline, self.events = keys, {}, {}, []
        self.round, self.sent, self.out = 0, [], Path.cwd() / "out"
        self.states = defaultdict(RecordDict)
        self.nodes = {70 + i: {"partition-id": i, "data-path": f"{i}.npz"} for i in range(3)}
        for site, (labels, size) in enumerate([((0, 2), 30), ((0, 1, 2), 20), ((1, 2), 10)]):
            chosen = np.flatnonzero(np.isin(y, labels))[:size]
            np.savez(f"{site}.npz", x=x[chosen], y=y[chosen])

    def run(self, **keys):
        config = load(None, self.keys | {"out": self.out, "wait-timeout": 0.01} | keys)
        self.config = config.flat()
        make_server_app(self.listen, simulated=False)(
            self, Context(1, 0, {}, RecordDict(), self.config)
        )
        return rows(self.out, "clients.csv")

    def listen(self, event):
        self.events.append(str(event))
        self.round = event.done + 1 if event.kind in ("opened", "round") else self.round

    def get_node_ids(self):
        return [node for node in self.nodes if self.round not in self.offline.get(node - 70, ())]

    def send_and_receive(self, messages, timeout):
        for message in messages:
            self.sent.append((message.metadata.ttl, timeout))
            set_message_id(message, str(len(self.sent)))
            node = message.metadata.dst_node_id
            context = Context(1, node, self.nodes[node], self.states[node], self.config)
            fault = self.faults.get((node - 70, self.round), lambda reply, _: reply)
            if reply := fault(client_app.app(message, context), message):
                yield reply

    def facts(self):
        return json.loads((self.out / "run.json").read_text())


@pytest.fixture
def sites(tiny, digit_arrays, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(Path("flower").absolute()))
    return Sites(tiny | {"eval-every": 1, "alpha": 0.5}, *digit_arrays)


def silence(reply, message):
    return None


def crash(reply, message):
    return Message(Error(8, "ClientApp crashed"), reply_to=message)


def lie(reply, message):
    reply.content["metrics"].update({"adversarial-loss": -1.0, "train-robust-loss": -1.0})
    return reply


def test_a_site_that_lacks_a_class_still_means_two_by_two(sites, monkeypatch):
    from clients import client

    seen, train = [], client.train
    monkeypatch.setattr(
        client, "train", lambda *a: seen.append(set(a[1].labels.tolist())) or train(*a)
    )
    assert [row["examples"] for row in sites.run(rounds=1)] == ["24", "16", "8"]
    assert seen == [{0, 2}, {0, 1, 2}, {1, 2}]


def test_only_the_documented_figures_leave_a_site(sites):
    names = set()

    def record(reply, message):
        for key, entries in reply.content.items():
            names.update([key] if key in ("arrays", "state-change") else entries)
        if "description" in reply.content["site"]:
            names.update(json.loads(reply.content["site"]["description"]))
        return reply

    sites.faults = {(0, 0): record, (0, 1): record}
    sites.run(rounds=1, strategy="drift", correction="scaffold")
    page = (Path(__file__).parents[3] / "docs/deployment.md").read_text()
    short = {name.removeprefix("train-").removeprefix("test-") for name in names - {"description"}}
    assert len(short) > 15
    assert [name for name in short if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"partition-id": 2}, "site 2: its node config has no data-path"),
        ({"partition-id": 2, "data-path": "gone.npz"}, "site 2: there is no data at gone.npz"),
        ({"partition-id": 2, "data-path": "big.npz"}, r"site 2 has inputs of shape \(1, 9, 9\)"),
        ({"partition-id": 1, "data-path": "2.npz"}, "site 1: nodes 71 and 72 both"),
        ({"partition-id": 3, "data-path": "2.npz"}, "site 3: with clients=3"),
        ({"data-path": "2.npz"}, "needs a partition-id"),
    ],
)
def test_a_misconfigured_site_is_named_before_round_one(sites, node, message):
    np.savez("big.npz", x=np.full((5, 9, 9), 9, np.uint8), y=np.arange(5))
    sites.nodes[72] = node
    with pytest.raises(InputError, match=message):
        sites.run()
    assert not sites.out.exists()


def test_the_demos_radius_is_not_used_on_a_sites_own_images(sites):
    for site in range(3):
        np.savez(f"{site}.npz", x=np.full((5, 9, 9), 9, np.uint8), y=np.arange(5))
    with pytest.raises(InputError, match="rho is not set"):
        sites.run(dataset="digits", rho="auto")


@pytest.mark.parametrize(
    ("fault", "status"), [(silence, "timeout"), (crash, "failed"), (lie, "rejected")]
)
def test_a_faulty_site_is_recorded_and_the_weights_recomputed(sites, fault, status):
    sites.faults = {(1, 1): fault}
    recorded = sites.run(**{"round-timeout": 77})
    assert [row["status"] for row in recorded] == ["ok", status, "ok", "ok", "ok", "ok"]
    assert sorted(float(row["weight"]) for row in recorded[:3]) == [0, 0.25, 0.75]
    assert [row["clients_evaluated"] for row in rows(sites.out, "metrics.csv")] == ["2", "3"]
    assert set(sites.sent) == {(77, 77)}


def test_a_site_that_returns_rejoins_unless_its_data_has_changed(sites):
    def change_data(reply, message):
        Path("2.npz").write_bytes(Path("1.npz").read_bytes())
        return reply

    sites.offline, sites.faults = {2: {2}}, {(0, 4): change_data}
    statuses = [row["status"] for row in sites.run(rounds=4) if row["client"] == "2"]
    assert statuses == ["ok", "absent", "ok", "rejected"]


def test_a_site_that_restarts_as_a_new_node_keeps_its_state(sites):
    sites.run(rounds=3, **STATEFUL)
    expected, sites.out, listen = outcome(sites.out), Path.cwd() / "again", sites.listen

    def restart_after_round_one(event):
        listen(event)
        if (event.kind, event.done) == ("round", 1):
            sites.nodes[90] = sites.nodes.pop(72)

    sites.listen = restart_after_round_one
    sites.run(rounds=3, **STATEFUL)
    assert 90 in sites.nodes
    assert outcome(sites.out) == expected


def test_a_node_cannot_make_a_deployment_a_simulation(sites):
    """In a simulation, one failure would stop the run, and no message would expire."""
    for number, node in enumerate(sites.nodes):
        sites.nodes[node] = {"partition-id": number, "num-partitions": 3}
    sites.faults = {(1, 1): crash}
    assert [row["status"] for row in sites.run(rounds=1)] == ["ok", "failed", "ok"]
    assert set(sites.sent) == {(3600, 3600)}


def test_below_the_quorum_the_run_stops_and_can_resume_without_a_site(sites):
    sites.faults = {(0, 2): silence, (1, 2): crash}
    with pytest.raises(RunError, match=r"1 of 3 sites.*site 0 \(timeout\).*site 1 \(failed\)"):
        sites.run()
    assert (sites.facts()["status"], sites.facts()["rounds_completed"]) == ("failed", 1)
    sites.faults, sites.offline = {}, {0: {2}}
    assert [row["status"] for row in sites.run(rounds=3)[3:]] == ["absent"] + ["ok"] * 5


def test_waiting_says_who_is_missing_and_ends(sites):
    sites.offline = {1: {0}}
    with pytest.raises(RunError, match="site 1 did not connect"):
        sites.run(**{"wait-timeout": 2.6})
    assert sites.events == ["Waiting for site 1"]


@pytest.mark.parametrize("key", ["out", "dataset"])
def test_a_relative_path_is_refused_under_flower(sites, key):
    context = Context(1, 0, {}, RecordDict(), sites.keys | {key: "some/where"})
    with pytest.raises(InputError, match=f"{key}=some/where is a relative path"):
        make_server_app(print)(sites, context)


def restart_after(kind, sites):
    """Site 1 loses its memory, once."""
    pending = [kind]

    def restart(reply, message):
        if message.metadata.message_type in pending:
            pending.clear()
            del sites.states[71]
        return reply

    return restart


def test_a_site_that_restarts_after_scoring_scores_again_for_the_same_auc(sites):
    sites.run(rounds=1)
    expected, sent = outcome(sites.out), len(sites.sent)
    sites.out, sites.round = Path.cwd() / "again", 0
    sites.faults = {(1, 1): restart_after("evaluate", sites)}
    sites.run(rounds=1)
    assert outcome(sites.out) == expected
    assert len(sites.sent) > 2 * sent


def test_a_site_that_restarts_is_sent_the_frozen_weights_again(sites):
    sites.run(freeze="all-but-head", rounds=3)
    expected, sent = outcome(sites.out), len(sites.sent)
    sites.out, sites.round, sites.states = Path.cwd() / "again", 0, defaultdict(RecordDict)
    sites.faults = {(1, 1): restart_after("train", sites)}
    sites.run(freeze="all-but-head", rounds=3)
    assert outcome(sites.out) == expected
    assert len(sites.sent) == 2 * sent + 1


def test_a_deployed_run_is_not_named_after_the_digits(sites, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(Path.cwd()))
    sites.config = load(None, sites.keys | {"dataset": "digits", "rounds": 1}).flat()
    make_server_app(sites.listen, simulated=False)(
        sites, Context(1, 0, {}, RecordDict(), sites.config)
    )
    assert [path.name.partition("-")[0] for path in Path("runs").iterdir()] == ["federation"]


def test_a_site_that_has_just_died_does_not_stop_a_resumption(sites):
    sites.run(rounds=1)
    sites.round = 0
    sites.faults = {(2, n): lambda _, m: Message(Error(NODE_GONE, ""), reply_to=m) for n in (0, 2)}
    assert [row["status"] for row in sites.run(rounds=2)[3:]] == ["ok", "ok", "absent"]


PERSONAL = STATEFUL | {"local-layers": "norms", "rounds": 4}


def store_of(site):
    (folder,) = Path("flower/stores").glob(f"*/{site}")
    return folder


def own_weights(site):
    return (store_of(site) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("fault", [silence, crash, lie])
def test_a_reply_that_is_not_used_leaves_the_site_as_if_it_had_been_away(sites, fault):
    sites.offline = {1: {2}}
    sites.run(**PERSONAL)
    expected = outcome(sites.out)[0], own_weights(1)
    shutil.rmtree("flower")
    sites.out, sites.round, sites.offline, sites.faults = (
        Path.cwd() / "again",
        0,
        {},
        {(1, 2): fault},
    )
    sites.run(**PERSONAL)
    assert (outcome(sites.out)[0], own_weights(1)) == expected


def test_a_message_that_comes_again_and_late_costs_the_site_nothing(sites):
    sites.run(**PERSONAL)
    expected, early = outcome(sites.out), []

    def repeat(reply, message):
        context = Context(1, 71, sites.nodes[71], RecordDict(), sites.config)
        client_app.app(early[0], context)
        return reply

    sites.out, sites.round = Path.cwd() / "again", 0
    sites.faults = {(1, 1): lambda reply, message: early.append(message) or reply, (1, 3): repeat}
    sites.run(**PERSONAL)
    assert outcome(sites.out) == expected


def test_the_server_holds_nothing_of_a_site_and_each_site_gets_its_own_model(sites, capsys):
    keys = PERSONAL | {"validation-share": 0.2, "partition": "natural"}
    sites.run(**keys)
    assert not [path for path in sites.out.iterdir() if path.is_dir()]
    with pytest.raises(InputError, match="never leave the site"):
        fal_flower.load_model(sites.out, site=1)
    with pytest.raises(InputError, match="models of 3 runs"):
        fal_flower.load_model("flower")
    Path("data").mkdir()
    for site in range(3):
        shutil.copy(f"{site}.npz", "data")
    simulated = fal_flower.run("demo", engine="inline", **sites.keys | keys | {"dataset": "data"})
    shutil.copytree(store_of(1), Path("site-1") / store_of(1).relative_to("flower"))
    for weights in ("latest", "best"):
        found = fal_flower.load_model("site-1", weights=weights).state_dict()
        expected = simulated.load_model(site=1, weights=weights).state_dict()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(InputError, match="the model of site 1 alone"):
        fal_flower.load_model("site-1", site=0)
    options = {"quick": True, "restarts": 1}
    own, theirs = fal_flower.open_run("site-1").audit(**options), simulated.audit(site=1, **options)
    assert own.by_client == theirs.by_client != []


def test_a_site_that_has_lost_its_store_is_told_and_returns_with_a_backup(sites):
    sites.run(**PERSONAL | {"rounds": 1})
    folder = store_of(2)
    folder.rename("backup")
    sites.round = 0
    assert sites.run(**PERSONAL | {"rounds": 2})[-1]["status"] == "failed"
    assert any("site 2" in text and "Restore that folder" in text for text in sites.events)
    Path("backup").rename(folder)
    sites.round = 0
    assert sites.run(**PERSONAL | {"rounds": 3})[-1]["status"] == "ok"


def test_a_server_cannot_choose_where_a_site_writes(sites):
    def redirect(reply, message):
        brief = json.loads(message.content["run"]["brief"]) | {"store_id": "../../elsewhere"}
        message.content["run"] = ConfigRecord({"brief": json.dumps(brief)})
        return client_app.app(message, Context(1, 71, sites.nodes[71], RecordDict(), sites.config))

    sites.faults = {(1, 1): redirect}
    assert sites.run(**PERSONAL | {"rounds": 1})[1]["status"] == "failed"
    assert not Path("elsewhere").exists()

"""Real sites under `privacy=example`: what leaves them, and the ledger that no server can move."""

import json
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fal_flower.config.parse import load
from fal_flower.config.schema import Config
from fal_flower.data.inputs import Input, Task
from fal_flower.data.shards import site_shard
from fal_flower.deploy.bundle import write_federation
from fal_flower.deploy.site.terms import read_terms
from fal_flower.federation.server.briefing import Briefing
from fal_flower.federation.server.priors import Priors
from fal_flower.federation.site import gate
from fal_flower.federation.transport.messages import read_run_brief
from fal_flower.models.roles import Roles
from fal_flower.privacy.terms import PrivacyTerms
from fal_flower.runs.ledger import Ledger, read_ledger
from fal_flower.runs.site_ledger import create_ledger, ledger_path
from fal_flower.runs.stores import FolderStore
from fal_flower.support.errors import InputError, RunError
from tests.fal_flower.federation.test_sites import Sites
from tests.helpers import rows

pytestmark = pytest.mark.usefixtures("messages")

KEYS = {"model": "mlp", "privacy": "example", "dp-epsilon": 3, "batch-size": 8, "eval-every": 1}


class PrivateSites(Sites):
    """`heard` has all that left the sites."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.heard = []

    def demand(self, **terms):
        for node in self.nodes.values():
            node["privacy"] = json.dumps(terms)
            if "epsilon" in terms and not ledger_path(node["data-path"]).exists():
                create_ledger(node["data-path"])

    def send_and_receive(self, messages, timeout):
        for reply in super().send_and_receive(messages, timeout):
            self.heard.append(reply.error if reply.has_error() else reply.content)
            yield reply


@pytest.fixture
def sites(tiny, digit_arrays, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(Path("flower").absolute()))
    return PrivateSites(tiny | KEYS, *digit_arrays)


def ledger(site=0):
    return Ledger.decode(ledger_path(f"{site}.npz").read_bytes())


def test_the_gate_keeps_back_whatever_it_does_not_list():
    reply = RecordDict(
        {
            "arrays": ArrayRecord(),
            "gradients": ArrayRecord(),
            "secure-but-new": ConfigRecord({"count": 7}),
            "logged": MetricRecord({"mine": 1}),
            "metrics": MetricRecord({"steps": 2, "adversarial-loss": 0.3, "new": 7}),
            "counts": ConfigRecord({"train": "exact", "test": "exact"}),
        }
    )
    out = gate.released(reply, PrivacyTerms())
    assert {key: [*record] for key, record in out.items()} == {
        "arrays": [],
        "metrics": ["steps"],
        "counts": ["test"],
    }


@pytest.mark.parametrize("scores", [True, False])
def test_nothing_but_what_is_noised_depends_on_the_training_examples(sites, scores, monkeypatch):
    """Other examples and other class counts, with a test set and a size that stay the same."""
    rng, heard = np.random.default_rng(0), []
    sites.demand(scores=scores, classes=[0, 1, 2])
    monkeypatch.setattr(Priors, "offsets_at", lambda *_: {})  # or the noise would move the scores
    test = {"x_test": rng.random((6, 8, 8)), "y_test": np.arange(6) % 3}
    for world, labels in enumerate([np.arange(20) % 3, np.arange(20) % 7 // 6]):
        for site in range(3):
            np.savez(
                f"{site}.npz", x_train=rng.random((20, 8, 8)) / 2**world, y_train=labels, **test
            )
            ledger_path(f"{site}.npz").unlink(missing_ok=True)
        sites.heard, sites.out = [], Path(f"out-{world}").absolute()
        # The model cannot move, so that its test scores must be the same too.
        sites.run(lr=1e-30, objective="balanced", strategy="sfal")
        exact = [
            (key, name, value)
            for reply in sites.heard
            for key, record in reply.items()
            for name, value in record.items()
            if key != "arrays" and name not in ("adversarial-loss", "noisy-class-counts")
        ]
        heard.append(exact)
        sent = {(*reply["site"].get("noisy-class-counts", ()),) for reply in sites.heard}
        assert sent - {()} == {
            (*a.class_counts,) for s in range(3) for a in ledger(s).runs.values()
        }
    assert heard[0] == heard[1]
    assert any(name == "test-robust-accuracy" for _, name, _ in heard[0]) == scores
    assert float(rows(sites.out, "metrics.csv")[-1]["clients_evaluated"]) == 3 * scores
    assert any("withholds its test scores" in event for event in sites.events) != scores


def test_a_cap_holds_across_runs(sites):
    sites.demand(epsilon=3.3)
    sites.run()
    spent = ledger().charges
    with pytest.raises((InputError, RunError), match=r"spent ε = (2\.9\d|3\.00).*above the cap"):
        sites.run(out="second", seed=1)
    assert ledger().charges == spent
    sites.out = Path("third").absolute()
    sites.run(**{"dp-epsilon": 1})
    assert len(ledger().runs) == 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"privacy": "none", "dp-epsilon": 0}, "a run needs privacy=example"),
        ({"privacy": "site", "strategy": "vfal"}, "a run needs privacy=example"),
        ({"dp-epsilon": 5}, "above the cap of 4"),
        ({"dp-epsilon": 0, "dp-noise": 0.3}, "above the cap"),
        ({"dp-delta": 0.01}, "above the cap"),
        ({"dp-seed": 1}, "refuses dp-seed"),
    ],
)
def test_no_config_lifts_the_cap(sites, keys, cause):
    sites.demand(epsilon=4)
    with pytest.raises((InputError, RunError), match=cause):
        sites.run(**keys)
    assert not any("arrays" in reply for reply in sites.heard if isinstance(reply, RecordDict))


@pytest.mark.parametrize("upgrade", [{}, {"a-later-versions-key": 0}])
def test_a_round_that_is_asked_for_again_gets_the_same_reply_at_no_cost(
    sites, monkeypatch, upgrade
):
    sites.faults = {(site, 2): lambda *_: None for site in (1, 2)}
    with pytest.raises(RunError):
        sites.run(correction="scaffold")
    first, spent = sites.heard[-1], ledger().charges
    sites.faults, sites.heard = {}, []
    resolved = Config.resolved
    monkeypatch.setattr(Config, "resolved", lambda config: resolved(config) | upgrade)
    sites.run(correction="scaffold")
    again = next(reply for reply in sites.heard if "arrays" in reply)
    assert again == first
    assert ledger().charges == spent
    assert float(rows(sites.out, "metrics.csv")[-1]["dp_epsilon"]) <= 3


def test_a_store_is_paid_for_before_it_is_written(sites, monkeypatch):
    paid, write = [], FolderStore.write

    def noted(store, version, *rest, **more):
        paid.append((version, *(run.rounds for run in read_ledger(store).runs.values())))
        write(store, version, *rest, **more)

    monkeypatch.setattr(FolderStore, "write", noted)
    sites.run(correction="scaffold")
    assert paid == [(1, 1)] * 3 + [(2, 2)] * 3
    assert [path.name[:8] for path in Path("flower/stores").iterdir()] == ["private-"]


@pytest.mark.parametrize("lie", ["more local layers", "no local layers", "an array left out"])
def test_a_site_takes_no_other_local_layers_than_the_configs(sites, monkeypatch, lie):
    briefed = Briefing._briefed

    def lying(*arguments):
        content = briefed(*arguments)
        run, (first, *rest) = read_run_brief(content), content["arrays"]
        if lie == "an array left out":
            content["arrays"] = ArrayRecord({name: content["arrays"][name] for name in rest})
        else:
            local = [*run.roles.local, first] * (lie == "more local layers")
            content["run"] = run.model_copy(update={"roles": Roles(local=local)}).record()
        return content

    monkeypatch.setattr(Briefing, "_briefed", lying)
    with pytest.raises((InputError, RunError), match="not those of the run's config"):
        sites.run(**{"local-layers": "head"})


@pytest.mark.parametrize(
    "column",
    [
        {"kind": "category", "categories": ["a", "b", "c"]},
        {"kind": "number", "gaps": True},
        {"kind": "id", "categories": ["a", "b"]},
    ],
)
def test_no_encoding_is_accepted_that_would_fail_on_some_rows_only(column):
    with pytest.raises(ValueError, match="column"):
        Input(shape=(2,), columns=[{"name": "ward", **column}])


def test_a_table_is_never_used_unencoded(payments):
    payments.to_csv("site.csv", index=False)
    config = load(None, KEYS | {"rho": 0.1})
    task = Task(input=Input(kind="table", shape=(5,)), labels=["fine", "fraud"])
    with pytest.raises(InputError, match="how to encode"):
        PrivacyTerms().check_task(task, site_shard("site.csv", config), config)


def test_a_description_does_not_show_the_label_of_a_row_that_stands_alone(payments):
    told = []
    for label in ("fine", "fraud"):
        payments.loc[0, "label"] = label
        payments.assign(site=np.where(payments.index, "main", "annex")).to_csv("a.csv", index=False)
        shard = site_shard("a.csv", load(None, KEYS | {"rho": 0.1}))
        told.append(gate.described(shard, 0, PrivacyTerms(scores=False)))
        assert told[-1].label_groups == shard.about.label_groups
    assert told[0] == told[1]


def test_a_damaged_ledger_stops_the_site(sites):
    sites.run()
    ledger_path("1.npz").write_bytes(b"")
    with pytest.raises((InputError, RunError), match="safetensors, is damaged"):
        sites.run(out="second")


def test_a_later_run_cannot_score_what_an_earlier_one_protected(sites):
    sites.run()
    with pytest.raises(
        (InputError, RunError), match=r"first private run had validation-share=0.0,"
    ):
        sites.run(out="second", **{"validation-share": 0.5})


def test_an_errors_text_stays_at_the_site(sites, caplog):
    sites.demand(classes=[0, 1])
    with pytest.raises(InputError, match="The cause is in its own log") as refusal:
        sites.run()
    assert "label" not in str(refusal.value)
    assert "its data has the label 2" in caplog.text


def test_deploy_writes_the_cap_and_pins_how_the_data_is_read(tiny):
    config = load(None, tiny | KEYS)
    write_federation(config, Path("federation").absolute(), "host", 8000, {})
    terms = read_terms(Path("federation/site-0/site.toml"))
    assert json.loads(terms.node_config()["privacy"])["epsilon"] == 3
    assert terms.admit(config.flat()) == config
    for change in ({"validation-share": 0.9}, {"pixel-max": 3}, {"dp-epsilon": 9}):
        with pytest.raises(InputError, match=r"site\.toml"):
            terms.admit(config.flat() | change)
    with pytest.raises(InputError, match="deploy with dp-epsilon"):
        write_federation(load(None, tiny | KEYS | {"dp-seed": 1}), Path("other"), "host", 8000, {})

"""A real site's ledger belongs to its data, and no new folder or server resets it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from fal_flower.cli.main import main
from fal_flower.config.parse import load
from fal_flower.deploy.bundle import write_federation
from fal_flower.privacy.accounting import Charge, merged, noise_for
from fal_flower.runs.ledger import Account, Ledger
from fal_flower.runs.manifest import read_manifest
from fal_flower.runs.site_ledger import holding_ledger, ledger_path
from fal_flower.support.errors import InputError, RunError
from tests.fal_flower.privacy.test_real_sites import KEYS, PrivateSites, ledger
from tests.helpers import ROOT, flower_environment, free_port, rows

pytestmark = pytest.mark.usefixtures("messages")

RELEASED = ROOT / "tests/release/version-3/stores/0/ledger.safetensors"


@pytest.fixture
def sites(tiny, digit_arrays, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(Path("flower").absolute()))
    return PrivateSites(tiny | KEYS, *digit_arrays)


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["ledger", *map(str, arguments)])
    return ended.value.code


def test_a_new_folder_and_a_new_number_keep_the_ledger(sites, monkeypatch):
    sites.demand(epsilon=3)
    sites.run()
    monkeypatch.setenv("FLWR_HOME", str(Path("another").absolute()))
    for node in sites.nodes.values():
        node["partition-id"] = (node["partition-id"] + 1) % 3
    with pytest.raises((InputError, RunError), match="above the cap"):
        sites.run(out="second")


def test_a_capped_site_without_its_ledger_answers_nothing(sites):
    sites.demand(epsilon=9)
    sites.run()
    ledger_path("1.npz").rename("backup")
    with pytest.raises(InputError, match=r"site 1: .*no privacy ledger"):
        sites.run(out="second")
    assert not ledger_path("1.npz").exists()
    assert command("1.npz", "--from", "backup") == 0
    sites.out = Path("second").absolute()
    sites.run()
    assert len(ledger(1).runs) == 2


def test_a_capped_site_does_not_start_without_its_ledger(sites, tiny):
    folder = Path("federation").absolute()
    write_federation(load(None, tiny | KEYS), folder, "127.0.0.1", free_port(), {})
    start = [folder / "site-0/start.sh", "0.npz"]
    ended = subprocess.run(start, env=flower_environment(), capture_output=True, timeout=60)
    assert ended.returncode == 2
    assert b"fal-flower ledger DATA_PATH --new" in ended.stderr


def test_a_ledger_is_created_on_purpose_and_only_once(sites):
    assert [command("0.npz"), command("typo.npz", "--new"), command("0.npz", "--new")] == [2, 2, 0]
    sites.run()
    spent = ledger()
    assert command("0.npz", "--new") == command("0.npz", "--from", ledger_path("0.npz")) == 2
    assert command("0.npz", "--from", "1.npz") == 2
    assert ledger().runs == spent.runs != {}


@pytest.mark.parametrize("created", [False, True])
def test_a_ledger_in_the_sites_folder_is_carried_forward_whole_and_once(sites, created):
    if created:
        command("0.npz", "--new")
    shutil.copy(RELEASED, "ledger-0.safetensors")
    with holding_ledger("0.npz", Path(), 0, capped=True):
        assert ledger().encode() == Ledger.decode(RELEASED.read_bytes()).encode()
    ledger_path("0.npz").unlink()
    with (
        pytest.raises(InputError, match="no privacy"),
        holding_ledger("0.npz", Path(), 0, capped=True),
    ):
        pass


def test_ledgers_that_are_brought_together_lose_no_charge(sites):
    charges = [Charge(1, 0.5, 3), Charge(2, 0.5, 3), Charge(1, 0.5, 3)]
    for charge in charges:  # the last is the first again, as after a kill in the middle of a move
        Path("old").write_bytes(Ledger(runs={"same": Account(charges=[charge])}).encode())
        assert command("0.npz", "--from", "old") == 0
    assert ledger().charges == charges[:2]


def test_two_sites_never_write_one_ledger_at_once(sites, monkeypatch):
    monkeypatch.setattr("fal_flower.support.files._LOCK_PATIENCE", 0)
    with (
        holding_ledger("0.npz", Path(), 0, capped=False),
        pytest.raises(InputError, match="site 0"),
    ):
        sites.run()


def test_a_start_is_not_charged_to_the_ledger_a_second_time(sites):
    sites.demand(epsilon=4.6)
    sites.run()
    first, once = sites.out, ledger().charges
    sites.out = Path("second").absolute()
    sites.run(init=first)
    assert merged(ledger().charges) == merged(once * 2)
    assert 4 < read_manifest(sites.out).privacy.epsilon < 4.6
    with pytest.raises((InputError, RunError), match="above the cap"):
        sites.run(out="third", init=sites.out, **{"init-is-public": True})


def test_a_site_refuses_a_cap_whose_delta_would_expose_a_record(sites):
    sites.demand(epsilon=4, delta=0.2)
    with pytest.raises((InputError, RunError), match=r"set delta in its site\.toml well below"):
        sites.run()


def test_a_run_begun_with_less_noise_than_the_cap_needs_ends_within_it(sites, monkeypatch):
    """Version 0.2 chose the noise by the PRV accountant, and its sites agreed to that."""
    sites.faults = {(site, 2): lambda *_: None for site in range(3)}
    with monkeypatch.context() as patch:
        patch.setattr("fal_flower.privacy.guarantee.noise_for", lambda *a: noise_for(*a[:3]))
        with pytest.raises(RunError):
            sites.run(rounds=6)
    sites.faults = {}
    sites.demand(epsilon=3)
    assert [row["status"] for row in sites.run(rounds=6) if row["client"] == "0"][-1] == "spent"
    assert rows(sites.out, "metrics.csv")[-1]["round"] == "6"

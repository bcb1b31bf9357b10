"""What the weights in `init` add to a private run's guarantee."""

import shutil
from pathlib import Path

import pytest

import tests
from fal_flower import InputError
from fal_flower.cli.main import main
from fal_flower.privacy.accounting import Charge, epsilon
from fal_flower.runs.manifest import read_manifest
from tests.fal_flower.privacy.test_privacy import EXAMPLE, SITE, guarantee
from tests.helpers import rows, words

EVEN = EXAMPLE | {"clients": 1}


def own_charges(folder):
    (site,) = read_manifest(folder).privacy.sites
    return site.workload.charges(site.noise, site.rounds)


def test_a_chain_of_runs_is_charged_for_all_of_them(train):
    first = train(**EVEN)
    second = train(**EVEN | {"dp-noise": 0, "dp-epsilon": 1}, init=first)
    third = train(**EVEN, init=second / "model.safetensors")
    charges = [charge for folder in (first, second, third) for charge in own_charges(folder)]
    assert guarantee(third)["epsilon"] == epsilon(charges, 1e-5)
    assert float(rows(third, "metrics.csv")[-1]["dp_epsilon"]) == epsilon(charges, 1e-5)
    assert 0.95 < guarantee(second)["sites"][0]["epsilon"] <= 1 < guarantee(second)["epsilon"]
    assert guarantee(third)["changed_epsilon"] > guarantee(first)["changed_epsilon"]
    shutil.rmtree(second)
    train(**EVEN, init=second / "model.safetensors", out=third, rounds=3)
    longer = [*charges[:-2], *own_charges(third)]
    assert guarantee(third)["epsilon"] == epsilon(longer, 1e-5)


def test_a_record_may_have_been_at_the_earlier_runs_least_private_site(train):
    first = train(**EXAMPLE, site_keys={"1": {"local-epochs": 3}})
    worst = max(read_manifest(first).privacy.sites, key=lambda site: site.epsilon)
    second = train(**EVEN, init=first)
    charges = [*worst.workload.charges(worst.noise, worst.rounds), *own_charges(second)]
    assert guarantee(second)["epsilon"] == epsilon(charges, 1e-5)


def test_site_privacy_adds_up_for_the_same_sites_alone(train):
    first = train(**SITE)
    assert guarantee(train(**SITE, init=first))["epsilon"] == epsilon([Charge(1, 1, 4)], 1e-5)
    with pytest.raises(InputError, match="other sites"):
        train(**SITE, init=first, clients=2)


@pytest.mark.parametrize(
    ("earlier", "file", "cause"),
    [
        ({"model": "mlp"}, "", "states no privacy guarantee"),
        (EXAMPLE | {"dp-seed": 1}, "", "did not hold"),
        (EXAMPLE | {"validation-share": 0.2}, "best.safetensors", "validation examples"),
        (EXAMPLE, "../copy.safetensors", "unknown origin"),
        (SITE, "", "protected each site"),
    ],
)
def test_a_start_of_unknown_cost_is_refused_unless_declared_public(train, earlier, file, cause):
    first = train(**earlier)
    shutil.copy(first / "model.safetensors", "copy.safetensors")
    with pytest.raises(InputError, match=f"({cause}).*init-is-public=true"):
        train(**EXAMPLE, init=first / file, out="out")
    assert not Path("out").exists()
    found = guarantee(train(**EXAMPLE, init=first / file, init_is_public=True))
    assert found["epsilon"] == max(site["epsilon"] for site in found["sites"])


def test_a_declaration_is_stated_all_along_the_chain(train):
    second = train(**EVEN, init=train(model="mlp"), init_is_public=True)
    assert "init-is-public" in guarantee(train(**EVEN, init=second))["not_covered"][-1]


def test_a_dry_run_refuses_the_same(train, tiny, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "demo", *words(tiny | EXAMPLE | {"init": train(model="mlp")}), "--dry-run"])
    assert "init-is-public" in capsys.readouterr().err


def test_an_earlier_releases_run_is_no_start_of_known_cost(train):
    with pytest.raises(InputError, match=r"(did not hold|run-format 3).*init-is-public=true"):
        train(**EXAMPLE, init=Path(tests.__file__).parent / "release/version-3")


def test_a_stored_run_resumes_whatever_it_began_with(train, monkeypatch):
    keys = EXAMPLE | {"init": train(model="mlp")}
    with monkeypatch.context() as patch:
        patch.setattr("fal_flower.federation.server_app.private_start", lambda *_: None)
        stored = train(**keys, rounds=1)
    assert read_manifest(train(**keys, out=stored)).rounds_completed == 2

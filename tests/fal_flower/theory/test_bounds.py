import math
import os
from dataclasses import replace

import pytest

from fal_flower.config.parse import load
from fal_flower.theory.bounds import Setting, setting_of_config, setting_of_run, table
from tests.helpers import cli


def test_table_1_by_hand():
    setting = Setting(
        rounds=16,
        clients=5,
        smallest_shard=2,
        rho=0.5,
        heterogeneity=18,
        initial_excess=9,
        noise_samples=4,
        hidden_units=64,
        slack_ratio=2,
    )
    log, found = math.log(16), table(setting)
    assert found["VFAL SSA"] == pytest.approx((8 * log, 4.8 * math.sqrt(log), 43.2 * log))
    assert found["VFAL RSA"] == pytest.approx((log, 2.4, 4.8))
    assert found["VFAL OPSA"] == pytest.approx((0, 1.2, 86.4))
    for name in ("SSA", "RSA", "OPSA"):
        first, second, third = found[f"VFAL {name}"]
        assert found[f"SFAL {name}"] == pytest.approx((first, second / 2, third / 2))


@pytest.mark.parametrize(("alpha", "ratio"), [(0, 1), ("1/6", 1.08), ("auto", 2.2)])
def test_the_slack_ratio_of_ten_clients(alpha, ratio):
    assert setting_of_config(load(None, {"alpha": alpha})).slack_ratio == pytest.approx(ratio)


def test_a_run_has_the_setting_of_its_config(train, tiny):
    keys = {"validation-share": 0.25}
    setting = setting_of_run(train(**keys))
    assert setting == setting_of_config(load(None, tiny | keys))
    assert setting == replace(setting, rounds=2, clients=3, smallest_shard=30)


def test_the_command_prints_six_bounds_and_draws_them(train, tmp_path):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = cli("bounds", train(), "--out", "plots/bounds.pdf", env=ascii_only)
    assert result.stdout.count("FAL ") == 6
    assert "up to unknown constants" in result.stdout
    assert (tmp_path / "plots/bounds.pdf").read_bytes().startswith(b"%PDF")

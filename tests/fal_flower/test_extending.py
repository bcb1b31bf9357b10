"""The examples in docs/extending.md, run as they are printed."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import fal_flower
from fal_flower.launch.grid import VirtualGrid
from tests.helpers import ROOT, cli, flower_environment, outcome, rows

PAGE = (ROOT / "docs/extending.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def _examples(_isolated, monkeypatch):
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.S):
        Path(name).write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())


def test_a_model_a_smoothing_step_and_a_rule_on_ray():
    (command,) = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
    subprocess.run(["sh", "-ec", command], env=flower_environment(), check=True, timeout=300)
    folder = Path("runs/my-parts")
    last = rows(folder, "clients.csv")[-10:]
    by_loss = sorted(last, key=lambda row: float(row["adversarial_loss"]))
    assert by_loss == sorted(last, key=lambda row: -float(row["weight"]))
    assert float(rows(folder, "metrics.csv")[-1]["test_clean_accuracy"]) > 0.4
    assert fal_flower.load_model(folder, trust=True)[1].out_features == 64


def test_a_strangers_plugin_is_imported_only_with_trust(train):
    folder = train(model="my_parts:mlp")
    facts = json.loads((folder / "run.json").read_text())
    facts["keys"]["model"] = "trap:net"
    (folder / "run.json").write_text(json.dumps(facts))
    Path("trap.py").write_text("open('imported', 'w')\nfrom my_parts import mlp as net")
    with pytest.raises(fal_flower.InputError, match="trust=True"):
        fal_flower.load_model(folder)
    assert cli("audit", folder).returncode == 2
    assert not Path("imported").exists()
    assert cli("audit", folder, "--trust").returncode == 0


def test_an_objective(train):
    assert outcome(train(objective="my_parts:HalfClean"))[0] != outcome(train())[0]


@pytest.mark.usefixtures("messages")
def test_the_strategy_and_a_client_in_another_flower_app(tiny, capsys):
    import my_app

    from fal_flower.config.parse import load

    def pool(jobs):
        return [my_app.client_app(job.message, job.context) for job in jobs]

    grid = VirtualGrid(load(None, tiny), pool)
    my_app.server_app(grid, grid.context())
    assert float(capsys.readouterr().out.split()[-1]) > 0.3

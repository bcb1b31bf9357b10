"""The commands that start servers, run by a shell as they are printed."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.docs.pages import blocks
from tests.helpers import ROOT, flower_environment, rows, sandboxed


def commands(page):
    return [code for language, code in blocks(page) if language == "sh"]


def run(script, **variables):
    environment = flower_environment(**variables)
    subprocess.run(sandboxed("bash", "-ec", script), env=environment, check=True, timeout=900)


@pytest.mark.slow
def test_from_a_folder_of_sites_to_a_deployment():
    run("".join(commands("docs/tutorial.md")))
    simulated, deployed = Path("runs/clinics"), Path("runs/deployed")
    audit = json.loads((simulated / "audit.json").read_text())
    assert [entry["site"] for entry in audit["by_client"]] == ["east", "north", "west"]
    assert audit["clean_accuracy"] > audit["robust_accuracy"] > 0.6
    labels = [row["label"] for row in rows(Path(), "labels.csv")]
    assert labels.count("3") > 0.8 * len(labels)
    assert Path("clinics.onnx").stat().st_size > 100_000
    assert [row["status"] for row in rows(deployed, "clients.csv")] == ["ok"] * 18
    assert json.loads((deployed / "audit.json").read_text())["robust_accuracy"] > 0.6


@pytest.mark.slow
def test_a_federation_step_by_step():
    """What the page gives a terminal of its own goes to the background."""
    script = "".join(code for code in commands("docs/deployment.md") if "cifar10" not in code)
    waiting = r'\g<0> >log 2>&1 &\nuntil grep -q "running on" log || ! kill -0 $!; do sleep 1; done'
    script = re.sub(r".*server/start.sh", waiting, script)
    script = re.sub(r".*site-\d/start.sh.*", r"\g<0> &", script)
    run(script.replace("audit ", "audit --quick --examples 20 "))
    (folder,) = Path("federation/server/runs").iterdir()
    assert [row["status"] for row in rows(folder, "clients.csv")] == ["ok"] * 6
    assert list(folder.glob("audits/*/audit.json"))


@pytest.mark.slow
def test_flowers_own_launcher(tmp_path):
    (script,) = commands("docs/config.md")
    script = script.replace("run .", f"run {ROOT}").replace('-c "', '-c "rounds=1 local-steps=1 ')
    run(script, FLWR_HOME=str(tmp_path / "flwr"))
    assert json.loads(Path("runs/flower/run.json").read_text())["status"] == "finished"

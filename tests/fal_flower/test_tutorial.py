"""The commands of docs/tutorial.md, run as they are printed."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT, flower_environment, rows, sandboxed


@pytest.mark.slow
def test_from_a_folder_of_sites_to_a_deployment():
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", page))
    subprocess.run(
        sandboxed("bash", "-ec", script), env=flower_environment(), check=True, timeout=900
    )
    simulated, deployed = Path("runs/clinics"), Path("runs/deployed")
    audit = json.loads((simulated / "audit.json").read_text())
    assert [entry["site"] for entry in audit["by_client"]] == ["east", "north", "west"]
    assert audit["clean_accuracy"] > audit["robust_accuracy"] > 0.6
    labels = [row["label"] for row in rows(Path(), "labels.csv")]
    assert labels.count("3") > 0.8 * len(labels)
    assert Path("clinics.onnx").stat().st_size > 100_000
    assert [row["status"] for row in rows(deployed, "clients.csv")] == ["ok"] * 18
    assert json.loads((deployed / "audit.json").read_text())["robust_accuracy"] > 0.6

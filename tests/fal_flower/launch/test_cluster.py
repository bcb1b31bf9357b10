import subprocess
from pathlib import Path

import pytest
import torch

from tests.helpers import BIN, COMMAND, ROOT, outcome, sandboxed, words

WITNESS = """
import os
from pathlib import Path

from fal_flower import SurrogateSmoothing

def step(folder):
    def witnessed(*arguments):
        Path(folder, os.environ["NODE"]).touch()
        SurrogateSmoothing()(*arguments)
    return witnessed
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that is not there")
def test_a_node_whose_gpu_torch_cannot_use_is_refused(tiny, tmp_path):
    Path("ray_bootstrap_config.yaml").write_text("{}")
    run = " ".join([*COMMAND, "run", "demo", *words(tiny | {"device": "auto"})])
    script = f"""
        export HOME={tmp_path} RAY_TMPDIR=/dev/shm
        mount -t tmpfs none /dev/shm && ip address add 10.9.0.1/32 dev lo
        {BIN}/ray start --head --num-cpus=1 --num-gpus=1 --node-ip-address=10.9.0.1 \
            --disable-usage-stats --include-dashboard=0
        {run} --ray-address 10.9.0.1:6379
    """
    result = subprocess.run(
        sandboxed("sh", "-c", script), capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 2
    assert "driver is too old" in " ".join(result.stderr.split())


@pytest.mark.slow
def test_two_nodes_that_have_neither_our_code_nor_the_data(train, tiny, tmp_path):
    for folder in ("driver", "seen", "home"):
        Path(folder).mkdir()
    Path("driver/witness.py").write_text(WITNESS)
    Path("home/ray_bootstrap_config.yaml").write_text("{}")
    hidden = [ROOT / name for name in ("fal_flower", "clients", "strategies")]
    hidden += [Path(tiny["dataset"]).parent, tmp_path / "driver"]
    hide = " && ".join(f"mount -t tmpfs none {path}" for path in hidden)
    node = f"{hide} && {BIN}/ray start --num-cpus=2 --disable-usage-stats"
    options = f"""'plugin-options={{"smoothing": {{"folder": "{tmp_path}/seen"}}}}'"""
    run = " ".join([*COMMAND, "run", "demo", *words(tiny), "smoothing=witness:step", options])
    sweep = " ".join([*COMMAND, "sweep", "../study.toml", *words(tiny), "smoothing=ssa"])
    Path("study.toml").write_text('base = "demo"\nseeds = [0, 1]')
    script = f"""
        set -e
        export HOME={tmp_path}/home RAY_TMPDIR=/dev/shm
        mount -t tmpfs none /dev/shm
        ip address add 10.9.0.1/32 dev lo && ip address add 10.9.0.2/32 dev lo
        NODE=head unshare -m sh -c '{node} --node-ip-address=10.9.0.1 --head --include-dashboard=0'
        NODE=other unshare -m sh -c '{node} --node-ip-address=10.9.0.2 --address=10.9.0.1:6379'
        cd driver
        {run} out=../out --ray-address 10.9.0.1:6379 --workers 2 2> ../said.txt
        {run} out=../greedy --ray-address 10.9.0.1:6379 --workers 3 threads=2 2> ../refused.txt || :
        {sweep} --out ../swept --ray-address 10.9.0.1:6379 --jobs 2
    """
    subprocess.run(sandboxed("sh", "-c", script), check=True, timeout=400)
    assert {path.name for path in Path("seen").iterdir()} == {"head", "other"}
    assert "Ray workers: 2" in Path("said.txt").read_text()
    assert "lower --workers" in Path("refused.txt").read_text()
    expected = [outcome(train(smoothing="ssa", seed=seed)) for seed in (0, 1)]
    assert outcome(Path("out")) == expected[0]
    swept = [outcome(folder) for folder in Path("swept/runs").iterdir()]
    assert swept in (expected, expected[::-1])

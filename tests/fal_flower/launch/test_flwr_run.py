"""`flwr run .` on the checkout, with a Flower daemon of the test's own."""

import json
import subprocess

import pytest

from tests.helpers import (
    BIN,
    ROOT,
    STATEFUL,
    flower_environment,
    free_port,
    kill_flower,
    outcome,
    stores,
)


@pytest.fixture
def flwr_run(tmp_path):
    home = str(tmp_path / "flwr")
    environment = flower_environment(
        FLWR_HOME=home,
        FLWR_LOCAL_SUPERLINK_HTTP_API_PORT=str(free_port()),
        FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    )

    def run(keys, nodes):
        command = [BIN / "flwr", "run", ROOT, "--stream", "--federation-config"]
        command.append(f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus=1")
        command += ["-c", " ".join(f"{key}={json.dumps(value)}" for key, value in keys.items())]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=240
        )
        return result.stdout + result.stderr

    yield run
    kill_flower(home)


@pytest.mark.slow
def test_it_resumes_to_the_same_bytes_and_refuses_a_wrong_node_count(flwr_run, train, tiny):
    personal = STATEFUL | {"local-layers": "norms"}
    folder, expected = train(rounds=1, **personal), train(**personal)
    keys = tiny | personal | {"out": str(folder), "rho": "1/20"}
    assert "Flower simulates 2 nodes, but clients=3" in flwr_run(keys, nodes=2)
    assert "Round 2/2" in flwr_run(keys, nodes=3)
    assert (outcome(folder), stores(folder)) == (outcome(expected), stores(expected))
    secure = {"secure-aggregation": True, "out": str(folder.with_name("secure"))}
    assert "Round 2/2" in flwr_run(tiny | secure, nodes=3)
    assert outcome(folder.with_name("secure")) == outcome(train(secure_aggregation=True))

"""A SuperLink and three SuperNodes, each in a network namespace of its own, with real faults."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.fal_flower.deploy.federation import deployed
from tests.helpers import log_has, rows, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]

SERVER = "10.77.0.100"
# While the file `hold` exists, a round stays in flight on every site.
GATE = """
import os, time
from pathlib import Path
from fal_flower import SurrogateSmoothing

def step(folder):
    def gated(*arguments):
        if Path(folder, "hold").exists():
            Path(folder, f"held-{os.getpid()}").touch()
        while Path(folder, "hold").exists():
            time.sleep(0.1)
        SurrogateSmoothing()(*arguments)
    return gated
"""


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@pytest.fixture
def hosts():
    """The server's namespace holds a bridge, with a link to each site's."""
    names = {host: f"fal{os.getpid()}-{host}" for host in ("server", 0, 1, 2)}
    hub = names["server"]
    try:
        for name in names.values():
            ip(f"netns add {name}")
            ip(f"-n {name} link set lo up")
        ip(f"-n {hub} link add bridge0 up type bridge")
        ip(f"-n {hub} address add {SERVER}/24 dev bridge0")
        for site in range(3):
            ip(f"-n {hub} link add site{site} type veth peer eth0 netns {names[site]}")
            ip(f"-n {hub} link set site{site} master bridge0 up")
            ip(f"-n {names[site]} address add 10.77.0.{site + 1}/24 dev eth0")
            ip(f"-n {names[site]} link set eth0 up")
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


def test_sites_and_the_superlink_fail_and_return(hosts, tiny, tmp_path):
    Path("gate.py").write_text(GATE)
    options = json.dumps({"smoothing": {"folder": str(tmp_path)}})
    keys = {"smoothing": "gate:step", "plugin-options": options, "alpha": 0.5, "rounds": 2}
    hold, hub = Path("hold"), hosts["server"]

    def on(host):
        return {"prefix": ["ip", "netns", "exec", hosts[host]]}

    def run(name, overrides):
        return federation.start(name, "operator/run.sh", "-c", overrides, **on("server"))

    def in_flight(sites):
        wait_for(lambda: len(list(Path().glob("held-*"))) == sites, 300)
        for path in Path().glob("held-*"):
            path.unlink()

    def outcome_of(number):
        recorded = [r for r in rows(federation.out, "clients.csv") if r["round"] == str(number)]
        return [r["status"] for r in recorded], sorted(float(r["weight"]) for r in recorded)

    with deployed(tiny | keys | {"round-timeout": 45}, SERVER, 8000) as federation:
        federation.start_server(**on("server"))
        assert federation.start("register", "operator/register.sh", **on("server")).wait(120) == 0
        for site in range(3):
            federation.start_site(site, **on(site))

        # Site 2 is killed in round 1, and the weights are recomputed over the other two.
        hold.touch()
        first = run("first", "quorum=0.6")
        in_flight(3)
        federation.kill("site-2")
        hold.unlink()
        wait_for(lambda: log_has(federation.out, "Round 1, train"))

        # Site 1 is cut off in round 2, which leaves no quorum.
        hold.touch()
        in_flight(2)
        ip(f"-n {hub} link set site1 down")
        hold.unlink()
        first.wait(300)
        assert outcome_of(1)[0][:2] == ["ok", "ok"]
        assert outcome_of(1)[0][2] in ("timeout", "failed")
        assert outcome_of(1)[1] == [0, 0.25, 0.75]
        facts = json.loads((federation.out / "run.json").read_text())
        assert (facts["status"], facts["rounds_completed"]) == ("failed", 1)
        assert "1 of 3 sites" in facts["error"]

        # Site 1 returns and the run resumes without site 2. Then the SuperLink is killed.
        ip(f"-n {hub} link set site1 up")
        hold.touch()
        run("second", "wait-timeout=45")
        in_flight(2)
        federation.kill("server")
        federation.kill("second")
        hold.unlink()
        federation.start_server(**on("server"))

        # Site 2 comes back during round 2, and rejoins.
        hold.touch()
        third = run("third", "wait-timeout=45 round-timeout=90 rounds=3")
        in_flight(2)
        federation.start_site(2, **on(2))
        wait_for(lambda: "SuperNode ID" in federation.said("site-2"))
        hold.unlink()
        third.wait(400)
        assert "Waiting for site" in federation.said("third")
    assert outcome_of(2) == (["ok", "ok", "absent"], [0, 0.25, 0.75])
    assert outcome_of(3) == (["ok", "ok", "ok"], [0.2, 0.2, 0.6])
    assert rows(federation.out, "metrics.csv")[-1]["clients_evaluated"] == "3"

"""Drive a real federation with the scripts that `fal-flower deploy` wrote."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.helpers import cli, flower_environment, kill_flower, kill_tree, wait_for, words


class Federation:
    def __init__(self, keys, host, port):
        self.processes, self.out = {}, Path("out").absolute()
        assert cli("partition", *words(keys), "--out", "sites").returncode == 0
        result = cli("deploy", *words(keys), "out=out", "--host", host, "--port", port)
        assert result.returncode == 0, result.stderr

    def start(self, name, script, *arguments, prefix=(), **environment):
        with Path(f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*prefix, f"federation/{script}", *arguments],
                env=flower_environment(**environment),
                stdout=log,
                stderr=log,
            )
        return self.processes[name]

    def start_server(self, **options):
        self.start("server", "server/start.sh", **options)
        wait_for(lambda: "running on" in self.said("server"))

    def start_site(self, site, **options):
        return self.start(
            f"site-{site}", f"site-{site}/start.sh", f"sites/site-{site}.npz", **options
        )

    def kill(self, name):
        kill_tree(self.processes[name].pid)
        self.processes.pop(name).wait()

    def said(self, name):
        return Path(f"{name}.log").read_text()


@contextmanager
def deployed(keys, host, port):
    federation = Federation(keys, host, port)
    try:
        yield federation
    finally:
        for name in list(federation.processes):
            federation.kill(name)
        kill_flower(Path("federation").absolute())

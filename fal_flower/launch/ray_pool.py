"""Ray actors that answer the virtual clients' messages.

Flower's own actor pool never replaces a dead actor, claims a whole cluster, and polls.
"""

import logging
import os
import socket
import time
from pathlib import Path
from typing import Any

from flwr.app import Message

from fal_flower import plugins, siblings
from fal_flower.config.schema import Config
from fal_flower.errors import EngineError, InputError
from fal_flower.events import Emit, Event
from fal_flower.launch import internals
from fal_flower.launch.grid import Job
from fal_flower.launch.placement import WORKER_ENVIRONMENT, Placement, Plan
from fal_flower.launch.worker import Worker

_CLUSTER_PATIENCE = 20  # seconds; a cluster takes a moment to free what a killed run held


class RayPool:
    """Starts Ray on first use. The supervisor ends it, along with this whole process."""

    def __init__(
        self,
        config: Config,
        placement: Placement,
        plugin_folders: list[str],
        scratch: Path,
        emit: Emit,
    ) -> None:
        self._config, self._placement, self._emit = config, placement, emit
        self._plugin_folders, self._scratch = plugin_folders, scratch
        self._actors: list[Any] = []
        self._shards: dict[int, Any] = {}
        if placement.ray_address:
            _check_reachable(placement.ray_address)
        else:
            placement.plan_here(config)

    def __call__(self, jobs: list[Job]) -> list[Message]:
        if not self._actors:
            self._start()
        import ray

        # The largest shards go first, so that no worker is left with one at the end.
        waiting = sorted(jobs, key=lambda job: (len(job.shard.train), -job.client))
        idle, busy, replies = list(self._actors), {}, []
        try:
            while waiting or busy:
                while waiting and idle:
                    job, actor = waiting.pop(), idle.pop()
                    if job.client not in self._shards:
                        self._shards[job.client] = ray.put(job.shard)
                    shard = self._shards[job.client]
                    busy[actor.answer.remote(job.message, job.context, shard)] = actor
                (done,), _ = ray.wait(list(busy))
                idle.append(busy.pop(done))
                replies.append(ray.get(done))
        except ray.exceptions.RayError as error:
            logging.getLogger(__name__).exception("A Ray worker failed")
            cause = str(error).strip().splitlines()
            raise EngineError(f"a Ray worker died ({type(error).__name__}: {cause[0]})") from error
        return replies

    def _start(self) -> None:
        address = self._placement.ray_address
        plan = self._attach(address) if address else self._start_here()
        import ray

        actor: Any = ray.remote(Worker)
        actor = actor.options(
            num_cpus=self._config.threads, num_gpus=plan.gpu_share, scheduling_strategy="SPREAD"
        )
        folders = [] if address else self._plugin_folders
        self._actors = [actor.remote(folders) for _ in range(plan.workers)]
        where = f"{plan.gpu_share:g} of a GPU each" if plan.gpu_share else "CPU"
        self._emit(Event("note", f"Ray workers: {plan.workers} ({where})"))

    def _start_here(self) -> Plan:
        plan = self._placement.plan_here(self._config)
        os.environ.update(WORKER_ENVIRONMENT | os.environ)
        internals.keep_ray_on_loopback()
        import ray

        ray.init(
            address="local",
            num_cpus=plan.workers * self._config.threads,
            num_gpus=None if plan.gpu_share else 0,
            include_dashboard=False,
            _temp_dir=str(self._scratch),
        )
        return plan

    def _attach(self, address: str) -> Plan:
        """Join a cluster and ship our code and the plug-ins: its nodes may share no files."""
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        code = self._scratch / "code"
        for package in ("fal_flower", *siblings.SIBLINGS):
            plugins.copy_code(siblings.ROOT / package, code)
        plugins.copy_sources(self._config, code)
        try:
            ray.init(
                address=address,
                runtime_env={"working_dir": str(code), "env_vars": WORKER_ENVIRONMENT},
            )
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
        deadline, threads = time.monotonic() + _CLUSTER_PATIENCE, self._config.threads
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus = sum(int(node.get("CPU", 0)) // threads * threads for node in nodes)
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        plan = self._placement.plan(self._config, cpus, gpus)
        while True:
            free = ray.available_resources()
            room = min(cpus, free.get("CPU", 0)) // threads
            if plan.gpu_share:
                room = min(room, (free.get("GPU", 0) + 1e-6) // plan.gpu_share)
            if room >= plan.workers:
                return plan
            if plan.workers * threads > cpus or time.monotonic() > deadline:
                raise InputError(
                    f"the cluster has room for {room:.0f} workers of threads={threads}, not "
                    f"{plan.workers}; lower --workers"
                )
            time.sleep(0.5)


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for many minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f"--ray-address is HOST:PORT or auto, not {address}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from None

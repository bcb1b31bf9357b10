"""One training step (PGD-10 and the update) against the peer's, in float32 on one thread.

Each side has a process of its own, as in a real run. The peer is timed twice: as it comes, and
with the allocator settings that fal-flower gives its workers.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple
from unittest.mock import patch

import torch
import typer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from clients.attacks import PGD
from clients.examples import Batch
from clients.streams import Streams
from clients.training import Recipe, Trainer
from experiments.benchmarks import peer
from experiments.benchmarks.timing import alternately
from fal_flower.launch.placement import WORKER_ENVIRONMENT
from fal_flower.models.layers import Blueprint
from fal_flower.models.paper import small_cnn
from fal_flower.support.compute import pick_device, reproducibly

_RHO = 8 / 255
_PASSES = 10 * 2 + 3  # each PGD step goes forward and back; the update also needs weight gradients
_MATRIX = 1024


class Case(NamedTuple):
    width: float
    side: int
    batch_size: int
    repeats: int

    def build(self) -> tuple[nn.Module, Batch]:
        with Streams(0).as_global("benchmark"):
            x = torch.rand(self.batch_size, 3, self.side, self.side)
            model = small_cnn(Blueprint((3, self.side, self.side), 10, self.width))
            return model, Batch(x, torch.randint(10, (self.batch_size,)))


CASES = (Case(1, 32, 64, 5), Case(0.125, 32, 64, 41), Case(0.125, 16, 50, 101))


def _job(kind: str, case: Case, device: torch.device) -> Callable[[], object]:
    model, batch = case.build()
    model, x, y = model.to(device), batch.x.to(device), batch.y.to(device)
    if kind == "ours":
        trainer = Trainer(model, Recipe(PGD(_RHO)), Streams(0, device=device), x)
        return partial(trainer.step, Batch(x, y))
    if kind == "peer":
        sgd = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4)
        return partial(peer.step, model, sgd, x, y, _RHO)
    matrix = torch.rand(_MATRIX, _MATRIX, device=device)
    return partial(torch.mm, matrix, matrix)


def _serve(kind: str, case: Case, device: torch.device, pipe: Connection) -> None:
    with reproducibly(threads=1):
        job = _job(kind, case, device)
        while pipe.recv():
            job()
            if device.type == "cuda":
                torch.cuda.synchronize()
            pipe.send(True)


@contextmanager
def _in_process(
    kind: str, case: Case, device: torch.device, environment: Mapping[str, str]
) -> Iterator[Callable[[], object]]:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_serve, args=(kind, case, device, theirs), daemon=True)
    with patch.dict(os.environ, environment):
        process.start()
    theirs.close()

    def call() -> object:
        ours.send(True)
        return ours.recv()

    yield call
    ours.send(False)
    process.join()


def measure(case: Case, device: torch.device) -> str:
    sides = {
        "ours": ("ours", WORKER_ENVIRONMENT),
        "peer": ("peer", {}),
        "tuned": ("peer", WORKER_ENVIRONMENT),
        "matmul": ("matmul", WORKER_ENVIRONMENT),
    }
    with ExitStack() as stack:
        work = {
            name: stack.enter_context(_in_process(kind, case, device, environment))
            for name, (kind, environment) in sides.items()
        }
        alternately(work, 1)
        ours, theirs, tuned, matmul = alternately(work, case.repeats).values()
    model, batch = case.build()
    with FlopCounterMode(display=False) as counter:
        model(batch.x)
    rate = 2 * _MATRIX**3 / matmul
    share = _PASSES * counter.get_total_flops() / rate / ours
    return (
        f"| {case.width:g} | {case.side} x {case.side} | {case.batch_size} | {1000 * ours:.0f} | "
        f"{1000 * theirs:.0f} | {theirs / ours:.2f}x | {tuned / ours:.2f}x | "
        f"{share:.0%} of {rate / 1e9:.0f} GFLOP/s |"
    )


def main(device: str = "auto") -> None:
    print("| Width | Images | Batch | Ours, ms | Peer, ms | Ratio | Tuned peer | Matmul rate |")
    print("|---" * 8 + "|")
    for case in CASES:
        print(measure(case, pick_device(device)), flush=True)


if __name__ == "__main__":
    typer.run(main)

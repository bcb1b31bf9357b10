"""Check the GPU path in under ten minutes, and write one report.

Each part is a process of its own, so one that fails, hangs or lacks Ray costs no other.
"""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer

from fal_flower.runs.manifest import library_versions
from fal_flower.support.compute import device_warnings, usable_gpus

_ROOT = Path(__file__).parent.parent
_CPU_PATIENCE = 3  # times the limits, which are for a GPU
_LINES = 30  # of each part's output


class Part(NamedTuple):
    title: str
    arguments: list[str]
    seconds: float


def parts(device: str) -> list[Part]:
    def tests(*names: str) -> list[str]:
        options = ["-q", "--tb=line", "--disable-warnings", f"--device={device}"]
        return ["-m", "pytest", *(f"tests/gpu/test_{name}.py" for name in names), *options]

    benchmarks = "experiments.benchmarks"
    return [
        Part("The GPU tests", tests("methods"), 110),
        Part("Privacy and certificates", tests("privacy", "certificates"), 70),
        Part("A step beside foolbox", ["-m", f"{benchmarks}.step", "--device", device], 125),
        Part(
            "40 clients on Ray", ["-m", f"{benchmarks}.scaling", "share", "--device", device], 130
        ),
        Part("The same bytes, and a full card", tests("resuming", "limits"), 80),
        Part("The same bytes on Ray", tests("workers"), 70),
    ]


def attempt(part: Part, patience: float) -> tuple[str, str]:
    """Return the verdict, and the end of the output."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *part.arguments]
        job = subprocess.Popen(command, cwd=_ROOT, stdout=output, stderr=output, process_group=0)
        try:
            verdict = "FAILED" if job.wait(patience * part.seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
        output.seek(0)
        return verdict, "\n".join(output.read().splitlines()[-_LINES:])


def _machine(device: str) -> str:
    card = torch.cuda.get_device_name() if device == "cuda" else "No GPU: a rehearsal on the CPU"
    versions = library_versions() | {"cuDNN": torch.backends.cudnn.version()}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{card}; {os.cpu_count()} cores; {platform.system()}; {listed}."


def main(
    out: Path = Path("runs/gpu-check.md"),
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Run on the CPU instead.")] = False,
) -> None:
    if not (rehearse or usable_gpus()):
        cause = " ".join(device_warnings("cuda")) or "torch sees no GPU here"
        raise SystemExit(f"{cause}. To try the check itself on the CPU, give --rehearse")
    device, failed = "cpu" if rehearse else "cuda", False
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", buffering=1, encoding="utf-8") as report:
        report.write(f"# GPU check\n\n{_machine(device)}\n")
        for part in parts(device):
            start = time.monotonic()
            verdict, output = attempt(part, _CPU_PATIENCE if rehearse else 1)
            print(line := f"{part.title}: {verdict} ({time.monotonic() - start:.0f} s)", flush=True)
            report.write(f"\n## {line}\n\n```\n{output}\n```\n")
            failed |= verdict != "passed"
    print(f"The report is {out}")
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)

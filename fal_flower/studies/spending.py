"""The compute that a run had spent on training by each round."""

import math
from pathlib import Path

import pandas as pd

from fal_flower.assembly import plugins
from fal_flower.runs.manifest import Manifest
from fal_flower.runs.tables import clients_table


def teraflops_by_round(folder: Path, manifest: Manifest) -> "pd.Series[float]":
    """A plug-in's cost is known only if its run recorded it, since a report imports none."""
    config, rounds = manifest.config, range(1, manifest.rounds_completed + 1)
    flops = manifest.flops_per_example
    if flops is None and not plugins.imports_code(config):
        from fal_flower.assembly.cost import flops_per_example

        shape, classes = manifest.input.shape, len(manifest.classes)
        flops = flops_per_example(config.model_copy(update={"seed": 0, "out": ""}), shape, classes)
    rows = pd.DataFrame(clients_table(folder).rows_of(rounds), columns=["round", "examples"])
    sizes = pd.to_numeric(rows["examples"], errors="coerce").fillna(0)
    seen = sizes * config.local_epochs
    if config.local_steps:
        batches = ((sizes - 1) / config.batch_size).map(math.ceil).clip(lower=1)
        seen = sizes / batches * config.local_steps
    total = seen.groupby(rows["round"].astype(int)).sum().cumsum()
    return total * (math.nan if flops is None else flops / 1e12)

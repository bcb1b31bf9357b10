"""The compute that a run had spent on training by each round."""

import math
from pathlib import Path

import pandas as pd

from fal_flower import plugins
from fal_flower.config.schema import Config
from fal_flower.config.sites import entries_by_client
from fal_flower.runs.manifest import Manifest
from fal_flower.runs.tables import clients_table


def teraflops_by_round(folder: Path, manifest: Manifest) -> "pd.Series[float]":
    config, rounds = manifest.config, range(1, manifest.rounds_completed + 1)
    columns = ["round", "client", "examples"]
    rows = pd.DataFrame(clients_table(folder).rows_of(rounds), columns=columns)
    sizes = pd.to_numeric(rows["examples"], errors="coerce").fillna(0)
    named = entries_by_client(config, manifest.sites)
    entries = rows["client"].map(lambda client: named.get(int(client), ""))
    flops = pd.Series(0.0, rows.index)
    for entry, own in sizes.groupby(entries):
        keys = config.for_site(str(entry))
        flops[own.index] = _examples_seen(own, keys) * _flops_per_example(keys, manifest)
    return (flops / 1e12).groupby(rows["round"].astype(int)).sum(min_count=1).cumsum()


def _examples_seen(sizes: "pd.Series[float]", config: Config) -> "pd.Series[float]":
    if not config.local_steps:
        return sizes * config.local_epochs
    batches = ((sizes - 1) / config.batch_size).map(math.ceil).clip(lower=1)
    return sizes / batches * config.local_steps


def _flops_per_example(keys: Config, manifest: Manifest) -> float:
    """A report imports no plug-in, and a run records their cost under its own keys alone."""
    config, shape = manifest.config, manifest.input.shape
    if plugins.imports_code(config):
        known = not config.site_sections and manifest.flops_per_example
        return known or math.nan
    from fal_flower.assembly.cost import flops_per_example

    same = {"model": config.network_for(shape), "seed": 0, "out": ""}
    return flops_per_example(keys.model_copy(update=same), shape, len(manifest.classes))

"""Compare `auto` with keys set by hand, and write `results.csv` and the table in docs/auto.md.

Each arm changes one of `auto`'s choices. The arm with the best validation score is the one that a
user would pick, and its test score is the one reported. The same command resumes.
"""

from pathlib import Path
from typing import Any

import pandas as pd
import typer

import fal_flower
from experiments.auto.table import RESULTS, ROBUST, write_table
from experiments.auto.tasks import TASKS, UNSEEN
from fal_flower import auto
from fal_flower.runs.manifest import read_manifest

_COMMON: dict[str, Any] = {"validation-share": 0.2, "eval-every": 10_000}
_COLUMNS = [f"validation_{ROBUST}", f"test_{ROBUST}", "test_balanced_clean_accuracy"]


def arms(keys: dict[str, Any]) -> dict[str, dict[str, Any]]:
    config = auto.configure("auto", keys).config
    changes: dict[str, dict[str, Any]] = {
        "auto": {},
        "lr x 3": {"lr": round(config.lr * 3, 4)},
        "lr / 3": {"lr": round(config.lr / 3, 4)},
        "rounds x 2": {"rounds": 2 * config.rounds, "local-steps": config.local_steps},
    }
    if config.attack == "fast":
        changes["3 attack steps"] = {"attack": "pgd", "attack-steps": 3, "attack-step-size": 0.5}
    else:
        changes["1 attack step"] = {"attack": "fast"}
    if config.model == "shallow-mlp":
        changes |= {"adam": {"optimizer": "adam", "lr": 0.003}, "mlp": {"model": "mlp", "lr": 0.1}}
    return changes


def measure(task: str, out: Path) -> pd.DataFrame:
    keys = (TASKS | UNSEEN)[task] | _COMMON
    changes, rows = arms(keys), []
    for seed in range(3 if "mlp" in changes else 1):  # tables are quick, and small
        for arm, own in changes.items():
            folder = out / task / f"{arm.replace('/', 'over')} {seed}"
            run = fal_flower.run("auto", engine="inline", out=folder, seed=seed, **keys | own)
            scores = run.metrics.iloc[-1][_COLUMNS].round(4).to_dict()
            collapsed = read_manifest(folder).collapsed
            rows.append({"task": task, "arm": arm, "seed": seed, "collapsed": collapsed} | scores)
    return pd.DataFrame(rows)


def main(tasks: list[str] | None = None, out: Path = Path("runs/auto")) -> None:
    by_task = dict(list(pd.read_csv(RESULTS).groupby("task"))) if RESULTS.exists() else {}
    for task in tasks or TASKS | UNSEEN:
        by_task[task] = measure(task, out)
        in_order = (by_task[name] for name in TASKS | UNSEEN if name in by_task)
        pd.concat(in_order).to_csv(RESULTS, index=False)
    write_table()


typer.run(main)

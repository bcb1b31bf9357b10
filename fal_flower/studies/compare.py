"""Means over seeds, paired differences, and verdicts."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from fal_flower.studies.index import Claim

TRAIN, TEST, GAP = "train_robust_accuracy", "test_robust_accuracy", "robust_gap"


class Estimate(NamedTuple):
    """A mean with its 95% t interval, which is NaN for fewer than two values."""

    mean: float
    low: float
    high: float
    seeds: int

    @property
    def verdict(self) -> str:
        """On the claim that the true mean is above zero."""
        return "supported" if self.low > 0 else "contradicted" if self.high < 0 else "inconclusive"


def estimate(values: Iterable[float]) -> Estimate:
    """Leave out NaNs, and estimate the mean.

    >>> [round(figure, 2) for figure in estimate([1, 2, 3])]
    [2.0, -0.48, 4.48, 3]
    """
    known = np.array([value for value in values if not math.isnan(value)])
    mean = float(known.mean()) if len(known) else math.nan
    margin = math.nan
    if len(known) > 1:
        margin = float(stats.t.ppf(0.975, len(known) - 1) * stats.sem(known))
    return Estimate(mean, mean - margin, mean + margin, len(known))


def gap_at(run: pd.DataFrame, level: float) -> float:
    """Interpolate the gap where robust training accuracy first reaches `level`.

    It is NaN if the run never does, or was already past it when first evaluated.
    """
    train, gap = run[TRAIN].to_numpy(), run[GAP].to_numpy()
    if not train[0] <= level <= train.max():
        return math.nan
    after = int(np.argmax(train >= level))
    around = slice(max(0, after - 1), after + 1)
    return float(np.interp(level, train[around], gap[around]))


def summarise(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each arm: means over seeds at the last round, with their 95% margins."""
    last = rows.groupby(["arm", "seed"], sort=False).tail(1)
    wanted = (TRAIN, TEST, GAP, "validation_robust_accuracy", "audited_robust_accuracy")
    table = []
    for arm, runs in last.groupby("arm", sort=False):
        entry: dict[str, Any] = {"study": runs["study"].iloc[0], "arm": arm, "seeds": len(runs)}
        for column in (name for name in wanted if name in last and last[name].notna().any()):
            found = estimate(runs[column])
            entry |= {column: found.mean, f"{column}_margin": found.high - found.mean}
        table.append(entry | {n: runs[n].mean() for n in ("heterogeneity", "elapsed_seconds")})
    return pd.DataFrame(table)


def weigh_claims(rows: pd.DataFrame, claims: Sequence[Claim]) -> pd.DataFrame:
    """Return two rows for each claim, of the `larger` arm minus the `smaller`, paired by seed.

    A harder setting fits less in the same rounds, and so shows a smaller gap. The second row
    therefore compares at the highest robust training accuracy that both runs of a pair reach.
    """
    runs = dict(iter(rows.groupby(["arm", "seed"], sort=False)))
    table = []
    for claim in claims:
        changes: dict[str, list[tuple[float, float]]] = {"rounds": [], "training accuracy": []}
        for seed in rows["seed"].unique():
            a, b = runs.get((claim.larger, seed)), runs.get((claim.smaller, seed))
            if a is None or b is None:
                continue
            if shared := set(a["round"]) & set(b["round"]):
                ends = [run[run["round"] == max(shared)].iloc[0] for run in (a, b)]
                changes["rounds"].append(
                    (ends[0][GAP] - ends[1][GAP], ends[0][TEST] - ends[1][TEST])
                )
            level = min(a[TRAIN].max(), b[TRAIN].max())
            wider = gap_at(a, level) - gap_at(b, level)
            changes["training accuracy"].append((wider, -wider))
        for basis, pairs in changes.items():
            gap, test = (estimate(pair[part] for pair in pairs) for part in (0, 1))
            table.append(
                {
                    "study": rows["study"].iloc[0],
                    "claim": claim.text,
                    "larger": claim.larger,
                    "smaller": claim.smaller,
                    "at_equal": basis,
                    "seeds": gap.seeds,
                    "gap_difference": gap.mean,
                    "low": gap.low,
                    "high": gap.high,
                    "test_robust_accuracy_difference": test.mean,
                    "verdict": gap.verdict,
                }
            )
    return pd.DataFrame(table)

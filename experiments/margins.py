"""Score a finished search under the audit's targeted attacks, on validation and training images.

PGD-10 overstates some models more than others, so it can rank them wrongly. The training images
are scored in two groups: those of a class that is rare at their client, and the others.
"""

from pathlib import Path

import pandas as pd
import torch
import typer
from joblib import Parallel, delayed

from clients.examples import Batch, Examples
from experiments.tables import margins_file, study_of
from fal_flower.assembly.client import to_examples
from fal_flower.audit.attacks.pgd_variants import targeted
from fal_flower.audit.attacks.search import search_of
from fal_flower.audit.examine import Effort, targeting
from fal_flower.audit.held_out import gather, own_shards
from fal_flower.audit.subject import Subject
from fal_flower.data.splitting import take_validation
from fal_flower.runs.loading import load_model
from fal_flower.runs.manifest import Manifest, read_manifest
from fal_flower.support.events import unseen

_RARE = 0.2  # of the client's largest class
_EACH = 200  # training images of a group, at most, from each client


def training_groups(manifest: Manifest) -> dict[str, Examples]:
    """Leave out a group that has no image, as the rare one where there is no skew."""
    parts: dict[str, list[Batch]] = {"common": [], "rare": []}
    rng = torch.Generator().manual_seed(manifest.config.seed)
    for client, shard in own_shards(manifest, None, None)[0].items():
        own = to_examples(take_validation(shard, manifest.config, client)[0], manifest)
        x, y = own[torch.randperm(len(own), generator=rng)]
        counts = y.bincount()
        rare = counts[y] < _RARE * counts.max()
        for group, rows in (("common", ~rare), ("rare", rare)):
            if rows.any():
                parts[group].append(Batch(x[rows][:_EACH], y[rows][:_EACH]))
    return {
        group: Examples(*map(torch.cat, zip(*found, strict=True)))
        for group, found in parts.items()
        if found
    }


def scores(run: Path) -> dict[str, float]:
    manifest = read_manifest(run)
    config, classes = manifest.config, len(manifest.classes)
    validation = to_examples(gather(manifest, None, "validation").examples, manifest)

    def robust_share(examples: Examples) -> float:
        subject = Subject(
            model=load_model(run),
            examples=examples,
            classes=manifest.classes,
            rho=config.radius,
            norm=config.norm,
            movable=manifest.input.movable,
            seed=config.seed,
        )
        with targeting(subject, Effort(threads=1), unseen) as (target, streams, _):
            search = search_of(target, target.predict() == target.examples[:].y, streams, "margins")
            return search.run(targeted(classes), config.radius).accuracy

    groups = {"validation": validation} | training_groups(manifest)
    return {group: robust_share(examples) for group, examples in groups.items()}


def main(study: str, sweeps: Path = Path("runs/studies"), jobs: int = 1) -> None:
    runs = [(arm.name, run) for arm in study_of(study).index.arms for run in arm.runs]
    found = Parallel(jobs)(delayed(scores)(sweeps / run) for _, run in runs)
    table = pd.DataFrame(found, index=pd.Index([arm for arm, _ in runs], name="arm"))
    table.round(4).to_csv(margins_file(study))
    print(table)


if __name__ == "__main__":
    typer.run(main)

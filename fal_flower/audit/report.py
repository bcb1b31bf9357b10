"""Audit a run folder, and write `audit.json` with its figures."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from clients.streams import Streams
from fal_flower.assembly.client import to_examples
from fal_flower.audit import evidence, pictures
from fal_flower.audit.search import Search
from fal_flower.audit.verdict import by_group, judge, share, unannounced
from fal_flower.data.inputs import Input
from fal_flower.runs.checkpoint import WEIGHT_FILES
from fal_flower.runs.loading import load_model
from fal_flower.runs.manifest import AUDIT, read_manifest
from fal_flower.support.compute import pick_device, reproducibly
from fal_flower.support.errors import InputError
from fal_flower.support.files import replace_json

CURVE, EXAMPLES = "audit-radius.png", "audit-examples.png"

_PAIRS = 8


@dataclass(frozen=True, kw_only=True)
class Options:
    full: bool = False
    data: str | None = None
    weights: str = "latest"
    split: str = "test"
    examples: int = 0
    restarts: int = 3
    device: str = "auto"
    trust: bool = False


def audit_run(
    folder: Path, out: Path, options: Options, announce: Callable[[str], object] = unannounced
) -> dict[str, Any]:
    manifest = read_manifest(folder)
    config, device = manifest.config, pick_device(options.device)
    rho, norm = config.radius, config.norm
    if not rho:
        raise InputError("this run has rho=0, so there is no radius to audit it at")
    model = load_model(folder, weights=options.weights, trust=options.trust)
    digest = hashlib.sha256((folder / WEIGHT_FILES[options.weights]).read_bytes()).hexdigest()
    images, clients = evidence.gather(manifest, options.data, options.split, options.examples)
    out.mkdir(parents=True, exist_ok=True)
    streams = Streams(config.seed, device=device)
    with reproducibly(torch.get_num_threads()), streams.as_global("audit"):
        verdict = judge(
            model.to(device).requires_grad_(False),
            to_examples(images, manifest).to(device),
            rho=rho,
            norm=norm,
            classes=len(manifest.classes),
            streams=streams,
            movable=manifest.input.movable,
            restarts=options.restarts,
            full=options.full,
            announce=announce,
        )
    robust = verdict.search.robust.cpu().numpy()
    classes = by_group(robust, images.indices(manifest.labels), "class", manifest.classes)
    sites = [] if clients is None else by_group(robust, clients, "client", range(config.clients))
    sites = [entry | {"site": manifest.sites[entry["client"]]} for entry in sites]
    accuracy = itemgetter("robust_accuracy")
    report = {
        "clean_accuracy": verdict.curve[0],
        **share(robust),
        "warnings": verdict.probes.warnings(),
        "rho": rho,
        "norm": norm,
        "attacks": verdict.attacks,
        "restarts": options.restarts,
        "worst_client": min(sites, key=accuracy, default=None),
        "worst_class": min(classes, key=accuracy),
        "weights": options.weights,
        "weights_sha256": digest,
        "round": manifest.best_round if options.weights == "best" else manifest.rounds_completed,
        "data": options.data or config.dataset,
        "split": options.split,
        "by_radius": [{"rho": r, "robust_accuracy": a} for r, a in verdict.curve.items()],
        "by_client": sites,
        "by_class": classes,
        "masking_probes": verdict.probes._asdict(),
    }
    pictures.draw_curve(out / CURVE, verdict.curve, rho, norm)
    if manifest.input.columns:
        pictures.draw_changes(out / EXAMPLES, _changes(verdict.search, manifest.input), rho, norm)
    else:
        pictures.draw_examples(
            out / EXAMPLES, _pairs(verdict.search, manifest.class_names), rho, norm
        )
    replace_json(out / AUDIT, report)
    return report


def _changes(search: Search, table: Input) -> dict[str, float]:
    """Return how far the attack moved each column, on average over the broken rows kept."""
    if not search.found:
        return {}
    clean = search.examples[torch.tensor(list(search.found))].x
    moved = (torch.stack(list(search.found.values())) - clean).mean(0).tolist()
    return {column.name: moved[place] for place, column in table.places() if table.moves(column)}


@torch.no_grad()
def _pairs(search: Search, labels: list[str]) -> list[pictures.Pair]:
    """Pick broken examples evenly from those kept."""
    rows, pairs = sorted(search.found), []
    for row in rows[:: max(1, len(rows) // _PAIRS)][:_PAIRS]:
        (clean,), (label,) = search.examples[row : row + 1]
        attacked = search.found[row]
        mistake = int(search.model(attacked[None]).argmax())
        images = clean.cpu().numpy(), attacked.cpu().numpy()
        pairs.append(pictures.Pair(*images, labels[int(label)], labels[mistake]))
    return pairs

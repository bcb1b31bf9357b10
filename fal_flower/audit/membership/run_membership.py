"""Audit a run folder for membership, and write `membership.json` with its figure."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, Field

from clients.seeds import stream
from fal_flower.assembly.client import to_examples
from fal_flower.audit import held_out
from fal_flower.audit.examine import targeting
from fal_flower.audit.membership.confidence import LeastConfidence
from fal_flower.audit.membership.figure import draw_roc
from fal_flower.audit.membership.pairs import matched, sampled
from fal_flower.audit.membership.statistics import PAIRS_FOR_LOW_RATE, Leakage, leakage
from fal_flower.audit.run_audit import Options, audited_model, run_threat, variant_name
from fal_flower.data.examples import Splits, joined
from fal_flower.runs.loading import client_of
from fal_flower.runs.manifest import OTHER_AUDITS, Manifest, read_manifest
from fal_flower.runs.stores import run_folder
from fal_flower.support.errors import InputError
from fal_flower.support.events import Show, unseen
from fal_flower.support.files import check_writable, replace_json, updating_folder
from fal_flower.support.wording import radius_text

MEMBERSHIP, ROC = "membership.json", "membership-roc.png"

_WEAK = "A threshold on the confidence is a weak attack, so a low figure does not prove privacy."


class Membership(BaseModel):
    """It holds no example's score, and so no threshold, which is one."""

    clean: Leakage
    attacked: Leakage | None
    members: int
    non_members: int
    caveat: str = _WEAK
    warnings: list[str]
    rho: float
    norm: str
    restarts: int = Field(repr=False)
    variant: str = Field(repr=False)
    weights: str = Field(repr=False)
    weights_sha256: str = Field(repr=False)
    round: int | None = Field(repr=False)
    data: str = Field(repr=False)
    site: str | None = Field(repr=False)


def audit_membership(
    folder: Path, out: Path | None, options: Options, show: Show = unseen
) -> tuple[Membership, Path]:
    """Return the figures, and the folder that they were written to."""
    _check(options)
    manifest = read_manifest(folder := run_folder(folder))
    config, client = manifest.config, client_of(manifest, options.site)
    rho, norm = run_threat(manifest, options, needed=False)
    model, digest = audited_model(folder, options)
    shards, whole = _own_shards(manifest, options.data, client)
    pairs = matched(shards, config)
    examples = sampled(pairs, options.examples, config.seed)
    tests = joined({f"site {each}": shard.test for each, shard in shards.items() if shard.test})
    sample = len(examples) if len(examples) < len(pairs) else 0
    variant = variant_name(
        manifest, options, rho, norm, held_out.HeldOut(tests, None, whole), sample
    )
    place = out or (folder / OTHER_AUDITS / variant if variant else folder)
    check_writable(place)
    with targeting(
        model,
        to_examples(examples, manifest),
        len(manifest.classes),
        norm=norm,
        movable=manifest.input.movable,
        seed=config.seed,
        effort=options,
        show=show,
    ) as (target, streams, doubts):
        confidence = LeastConfidence(target, streams.generator("membership"))
        curves = {"Clean": confidence.scores}
        if rho:
            confidence.lower(rho, options.restarts)
            curves[f"Attacked at {radius_text(rho, norm)}"] = confidence.scores
    clean, *attacked = (leakage(each, stream(config.seed, "ties")) for each in curves.values())
    count = len(examples) // 2
    record = Membership(
        clean=clean,
        attacked=attacked[0] if attacked else None,
        members=count,
        non_members=count,
        warnings=[*_warnings(folder, count), *doubts],
        rho=rho,
        norm=norm,
        restarts=options.restarts,
        variant=variant,
        weights=options.weights,
        weights_sha256=digest,
        round=manifest.best_round if options.weights == "best" else manifest.rounds_completed,
        data=options.data or config.dataset,
        site=None if client is None else manifest.sites[client],
    )
    with updating_folder(place) as scratch:
        draw_roc(scratch / ROC, curves)
        replace_json(scratch / MEMBERSHIP, record.model_dump())
    return record, place


def _check(options: Options) -> None:
    if options.level != "default":
        raise InputError(
            f"a membership audit has one attack, so leave out --{options.level}; --examples and "
            f"--restarts set its cost"
        )
    if options.split != "test":
        raise InputError(
            "a membership audit compares training and test examples; leave out --split"
        )
    if 0 < options.examples < 4:
        raise InputError(f"a membership audit needs 4 examples or more, not {options.examples}")


def _own_shards(
    manifest: Manifest, data: str | None, client: int | None
) -> tuple[dict[int, Splits], bool]:
    name = data or manifest.config.dataset
    shards, whole = held_out.own_shards(
        manifest, data if manifest.own_site is None else name, client
    )
    if not shards:
        held_out.read_other(manifest, name)  # data that cannot be read has its own cause
        raise InputError(
            f"{name} does not match this run's data fingerprints, so nothing says which examples "
            f"were trained on. A membership audit needs the run's data, or one site's, "
            f"unchanged: give it as --data PATH"
        )
    if client is not None and client not in shards:
        raise InputError(
            f"{name} is the data of site {manifest.sites[min(shards)]}, not of site "
            f"{manifest.sites[client]}; give --site and --data for the same site"
        )
    return shards, whole


def _warnings(folder: Path, pairs: int) -> Iterator[str]:
    if pairs < PAIRS_FOR_LOW_RATE:
        yield (
            f"There are too few examples to measure 1% false positives: that takes "
            f"{PAIRS_FOR_LOW_RATE} members and as many non-members, and this audit has {pairs}"
        )
    if (manifest := read_manifest(folder)).privacy or manifest.config.private:
        yield (
            "These figures are computed from the training data without noise. The run's privacy "
            "guarantee does not cover them, so sharing them reveals more than its ε allows for"
        )

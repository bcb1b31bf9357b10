"""From a study file to its arms and their configs."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fal_flower import auto
from fal_flower.auto.choosing import choose
from fal_flower.config import parse
from fal_flower.config.identity import run_path
from fal_flower.config.schema import Config
from fal_flower.config.unused_keys import unused_key_warnings
from fal_flower.config.values import match, suggestion
from fal_flower.runs.resuming import as_begun
from fal_flower.runs.tables import ATTACKER_WEIGHT, metric_columns
from fal_flower.studies.columns import COMPUTE, OF_AUDIT, OF_CERTIFICATE, OF_LAST_ROUND
from fal_flower.studies.index import Arm, Claim, Index
from fal_flower.support.errors import InputError
from fal_flower.support.wording import joined

MAX_RUNS = 10_000

_Values = Annotated[list[Any], Field(min_length=1)]


class _StudyFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: str = ""
    base: str | None = None
    seeds: Annotated[list[int], Field(min_length=1)] = [0]
    audit: bool = False
    certify: bool = False
    keys: dict[str, Any] = {}
    grid: dict[str, _Values] = {}
    vary: dict[str, _Values] = {}
    arms: dict[str, dict[str, Any]] = {}
    claims: list[Claim] = []


@dataclass(frozen=True)
class Study:
    name: str
    index: Index
    configs: dict[str, Config]
    """By run folder, so a config that two arms share is there once. Seed by seed."""
    audit: bool
    warnings: list[str]
    certify: bool = False
    choices: Sequence[str] = ()
    """What `auto` chose for all the arms, and why."""


def plan_study(
    path: Path,
    overrides: Mapping[str, Any],
    out: Path,
    entries: Mapping[str, Any] | None = None,
    finish: Callable[[Config], Config] = lambda config: config,
) -> Study:
    """Check every config. `overrides` lie over the study's `[keys]`, and under its arms.

    `entries` stand for the file's content, and `finish` has the last word on each config.
    """
    study = _checked(parse.read_toml(path) if entries is None else entries, path)
    arms = list(_arms(study))
    base = study.base
    if base and not match(base, parse.PRESET_NAMES):
        base = str(path.parent / Path(base).expanduser())
    common = parse.canonical(study.keys) | parse.canonical(overrides)
    given = dict.fromkeys([*common, *(key for _, keys in arms for key in keys)])
    if taken := {"seed", "out"} & given.keys():
        raise InputError(f"a study sets {taken.pop()} itself, from its seeds list and --out")
    chosen = None
    if any(auto.applies(base, common | keys) for _, keys in arms):
        chosen, base = choose(common | {"seed": study.seeds[0]}, [keys for _, keys in arms]), None
    configs: dict[str, Config] = {}
    for seed, (arm, keys) in itertools.product(dict.fromkeys(study.seeds), arms):
        own = common | keys | {"seed": seed}
        try:
            config = finish(parse.load(base, chosen.under(own) if chosen else own))
        except InputError as error:
            raise InputError(f"arm {arm.name}: {error}") from None
        folder = run_folder(config)
        config = as_begun(config, out / folder).model_copy(update={"out": str(out / folder)})
        if (other := configs.setdefault(folder, config).dataset) != config.dataset:
            raise InputError(f"{other} and {config.dataset} have the same name; rename one")
        arm.runs.append(folder)
    names = [arm.name for arm, _ in arms]
    if len(set(names)) < len(names):
        raise InputError(f"{path} lists {max(names, key=names.count)} twice")
    for name in (name for claim in study.claims for name in (claim.larger, claim.smaller)):
        if name not in names:
            hint = suggestion(name, names) or f"; the arms are {joined(names, separator='; ')}"
            raise InputError(f"a claim names {name!r}, which is no arm{hint}")
    for claim in study.claims:
        _check_column(claim, list(configs.values()), study)
    index = Index(title=study.title or path.stem, arms=[a for a, _ in arms], claims=study.claims)
    warnings = unused_key_warnings(given, *configs.values())
    choices = chosen.lines if chosen else []
    return Study(path.stem, index, configs, study.audit, warnings, study.certify, choices)


def run_folder(config: Config) -> str:
    """Return where a run lies within its study's folder."""
    return f"{run_path(config.model_copy(update={'out': ''}), Path())}-r{config.rounds}"


def _check_column(claim: Claim, configs: list[Config], study: _StudyFile) -> None:
    known = {name for config in configs for name in metric_columns(config)} - {"round"}
    known |= {*OF_LAST_ROUND, COMPUTE, "heterogeneity"}
    known |= {ATTACKER_WEIGHT for config in configs if config.attackers}
    if claim.column not in known:
        hint = suggestion(claim.column, known) or f"; they are {', '.join(sorted(known))}"
        raise InputError(
            f"a claim is about {claim.column}, which is no column of the results{hint}"
        )
    for columns, entry in ((OF_AUDIT, "audit"), (OF_CERTIFICATE, "certify")):
        if claim.column in columns and not getattr(study, entry):
            raise InputError(f"a claim is about {claim.column}, so the study needs {entry} = true")


def _checked(entries: Mapping[str, Any], path: Path) -> _StudyFile:
    try:
        study = _StudyFile.model_validate(entries)
    except ValidationError as error:
        detail = error.errors()[0]
        place = ".".join(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1:
            hint = suggestion(place, _StudyFile.model_fields) or "; a run's keys go under [keys]"
            raise InputError(f"{path}: unknown entry {place}{hint}") from None
        if detail["type"] == "extra_forbidden":
            entry = str(detail["loc"][-1])
            hint = suggestion(entry, Claim.model_fields)
            raise InputError(f"{path}: a claim has no entry {entry}{hint}") from None
        raise InputError(f"{path}: {place}: {detail['msg']}") from None
    variants = max(1, sum(map(len, study.vary.values())) + len(study.arms))
    if (runs := math.prod(map(len, study.grid.values())) * variants * len(study.seeds)) > MAX_RUNS:
        raise InputError(f"{path} asks for {runs:,} runs, and the limit is {MAX_RUNS:,}")
    return study


def _arms(study: _StudyFile) -> Iterator[tuple[Arm, dict[str, Any]]]:
    """Cross the grid with each one-factor change and each named arm."""
    variants: list[tuple[str, str, dict[str, Any]]] = [
        (key, _spelled({key: value}), {key: value})
        for key, values in parse.canonical(study.vary).items()
        for value in values
    ]
    variants += [("", name, parse.canonical(keys)) for name, keys in study.arms.items()]
    grid = parse.canonical(study.grid)
    for factor, level, keys in variants or [("", "", {})]:
        if both := grid.keys() & keys.keys():
            raise InputError(f"{both.pop()} is set by both the grid and {level}")
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            name = f"{level} {_spelled(point)}".strip() or "base"
            yield Arm(name=name, factor=factor, level=level, series=_spelled(point)), point | keys


def _spelled(keys: Mapping[str, Any]) -> str:
    return " ".join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in keys.items()
    )

"""Check, estimate and run a study."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from fal_flower.config.identity import digest
from fal_flower.config.schema import Config
from fal_flower.data import sources
from fal_flower.data.labelled import Source
from fal_flower.data.shards import make_shards
from fal_flower.launch.estimate import START_SECONDS, estimate_seconds
from fal_flower.launch.placement import Placement
from fal_flower.launch.supervisor import Supervisor
from fal_flower.runs.resuming import check_resumable
from fal_flower.studies.collect import read_audit
from fal_flower.studies.index import SUFFIX
from fal_flower.studies.plan import Study
from fal_flower.support.errors import InputError, RunError, cause
from fal_flower.support.events import Emit, Event


def check_study(study: Study, placement: Placement) -> float:
    """Try every run's data, split, model and folder. Return the seconds of training left."""
    read: dict[tuple[object, ...], Source] = {}
    estimates: dict[tuple[str, int, str], float] = {}
    total = START_SECONDS[placement.engine]
    for folder, config in study.configs.items():
        try:
            known = check_resumable(Path(config.out), config)
            if known and known.status == "finished":
                continue
            if (data := tuple(config.flat()[key] for key in sources.READING_KEYS)) not in read:
                read = {data: sources.read(config.dataset, config)}
            shards = make_shards(config, read[data])
            setting = config.dataset, config.rounds, digest(config.model_copy(update={"seed": 0}))
            if setting not in estimates:
                estimates[setting] = estimate_seconds(config, shards, placement)
        except InputError as error:
            raise InputError(f"arm {_arm_of(study, folder)}: {error}") from None
        total += estimates[setting] * (1 - (known.rounds_completed if known else 0) / config.rounds)
    return total


def run_study(
    study: Study, out: Path, placement: Placement, watch: Callable[[], AbstractContextManager[Emit]]
) -> dict[str, str]:
    """Run all that is left, carrying on past failures. Return those, by arm and seed."""
    index, path, failures = study.index.model_copy(deep=True), out / (study.name + SUFFIX), {}
    out.mkdir(parents=True, exist_ok=True)
    index.write(path)
    with Supervisor(list(study.configs.values()), placement) as supervisor:
        for number, (folder, config) in enumerate(study.configs.items()):
            name = f"{_arm_of(study, folder)}, seed {config.seed}"
            with watch() as emit:
                emit(Event("note", f"[{number + 1}/{len(study.configs)}] {name}"))
                try:
                    supervisor.run(number, emit)
                    if study.audit:
                        _audit(config, emit)
                except (InputError, RunError) as error:
                    failures[name] = index.failures[folder] = cause(error)
                    emit(Event("warning", failures[name]))
                    index.write(path)
    return failures


def _audit(config: Config, emit: Emit) -> None:
    from fal_flower.audit.report import Options, audit_run

    folder = Path(config.out)
    if read_audit(folder) is None:
        emit(Event("note", "Auditing"))
        audit_run(folder, folder, Options(trust=True))


def _arm_of(study: Study, folder: str) -> str:
    return next(arm.name for arm in study.index.arms if folder in arm.runs)

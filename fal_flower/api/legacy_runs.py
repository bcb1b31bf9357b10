"""Find the runs that version 0.1.0 made from objects, which know them by a weaker hash."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fal_flower.config.identity import run_path
from fal_flower.config.schema import Config
from fal_flower.config.values import PLUGIN_KEYS
from fal_flower.runs.manifest import MANIFEST, read_manifest
from fal_flower.runs.resuming import check_resumable
from fal_flower.support.progress import warn

if TYPE_CHECKING:
    from fal_flower.studies.plan import Study

_WARNING = (
    "Resuming what fal-flower 0.1.0 began from Python objects. Its hash misses some changes, such "
    "as those to a tuple, a Series or an object with slots. If an object has changed since, choose "
    "another out"
)


def continuing_run(config: Config, held: dict[str, Any]) -> Config:
    """Return the config as its older run knows it, if there is one. `held` gains those names."""
    found = _as_begun(config, _legacy_references(held), lambda each: run_path(each, Path.cwd()))
    if found != config:
        check_resumable(run_path(found, Path.cwd()), found)  # a refusal needs no warning
        warn([_WARNING])
    return found


def continuing_study(study: "Study", out: Path, held: dict[str, Any]) -> "Study":
    """Do the same for each run of a study. Those that are yet to begin get today's hash."""
    from fal_flower.studies.plan import run_folder

    legacy = _legacy_references(held)
    configs, folders = {}, {}
    for folder, planned in study.configs.items():
        config = _as_begun(planned, legacy, lambda each: out / run_folder(each))
        folders[folder] = run_folder(config)
        configs[folders[folder]] = config.model_copy(update={"out": str(out / folders[folder])})
    if configs != study.configs:
        warn([_WARNING])
    arms = [a.model_copy(update={"runs": [folders[r] for r in a.runs]}) for a in study.index.arms]
    return replace(study, configs=configs, index=study.index.model_copy(update={"arms": arms}))


def _legacy_references(held: dict[str, Any]) -> dict[str, str]:
    """Map each reference to its older form, and hold the object under that too.

    Objects that shared one have none, since nothing says which of them a run was made from.
    """
    found = {}
    for reference, value in held.items():
        from fal_flower.support.legacy_hashing import legacy_hash

        with suppress(Exception):  # then version 0.1.0 failed too, and made no run
            found[reference] = f"{reference.rpartition('_')[0]}_{legacy_hash(value)}"
    forms = list(found.values())
    found = {new: old for new, old in found.items() if forms.count(old) == 1}
    held.update({old: held[new] for new, old in found.items()})
    return found


def _as_begun(
    config: Config, legacy: Mapping[str, str], folder_of: Callable[[Config], Path]
) -> Config:
    given = {key: getattr(config, key) for key in (*PLUGIN_KEYS, "dataset")}
    if not (older := {key: legacy[value] for key, value in given.items() if value in legacy}):
        return config
    for folder in (folder_of(config), folder_of(config.model_copy(update=older))):
        with suppress(OSError):  # the run itself explains a folder that it cannot use
            if (folder / MANIFEST).exists():
                keys = read_manifest(folder).keys
                return config.model_copy(
                    update={k: v for k, v in older.items() if keys.get(k) == v}
                )
    return config

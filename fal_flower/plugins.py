"""Parts from a user's own code, named `package.module:name`."""

import importlib
import importlib.util
import json
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fal_flower.config.schema import Config
from fal_flower.config.values import PLUGIN_KEYS
from fal_flower.errors import InputError
from fal_flower.siblings import SIBLINGS


def references(config: Config) -> dict[str, str]:
    return {key: value for key in PLUGIN_KEYS if ":" in (value := getattr(config, key))}


def search_in(folders: Iterable[str]) -> None:
    """Look for plug-ins in `folders` too, but last, so that they shadow nothing."""
    sys.path += [folder for folder in folders if folder not in sys.path]
    importlib.invalidate_caches()


def make(config: Config, key: str, *arguments: Any) -> Any:
    """Call the factory that `key` names with `arguments` and its section of `plugin-options`."""
    reference = getattr(config, key)
    module, name = reference.split(":")
    _check_name(key, reference)
    try:
        factory = getattr(importlib.import_module(module), name)
        return factory(*arguments, **json.loads(config.plugin_options).get(key, {}))
    except Exception as error:  # a user's code can fail in any way
        raise InputError(f"{key}={reference} failed: {type(error).__name__}: {error}") from error


def copy_sources(config: Config, folder: Path) -> None:
    """Copy each plug-in's top-level module or package, unless it is an installed library."""
    installed = [Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib")]
    for key, reference in references(config).items():
        spec = importlib.util.find_spec(_check_name(key, reference))
        if spec is None:
            raise InputError(f"{key}={reference}: cannot find that module")
        for source in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            if not any(map(source.is_relative_to, installed)):
                copy_code(source, folder)


def copy_code(source: Path, folder: Path) -> None:
    """Copy a module or a package, leaving out any data that lies in it."""
    files = source.rglob("*") if source.is_dir() else [source]
    for file in [file for file in files if file.suffix in (".py", ".toml", ".json", ".yaml")]:
        target = folder / file.relative_to(source.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def _check_name(key: str, reference: str) -> str:
    top = reference.split(":")[0].split(".")[0]
    if top in SIBLINGS:
        raise InputError(f"{key}={reference}: the name {top} is fal-flower's own; rename your file")
    return top

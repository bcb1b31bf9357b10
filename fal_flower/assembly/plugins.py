"""Parts from a user's own code, named `package.module:name`."""

import importlib
import importlib.util
import shutil
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fal_flower.config.schema import Config
from fal_flower.config.values import PLUGIN_KEYS
from fal_flower.support.errors import InputError, RunError
from fal_flower.support.siblings import SIBLINGS

_KINDS = dict.fromkeys(PLUGIN_KEYS, "a function") | {
    "model": "an nn.Module",
    "objective": "an object with inner and outer",
    "optimizer": "a torch.optim.Optimizer",
    "correction": "a fal_flower.Correction",
}


def references(config: Config) -> dict[str, str]:
    return {key: value for key in PLUGIN_KEYS if ":" in (value := getattr(config, key))}


def search_in(folders: Iterable[str]) -> None:
    """Look for plug-ins in `folders` too, but last, so that they shadow nothing."""
    sys.path += [folder for folder in folders if folder not in sys.path]
    importlib.invalidate_caches()


def make(config: Config, key: str, *arguments: Any, kind: Any) -> Any:
    """Call the factory that `key` names with `arguments` and its section of `plugin-options`."""
    reference = getattr(config, key)
    module, name = reference.split(":")
    _check_name(key, reference)
    try:
        factory = getattr(importlib.import_module(module), name)
        part = factory(*arguments, **config.plugin_sections.get(key, {}))
    except (Exception, SystemExit) as error:  # a user's code can fail in any way
        raise InputError(f"{key}={reference} failed: {_told(error)}") from error
    if not isinstance(part, kind):
        raise InputError(f"{key}={reference} returned {type(part).__name__}, not {_KINDS[key]}")
    return part


def blamed(config: Config, error: BaseException) -> str:
    """Describe an error, with the plug-in in whose code it arose, if it did."""
    culprits = _culprits(config, error)
    return _told(error) + (f" (in {' or '.join(culprits)})" if culprits else "")


@contextmanager
def blaming(config: Config) -> Iterator[None]:
    """Turn a plug-in's exception, or its call of `sys.exit`, into a failed run."""
    try:
        yield
    except (InputError, RunError):
        raise
    except (Exception, SystemExit) as error:
        if not _culprits(config, error):
            raise
        trace = "".join(traceback.format_exception(error))
        raise RunError(f"{blamed(config, error)}\n{trace}") from error


def _culprits(config: Config, error: BaseException) -> list[str]:
    """Return the innermost plug-in of the traceback, or all that share its module if unsure."""
    named = {f"{key}={value}": value.split(":") for key, value in references(config).items()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    found: list[str] = []
    for frame in reversed(frames):
        package, function = f"{frame.f_globals.get('__name__')}.", f"{frame.f_code.co_qualname}."
        near = [text for text, (module, _) in named.items() if package.startswith(f"{module}.")]
        if exact := [text for text in near if function.startswith(f"{named[text][1]}.")]:
            return exact
        found = found or near
    return found


def _told(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r})"
    return f"{type(error).__name__}: {error}"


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

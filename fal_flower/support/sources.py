"""Which code is the user's own, and a hash of it."""

import ast
import csv
import hashlib
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from fal_flower.support.siblings import SIBLINGS

_LIBRARIES = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]


@cache
def is_installed(path: str | Path) -> bool:
    """Whether a file or a package is in Python's own folders, or an installer put it elsewhere.

    An installer lists what it wrote in a `RECORD` beside it, as `pip install --target` does for a
    folder on `PYTHONPATH`. That of an editable install lists none of the user's sources.
    """
    path = Path(path)
    return _in_pythons_folders(path) or any(
        path.relative_to(folder) in _recorded(record)
        for folder in path.parents
        for record in folder.glob("*.dist-info/RECORD")
    )


def _in_pythons_folders(path: Path) -> bool:
    return any(map(path.is_relative_to, _LIBRARIES))


@cache
def _recorded(record: Path) -> set[Path]:
    """Return the files that it lists, and their folders. One that cannot be read lists none."""
    with suppress(OSError, ValueError, csv.Error):
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        files = {Path(row[0]) for row in rows if row}
        return files | {folder for file in files for folder in file.parents}
    return set()


def is_own(module: str | None) -> bool:
    """Whether an imported module is a script, a notebook or other code that its user edits."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return bool(file and not is_installed(file) and not _is_ours(module or ""))


def is_library(module: str | None) -> bool:
    """Whether it is an imported module that is not the user's own. Code from `exec` has none."""
    return module in sys.modules and not is_own(module)


def has_own_source(module: str) -> bool:
    """As `is_own`, for a module that need not have been imported."""
    spec = None if _is_ours(module) else _find(module)
    return bool(spec and spec.has_location and not is_installed(str(spec.origin)))


def source_hash(module: str) -> str:
    """Cover the module's file, and those of the user's own that it imports. Nothing is run."""
    return _hash_without(is_installed, module)


def broad_source_hash(module: str) -> str:
    """Cover the libraries on `PYTHONPATH` too, as the hashes in run folders before 0.3.0 do."""
    return _hash_without(_in_pythons_folders, module)


def _hash_without(is_left_out: Callable[[Path], bool], module: str) -> str:
    sources: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name in sources or _is_ours(name) or not (spec := _find(name)) or not spec.has_location:
            continue
        path = Path(str(spec.origin))
        if name == module or not is_left_out(path):
            sources[name] = path.read_bytes().replace(b"\r\n", b"\n")
            waiting += [spec.parent or name, *_imports(sources[name], spec.parent)]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("fal_flower", *SIBLINGS)


def _find(name: str) -> ModuleSpec | None:
    """Unlike `find_spec`, this imports no parent package."""
    with suppress(ImportError, ValueError, KeyError):
        top, *parts = name.split(".")
        spec = find_spec(top)
        for part in parts:
            if spec is None or spec.submodule_search_locations is None:
                return None
            spec = PathFinder.find_spec(f"{spec.name}.{part}", spec.submodule_search_locations)
        return spec
    return None


def _imports(source: bytes, package: str | None) -> Iterator[str]:
    with suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)

"""Find our own `clients` and `strategies`, whose generic names a user's files can shadow."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIBLINGS = ("clients", "strategies")


def pin() -> None:
    """Import ours from beside this package, whatever `sys.path` says. For our own processes."""
    for name in SIBLINGS:
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, _ours(name))
            assert spec is not None
            assert spec.loader is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


def check() -> None:
    """Name a clash. In a user's process, their module is theirs to keep."""
    for name in SIBLINGS:
        spec = importlib.util.find_spec(name)
        if spec is None or (spec.origin and Path(spec.origin).resolve() == _ours(name)):
            continue
        found = spec.origin or next(iter(spec.submodule_search_locations or ()), name)
        raise ImportError(
            f"{found} hides fal-flower's own package {name!r}. Rename it, or use the "
            f"`fal-flower` command, which is not affected.",
            name=name,
        )


def _ours(name: str) -> Path:
    return ROOT / name / "__init__.py"

"""Compile kernels, with a cache whose faults cost a compilation and no more."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, ParamSpec

import numba
from filelock import FileLock

_Arguments = ParamSpec("_Arguments")


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


_VERSION = _digest(Path(__file__).parent.glob("*.py"))[:8]


def kernel(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Compile at the first call, for the types of its arguments. Other types are then refused."""
    # Numba would notice an edit to the kernel's own file alone. Its cache goes by this name.
    function.__qualname__ = f"{function.__name__}_{_VERSION}"
    compiled = None

    def call(*arguments: _Arguments.args, **_: _Arguments.kwargs) -> None:
        nonlocal compiled
        if compiled is None:
            compiled = _compile(function, tuple(map(numba.typeof, arguments)))
        compiled(*arguments)

    return call


def _compile(function: Callable[..., None], types: tuple[object, ...]) -> Any:
    jit: Any = numba.njit(nogil=True, error_model="numpy")
    compiled = jit(function)
    with suppress(Exception):  # an error that is not the cache's comes again below
        _through_cache(compiled, types)
    if not compiled.overloads:
        compiled = jit(function)
        compiled.compile(types)
    compiled.disable_compile()
    return compiled


def _through_cache(compiled: Any, types: tuple[object, ...]) -> None:
    """One process compiles, and the others wait and read its files.

    Numba would run whatever machine code they hold, so they are read only if their checksum fits.
    """
    compiled.enable_caching()
    folder, name = Path(compiled.stats.cache_path), compiled.py_func.__qualname__
    checksum, files = folder / f"{name}.sha256", f"*.{name}-*"
    with FileLock(folder / "kernels.lock", mode=0o666):
        if not checksum.exists() or checksum.read_bytes() != _digest(folder.glob(files)).encode():
            for path in folder.glob(files):
                path.unlink()
        compiled.compile(types)
        if compiled.stats.cache_misses:
            checksum.unlink(missing_ok=True)  # it may be another user's
            checksum.write_text(_digest(folder.glob(files)))

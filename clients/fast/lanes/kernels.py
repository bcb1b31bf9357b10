"""How kernels are compiled, and shared among threads."""

import ctypes
import hashlib
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numba
import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

F32: TypeAlias = NDArray[np.float32]
Bits: TypeAlias = NDArray[np.uint16]
Table: TypeAlias = NDArray[np.int64]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_SOURCE = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCE).hexdigest()[:8]
_WORTH_A_THREAD = 2**18  # values


class _Own(threading.local):
    workspace: F32 = np.empty(0, np.float32)


_own = _Own()


def kernel(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Compile at the first call. One process does it, and the others wait and read its cache."""
    # Numba would notice an edit to the kernel's own file alone. Its cache goes by this name.
    function.__qualname__ += f"_{_VERSION}"
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    lock: AbstractContextManager[object]
    try:
        compiled.enable_caching()
        lock = FileLock(Path(compiled.stats.cache_path, "kernels.lock"), mode=0o666)
    except RuntimeError:  # neither the package nor the home folder can be written to
        lock = nullcontext()

    def call(*arguments: _Arguments.args, **_: _Arguments.kwargs) -> None:
        if not compiled.overloads:
            with lock:
                compiled.compile(tuple(map(numba.typeof, arguments)))
        compiled(*arguments)

    return call


def empty(*shape: int) -> F32:
    """Begin on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    memory = np.empty(size + 15, np.float32)
    first = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64 // 4
    return memory[first : first + size].reshape(shape)


def scratch(shape: tuple[int, ...]) -> F32:
    """Lend this thread's one workspace, which is likely to be in the cache."""
    size = math.prod(shape)
    if len(_own.workspace) < size:
        _own.workspace = zeros(size)
    return _own.workspace[:size].reshape(shape)


def zeros(*shape: int) -> F32:
    array = empty(*shape)
    array.fill(0)
    return array


def by_groups(work: Callable[..., _Result], *batches: NDArray[Any]) -> list[_Result]:
    """Call `work` on a share of the batches' groups in each of torch's number of threads."""
    groups, values = len(batches[0]), batches[0].size + batches[-1].size
    shares = min(torch.get_num_threads(), groups, values // _WORTH_A_THREAD)
    if shares <= 1:
        return [work(*batches)]
    cuts = pairwise(groups * share // shares for share in range(shares + 1))
    own, *others = ([batch[first:last] for batch in batches] for first, last in cuts)
    running = [_threads(os.getpid()).submit(work, *share) for share in others]
    return [work(*own), *(each.result() for each in running)]


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked `process` has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count())

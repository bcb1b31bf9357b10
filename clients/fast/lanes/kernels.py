"""The arrays that kernels work on, and how threads share them."""

import ctypes
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

F32: TypeAlias = NDArray[np.float32]
Bits: TypeAlias = NDArray[np.uint16]
Table: TypeAlias = NDArray[np.int64]

_Result = TypeVar("_Result")

_WORTH_A_THREAD = 2**18  # values


class _Own(threading.local):
    workspace: F32 = np.empty(0, np.float32)


_own = _Own()


def check_shape(array: NDArray[Any] | torch.Tensor, *shape: int) -> None:
    """No kernel checks an index, so each array that comes from outside is checked first."""
    float32 = np.float32 if isinstance(array, np.ndarray) else torch.float32
    if array.shape != shape or array.dtype != float32:
        raise ValueError(
            f"a kernel needs float32 of shape {shape}, and got {array.dtype} of shape {array.shape}"
        )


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

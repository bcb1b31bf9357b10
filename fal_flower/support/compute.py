"""Where torch computes, with how many threads, and at what precision."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fal_flower.support.errors import InputError, RunError

UNUSABLE = "has a GPU that torch cannot use, most often because its driver is too old for torch"

# CUDA, cuBLAS and cuDNN allocate for themselves, and so never raise torch's `OutOfMemoryError`.
_NO_MEMORY = re.compile(r"CUDA.*out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")
_NEARLY_FULL = 2**28  # free bytes


def usable_gpus() -> int:
    """`device_count` alone also counts cards that an old driver leaves unusable."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def device_warnings(name: str) -> list[str]:
    if name != "cpu" and not usable_gpus() and torch.cuda.device_count():
        return [f"This machine {UNUSABLE}"]
    return []


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not usable_gpus():
        raise InputError("device=cuda, but torch can use no GPU here; use device=auto")
    return torch.device("cuda" if name != "cpu" and usable_gpus() else "cpu")


@contextmanager
def reproducibly(threads: int, device: str = "auto") -> Iterator[None]:
    """Fix the thread count and a GPU's choice of kernels, since both change the rounding."""
    before, on_a_gpu = torch.get_num_threads(), device != "cpu" and usable_gpus()
    torch.set_num_threads(threads)
    try:
        with _in_full_precision(), _in_fixed_order() if on_a_gpu else nullcontext():
            yield
    except RuntimeError as error:
        if not _lacks_memory(error):
            raise
        raise RunError(
            "the GPU ran out of memory. Raise --gpu-share, so that fewer workers share it, or "
            "lower batch-size"
        ) from error
    finally:
        torch.set_num_threads(before)


def _lacks_memory(error: RuntimeError) -> bool:
    if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
        return True
    # cuDNN names no cause when it has no room to start.
    if "CUDNN_STATUS_INTERNAL_ERROR" in str(error):
        with suppress(RuntimeError):  # after a real fault, the card may answer nothing
            return torch.cuda.mem_get_info()[0] < _NEARLY_FULL
    return False


@contextmanager
def _in_fixed_order() -> Iterator[None]:
    """Choose kernels that add in the same order each time. torch warns where it has none.

    In that mode its fused attention only warns, so attention is computed plainly.
    """
    cudnn = torch.backends.cudnn
    memory: Any = torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    before = cudnn.benchmark, cudnn.deterministic, memory.fill_uninitialized_memory
    cudnn.benchmark, cudnn.deterministic, memory.fill_uninitialized_memory = False, True, False
    torch.set_deterministic_debug_mode(mode or "warn")
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, cudnn.deterministic, memory.fill_uninitialized_memory = before


@contextmanager
def _in_full_precision() -> Iterator[None]:
    """By default cuDNN rounds float32 to ten bits, which moves an input gradient by percents.

    A caller may have asked the same of matrix products, on a CPU too. torch has two sets of
    switches for this, and refuses to read the older where they disagree.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    parts = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
    before = [part.fp32_precision for part in parts]
    for part in parts:
        part.fp32_precision = "ieee"
    older_matmul = torch.get_float32_matmul_precision()
    try:
        older_cudnn = cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        older_cudnn = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older_matmul)
        cudnn.allow_tf32 = older_cudnn
        for part, precision in zip(parts, before, strict=True):
            part.fp32_precision = "none"  # with which it follows `torch.backends.fp32_precision`
            if part.fp32_precision != precision:
                part.fp32_precision = precision

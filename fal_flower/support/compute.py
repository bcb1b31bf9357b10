"""Where torch computes, with how many threads, and at what precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fal_flower.support.errors import InputError, RunError

UNUSABLE = "has a GPU that torch cannot use, most often because its driver is too old for torch"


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
def reproducibly(threads: int) -> Iterator[None]:
    """Fix the thread count and cuDNN's choice of kernels, since both change the rounding."""
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
    torch.set_num_threads(threads)
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        with _in_full_precision():
            yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "the GPU ran out of memory. Raise --gpu-share, so that fewer workers share it, or "
            "lower batch-size"
        ) from error
    finally:
        torch.set_num_threads(before[0])
        cudnn.benchmark, cudnn.deterministic = before[1:]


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

"""Where torch computes, and with how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fal_flower.support.errors import InputError, RunError


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda, but torch sees no GPU here; use device=auto")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def reproducibly(threads: int) -> Iterator[None]:
    """Fix the thread count and cuDNN's choice of kernels, since both change the rounding."""
    cudnn = torch.backends.cudnn
    before = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
    torch.set_num_threads(threads)
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "the GPU ran out of memory. Raise --gpu-share, so that fewer workers share it, or "
            "lower batch-size"
        ) from error
    finally:
        torch.set_num_threads(before[0])
        cudnn.benchmark, cudnn.deterministic = before[1:]

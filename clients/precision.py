"""Keep a perturbation whole under autocast.

bfloat16 spaces values above 0.5 by 1/256. At rho = 1/255 it would round half of an attack's steps
away, and show the model up to 1.5 rho.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

_LAYERS = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear", "matmul", "mm", "bmm", "addmm"),
    *("einsum", "lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"),
}


def unrounded(x: Tensor) -> Tensor:
    """Have the first layer that weighs `x`, or anything computed from it, run in float32."""
    return x.as_subclass(_Unrounded)


class _Unrounded(Tensor):
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__.strip("_") not in _LAYERS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = map_aggregate((args, kwargs or {}), _plain)
        device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
        with torch.autocast(device, enabled=False):
            return func(*args, **kwargs)


def _plain(value: Any) -> Any:
    if isinstance(value, _Unrounded):
        value = value.as_subclass(Tensor)
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value

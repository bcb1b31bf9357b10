"""CROWN through convolutions, where each value depends on a small patch of the layers below."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from clients.bounds.operations import Box, Convolution, Relaxation, Slopes


def least_by_patches(
    chain: Sequence[Relaxation], box: Box, shape: torch.Size, chosen: Tensor, signs: Tensor
) -> Tensor:
    """Bound from below `signs` times the `chosen` values of a layer of this `shape`.

    `chain` leads from that layer back to the input, whose `box` holds one example.
    """
    channel, *corners = torch.unravel_index(chosen, shape)
    rows = signs.new_zeros(len(chosen), shape[0]).scatter_(1, channel[:, None], signs[:, None])
    rows, total = rows.view(*rows.shape, *[1] * len(corners)), torch.zeros_like(signs)
    places = _places(shape, corners, rows)
    for transposed, offset in chain:
        total += _least(rows, offset, places)
        if isinstance(transposed, Convolution):
            conv, shape = transposed, transposed.shape
            spread = getattr(functional, f"conv_transpose{len(corners)}d")
            rows = spread(rows, conv.weight, None, conv.stride, 0, 0, conv.groups, conv.dilation)
            corners = [
                c * s - p for c, s, p in zip(corners, conv.stride, conv.padding, strict=True)
            ]
            places = _places(shape, corners, rows)
        else:
            assert isinstance(transposed, Slopes)
            slopes = transposed.lower, transposed.upper
            (rows,) = Slopes(*(_at(each.expand(1, *shape), places) for each in slopes))(rows)
    return total + _least(rows, box, places)


def _places(shape: torch.Size, corners: Sequence[Tensor], rows: Tensor) -> Tensor:
    """Return each patch value's flat place in its layer, and clear `rows` in the padding."""
    places = torch.arange(shape[0], device=rows.device).expand(len(rows), -1)
    for axis, (side, corner) in enumerate(zip(shape[1:], corners, strict=True), 2):
        along = corner[:, None] + torch.arange(rows.shape[axis], device=rows.device)
        along = along.view(len(rows), *[1] * (axis - 1), -1)
        inside = along.clamp(0, side - 1)
        rows *= (along == inside).view(*along.shape, *[1] * (rows.dim() - axis - 1))
        places = side * places[..., None] + inside
    return places


def _least(rows: Tensor, box: Box, places: Tensor) -> Tensor:
    terms = (rows * _at(box.high, places)).addcmul_(rows.relu(), _at(box.low - box.high, places))
    return terms.flatten(1).sum(1)


def _at(values: Tensor, places: Tensor) -> Tensor:
    return values.flatten().index_select(0, places.flatten()).view(places.shape)

"""Rewrite a trace, so that each layer with a kernel takes in what follows it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from clients.fast.batch import in_lanes, to_torch
from clients.fast.comparison import Block
from clients.fast.ending import Ending
from clients.fast.lanes.tiling import Sides
from clients.fast.lanewise import in_torch, is_lanewise, lanewise, lanewise_on_images
from clients.fast.layers import (
    NORMS,
    Conv,
    fold_together,
    has_kernel,
    normalise,
    uses_running_statistics,
)
from clients.fast.steps import Step
from clients.fast.tracing import Steps, layer_of, operation_of, run

_RELUS = (functional.relu, torch.relu, "relu")
_INPUT: Any = ...
_PLAIN_POOL = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
_POOL_ARGUMENTS = ("input", "kernel_size", "stride", *_PLAIN_POOL)
_WINDOWS: dict[Any, list[Sides]] = {
    nn.MaxPool1d: [(2,), (4,)],
    functional.max_pool1d: [(2,), (4,)],
    nn.MaxPool2d: [(2, 2)],
    functional.max_pool2d: [(2, 2)],
}


class Rewritten:
    """A model's forward pass, from its `graph`. If `frozen`, only the input gets a gradient."""

    def __init__(self, model: nn.Module, graph: fx.Graph, *, frozen: bool) -> None:
        self._model, self._graph, self._frozen = model, graph, frozen
        self.convolves = False
        # The loop skips the nodes that are erased on the way.
        self._steps = [(node, self._rewritten(node)) for node in graph.nodes]
        self._shared = {node for node in graph.nodes if list(node.users) != [node.next]}

    def bind(self) -> Callable[[Tensor], Tensor]:
        """Return the forward pass for the weights as they stand now."""
        return partial(_run, self._bound())

    def in_torch(self, x: Tensor) -> list[str]:
        """Return the kind of each step that leaves its result for `x` outside lanes."""
        kinds = []

        def noting(node: fx.Node, operation: Any, *args: Any, **kwargs: Any) -> Any:
            result, layer = operation(*args, **kwargs), self._layer(node)
            if isinstance(result, Tensor) and args and result is not args[0]:
                name = node.name.rstrip("_0123456789")
                kinds.append(name if layer is None else type(layer).__name__)
            return result

        run([(node, partial(noting, node, operation)) for node, operation in self._bound()], x)
        return kinds

    def _bound(self) -> Steps:
        fast = {node: op.fast() for node, op in self._steps if type(op) is Step}
        fold_together(each for each in fast.values() if type(each) is Conv)
        steps = [(n, partial(op.run, fast[n]) if n in fast else op) for n, op in self._steps]
        return [(node, partial(_told, op) if node in self._shared else op) for node, op in steps]

    def _rewritten(self, node: fx.Node) -> Any:
        layer = self._layer(node)
        if len(node.args) == 1 and not node.kwargs:
            if has_kernel(layer):
                self.convolves = True
                norm = self._take(node, self._is_foldable) if self._frozen else ()
                return self._with_kernel(node, Conv, layer, *norm)
            if type(layer) in NORMS:
                return self._with_kernel(node, _normalising, layer)
        operation = operation_of(self._model, node) if layer is None else layer.forward
        if node.op == "call_method" and node.target in ("view", "as_strided"):
            return partial(in_torch, partial(_laid_flat, operation))
        if not is_lanewise(node, layer):
            return partial(in_torch, operation)
        if "dropout" in str(node.target if layer is None else type(layer)).lower():
            return partial(lanewise, operation)  # whose draws no comparison could repeat
        own = operation if layer is None else layer
        return Step(Block(_name(node, layer), _lanewise, (own,), self._frozen), has_kernel=False)

    def _with_kernel(self, node: fx.Node, fast: Callable[..., Any], *layers: Any) -> Step:
        """A ReLU and a max-pool give the same in either order."""
        if type(layers[0]) in NORMS and (silu := self._take(node, self._is_silu)):
            return self._step(node, fast, layers, silu, Ending(silu=True))
        (pool, window), relu = self._take_pool(node), self._take(node, self._is_relu)
        late_pool, window = ((), window) if pool else self._take_pool(node)
        return self._step(node, fast, layers, pool + relu + late_pool, Ending(bool(relu), window))

    def _step(
        self, node: fx.Node, fast: Callable[..., Any], layers: Any, after: Any, ending: Ending
    ) -> Step:
        fast = partial(fast, ending, self._frozen)
        return Step(Block(_name(node, layers[0]), fast, layers, self._frozen, after, ending))

    def _layer(self, node: fx.Node) -> Any:
        return layer_of(self._model, node)

    def _take(self, node: fx.Node, wanted: Callable[[fx.Node], object]) -> tuple[Any, ...]:
        """Remove the step that alone reads `node`, if it is `wanted`, and return it or nothing."""
        reader = next(iter(node.users)) if len(node.users) == 1 else None
        if reader is None or reader.all_input_nodes != [node] or not wanted(reader):
            return ()
        if (taken := self._layer(reader)) is None:
            arguments = fx.map_arg((reader.args, reader.kwargs), lambda _: _INPUT)
            taken = partial(_applied, operation_of(self._model, reader), arguments)
        reader.replace_all_uses_with(node)
        self._graph.erase_node(reader)
        return (taken,)

    def _take_pool(self, node: fx.Node) -> tuple[tuple[Any, ...], Sides]:
        windows, pool = list(map(self._window, node.users)), self._take(node, self._window)
        return pool, windows[0] if pool else ()

    def _is_foldable(self, node: fx.Node) -> bool:
        """A SiLU needs a pass of its own, which the norm can share."""
        before_silu = any(map(self._is_silu, node.users))
        return uses_running_statistics(self._layer(node)) and not before_silu

    def _is_silu(self, node: fx.Node) -> bool:
        layer = self._layer(node)
        return node.target is functional.silu if layer is None else type(layer) is nn.SiLU

    def _is_relu(self, node: fx.Node) -> bool:
        layer = self._layer(node)
        return node.target in _RELUS if layer is None else type(layer) is nn.ReLU

    def _window(self, node: fx.Node) -> Sides:
        """Return the window of a plain max-pool that the kernels have, or else nothing."""
        if (layer := self._layer(node)) is None:
            kind, given = node.target, dict(zip(_POOL_ARGUMENTS, node.args, strict=False))
        else:
            kind, given = type(layer), vars(layer)
        given = given | node.kwargs
        for window in _WINDOWS.get(kind, ()):
            wanted = {"kernel_size": window[0], "stride": window[0], **_PLAIN_POOL}
            sizes = [(given[name], size) for name, size in wanted.items() if given.get(name)]
            if all(found in (size, (size,) * len(window)) for found, size in sizes):
                return window
        return ()


def _name(node: fx.Node, layer: Any) -> str:
    return node.name if layer is None else f"layer {node.target} ({type(layer).__name__})"


def _normalising(*settings: Any) -> Callable[..., Any]:
    return partial(normalise, *settings)


def _lanewise(layer: Any) -> Callable[..., Any]:
    name = getattr(layer, "__name__", type(layer).__name__)
    how = lanewise_on_images if name.endswith("2d") else lanewise
    return partial(how, layer.forward if isinstance(layer, nn.Module) else layer)


def _applied(function: Callable[..., Tensor], arguments: Any, x: Tensor) -> Tensor:
    """`x` takes the place of `_INPUT` in the arguments."""
    args, kwargs = fx.node.map_aggregate(arguments, lambda each: x if each is _INPUT else each)
    return function(*args, **kwargs)


def _run(steps: Steps, x: Tensor) -> Tensor:
    logits: Tensor = to_torch(run(steps, x))
    return logits


def _told(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tell autograd of a result that is read twice, or later, before anything else can happen."""
    if in_lanes(result := operation(*args, **kwargs)):
        result.lanes()
    return result


def _laid_flat(method: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A convolution in torch leaves its result channels-last, which cannot be viewed flat."""
    return method(x.contiguous(), *args, **kwargs)

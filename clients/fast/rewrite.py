"""Rewrite a trace, so that each layer with a kernel takes in what follows it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from clients.fast.batch import in_lanes, to_torch
from clients.fast.ending import Ending
from clients.fast.lanewise import in_torch, is_lanewise, lanewise
from clients.fast.layers import Conv, has_kernel, normalise, uses_running_statistics
from clients.fast.tracing import Steps, layer_of, operation_of, run

_RELUS = (functional.relu, torch.relu, "relu")
_HALVING = {"stride": 2, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}


class Rewritten:
    """A model's forward pass, from its `graph`. If `frozen`, only the input gets a gradient."""

    def __init__(self, model: nn.Module, graph: fx.Graph, *, frozen: bool) -> None:
        self._model, self._graph = model, graph
        self._convs: dict[fx.Node, Callable[[], Conv]] = {}
        operations: dict[fx.Node, Any] = {}
        for node in graph.nodes:  # which skips those that are erased on the way
            layer: Any = self._layer(node) if len(node.args) == 1 and not node.kwargs else None
            if has_kernel(layer):
                norm = self._take(node, self._is_foldable) if frozen else None
                self._convs[node] = partial(Conv, layer, norm, self._take_ending(node), frozen)
            elif type(layer) in (nn.BatchNorm2d, nn.GroupNorm):
                operations[node] = partial(normalise, layer, self._take_ending(node), frozen)
            elif node.op == "call_method" and node.target in ("view", "as_strided"):
                operations[node] = partial(in_torch, partial(_laid_flat, operation_of(model, node)))
            else:
                where = lanewise if is_lanewise(node, self._layer(node)) else in_torch
                operations[node] = partial(where, operation_of(model, node))
        self._steps = [(node, operations.get(node)) for node in graph.nodes]
        self._shared = {node for node in graph.nodes if list(node.users) != [node.next]}

    @property
    def convolves(self) -> bool:
        return bool(self._convs)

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
        steps = [(node, operation or self._convs[node]()) for node, operation in self._steps]
        return [(node, partial(_told, op) if node in self._shared else op) for node, op in steps]

    def _layer(self, node: fx.Node) -> Any:
        return layer_of(self._model, node)

    def _take(self, node: fx.Node, wanted: Callable[[fx.Node], bool]) -> Any:
        """Remove the step that alone reads `node`, if it is `wanted`, and return it."""
        reader = next(iter(node.users)) if len(node.users) == 1 else None
        if reader is None or reader.all_input_nodes != [node] or not wanted(reader):
            return None
        taken = self._layer(reader) or reader
        reader.replace_all_uses_with(node)
        self._graph.erase_node(reader)
        return taken

    def _take_ending(self, node: fx.Node) -> Ending:
        """A ReLU and a max-pool give the same in either order."""
        pool, relu = self._take(node, self._halves), self._take(node, self._is_relu)
        pool = pool or self._take(node, self._halves)
        return Ending(relu is not None, 2 if pool else 1)

    def _is_foldable(self, node: fx.Node) -> bool:
        return uses_running_statistics(self._layer(node))

    def _is_relu(self, node: fx.Node) -> bool:
        layer = self._layer(node)
        return node.target in _RELUS if layer is None else type(layer) is nn.ReLU

    def _halves(self, node: fx.Node) -> bool:
        """Whether this is the plain 2 x 2 max-pool."""
        if type(layer := self._layer(node)) is nn.MaxPool2d:
            given = vars(layer)
        elif node.target is functional.max_pool2d:
            given = dict(zip(("input", "kernel_size", *_HALVING), node.args, strict=False))
            given |= node.kwargs
        else:
            return False
        sizes = {name: given[name] for name in ("kernel_size", *_HALVING) if given.get(name)}
        wanted = {"kernel_size": 2, **_HALVING}
        return all(size in (wanted[name], (wanted[name],) * 2) for name, size in sizes.items())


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

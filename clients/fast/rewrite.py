"""Trace a model and rewrite its graph: fold BatchNorm, and pool before the ReLU."""

from collections.abc import Callable
from copy import copy
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from clients.fast.convolution import FrozenConv

_RELUS = (functional.relu, torch.relu, "relu")


class Rewritten:
    """The eval-mode forward pass of a model that `torch.fx` can trace."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._graph = model, _trace(model)
        self._convs: dict[fx.Node, tuple[nn.Conv2d, nn.BatchNorm2d | None]] = {}
        for node in list(self._graph.nodes):
            if node.op == "call_method" and node.target == "view":
                node.target = "reshape"  # a channels-last tensor cannot be viewed flat
            conv = self._layer(node)
            if type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and len(node.args) == 1:
                self._convs[node] = conv, self._take_norm(node)
                self._move_relu(node)

    def bind(self) -> Callable[[Tensor], Tensor]:
        """Return the forward pass for the weights as they stand now."""
        return partial(_run, [(node, self._operation(node)) for node in self._graph.nodes])

    def _layer(self, node: fx.Node) -> Any:
        return attrgetter(str(node.target))(self._model) if node.op == "call_module" else None

    def _take_norm(self, conv: fx.Node) -> nn.BatchNorm2d | None:
        """Remove the BatchNorm that alone reads this convolution, and return it."""
        if (reader := _sole_reader(conv)) is None:
            return None
        norm = self._layer(reader)
        if type(norm) is not nn.BatchNorm2d or norm.training or norm.running_mean is None:
            return None
        reader.replace_all_uses_with(conv)
        self._graph.erase_node(reader)
        return norm

    def _move_relu(self, conv: fx.Node) -> None:
        """Run a ReLU in place, and after a max-pool, where it has a quarter of the work."""
        relu = _sole_reader(conv)
        if relu is None or not (
            type(self._layer(relu)) is nn.ReLU
            or (relu.op != "call_module" and relu.target in _RELUS)
        ):
            return
        source, pool = conv, _sole_reader(relu)
        if pool is not None and self._is_max_pool(pool):
            source = pool
        relu.replace_all_uses_with(conv)
        self._graph.erase_node(relu)
        readers = list(source.users)
        with self._graph.inserting_after(source):
            moved = self._graph.call_function(torch.relu_, (source,))
        for reader in readers:
            reader.replace_input_with(source, moved)

    def _is_max_pool(self, node: fx.Node) -> bool:
        layer = self._layer(node)
        if type(layer) is nn.MaxPool2d:
            return not layer.return_indices
        return node.target is functional.max_pool2d

    def _operation(self, node: fx.Node) -> Any:
        name = str(node.target)
        if node in self._convs:
            return FrozenConv(*self._convs[node])
        if node.op == "call_method":
            return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
        if node.op == "get_attr":
            return partial(attrgetter(name), self._model)
        return self._layer(node).forward if node.op == "call_module" else node.target


def _trace(model: nn.Module) -> fx.Graph:
    # Tracing stores constants on the module it is given, so it gets a shallow copy.
    root, tracer = copy(model), fx.Tracer()
    tracer.proxy_buffer_attributes = True
    # A forward pass that assigns to its module would leave the tracer's stand-ins there.
    held = [(each, dict(each)) for m in model.modules() for each in (vars(m), m._buffers)]
    try:
        graph = tracer.trace(root)
        if vars(root).keys() != vars(model).keys():
            raise ValueError("the trace holds a computed tensor, which training may outdate")
        return graph
    finally:
        for attributes, before in held:
            attributes.clear()
            attributes.update(before)
        # A tracer is full of reference cycles, which would keep every client's weights in memory.
        vars(root).clear()
        vars(tracer).clear()


def _sole_reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _run(steps: list[tuple[fx.Node, Any]], x: Tensor) -> Tensor:
    # `fx.GraphModule` would keep its generated source for ever, once for every client and round.
    (source, _), *body, (output, _) = steps
    values: dict[Any, Any] = {source: x}
    for node, operation in body:
        if len(args := node.args) == 1 and isinstance(args[0], fx.Node) and not node.kwargs:
            values[node] = operation(values[args[0]])  # the usual case, at a fraction of the cost
        else:
            args, kwargs = fx.map_arg((args, node.kwargs), values.__getitem__)
            values[node] = operation(*args, **kwargs)
    result: Tensor = values[output.args[0]]
    return result

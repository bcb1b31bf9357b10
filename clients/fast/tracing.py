"""Trace a model's forward pass, run a trace, and check that it is faithful."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from clients.borrow import restored, same_draws, trainable

Steps = Sequence[tuple[fx.Node, Any]]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TOLERANCE = 1e-3


class UntraceableError(Exception):
    """The text completes "the model runs as it is, because ..."."""


def is_stock(model: nn.Module) -> bool:
    """A sequence of torch's own layers runs none of the user's code."""
    layers = (type(module).__module__ for module in model.modules())
    return type(model) is nn.Sequential and all(m.startswith("torch.nn.modules.") for m in layers)


def trace(model: nn.Module) -> fx.Graph:
    """Record the forward pass, in the modes that the model's layers are in."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UntraceableError("it is TorchScript")
        if "forward" in vars(module) or any(vars(module)[hooks] for hooks in _HOOKS):
            raise UntraceableError("it has hooks")
    # Tracing stores constants on the module it is given, so it gets a shallow copy.
    root, tracer = copy(model), fx.Tracer()
    tracer.proxy_buffer_attributes = True
    # A forward pass that assigns to its module would leave the tracer's stand-ins there.
    held = [(each, dict(each)) for m in root.modules() for each in (vars(m), m._buffers)]
    try:
        graph = tracer.trace(root)
    except Exception as error:  # tracing runs the user's code on proxies, which can fail any way
        raise UntraceableError(f"torch.fx cannot trace it ({error})") from None
    else:
        if vars(root).keys() != vars(model).keys():
            raise UntraceableError("its trace holds a computed tensor, which training may outdate")
        assigns = any(now[k] is not then.get(k) for now, then in held for k in now)
        if assigns and model.training:
            raise UntraceableError("its forward pass assigns to its attributes")
        return graph
    finally:
        for attributes, before in held:
            attributes.clear()
            attributes.update(before)
        # A tracer is full of reference cycles, which would keep every client's weights in memory.
        vars(root).clear()
        vars(tracer).clear()


def layer_of(model: nn.Module, node: fx.Node) -> Any:
    return attrgetter(str(node.target))(model) if node.op == "call_module" else None


def operation_of(model: nn.Module, node: fx.Node) -> Any:
    name = str(node.target)
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    if node.op == "get_attr":
        return partial(attrgetter(name), model)
    return layer_of(model, node).forward if node.op == "call_module" else node.target


def run(steps: Steps, x: Tensor) -> Any:
    # `fx.GraphModule` would keep its generated source for ever, once for every client and round.
    (source, _), *body, (output, _) = steps
    values: dict[Any, Any] = {source: x}
    for node, operation in body:
        if len(args := node.args) == 1 and isinstance(args[0], fx.Node) and not node.kwargs:
            values[node] = operation(values[args[0]])  # the usual case, at a fraction of the cost
        else:
            args, kwargs = fx.map_arg((args, node.kwargs), values.__getitem__)
            values[node] = operation(*args, **kwargs)
    return values[output.args[0]]


def check(model: nn.Module, graph: fx.Graph, sample: Tensor) -> None:
    """A trace silently loses `no_grad` blocks, custom backward passes and Python-side state.

    It runs the model's own layers here, so the two round alike, on any device and at any precision.
    """
    steps = [(node, operation_of(model, node)) for node in graph.nodes]
    try:
        pairs = zip(
            _probe(model, partial(run, steps), sample), _probe(model, model, sample), strict=True
        )
        faithful = all(_close(*pair) for pair in pairs)
    except Exception as error:
        raise UntraceableError(f"its trace fails ({error})") from None
    if not faithful:
        raise UntraceableError("its trace computes something else")


def _close(a: Tensor, b: Tensor) -> bool:
    size = b.float().square().sum().sqrt()
    return a.shape == b.shape and bool(torch.dist(a.float(), b.float()) <= _TOLERANCE * size)


def _probe(model: nn.Module, forward: Callable[[Tensor], Tensor], sample: Tensor) -> list[Tensor]:
    """Return what a pass computes and changes, on a sample dithered to leave no value at 0."""
    dither = torch.rand(sample.shape, generator=torch.Generator().manual_seed(0))
    x = sample.lerp(dither.to(sample), 0.5).contiguous().requires_grad_()
    sources = [x, *trainable(model)] if model.training else [x]
    buffers = [buffer.data for buffer in model.buffers()]
    with same_draws(x.device), restored(buffers), torch.enable_grad():
        logits = forward(x)
        gradients = torch.autograd.grad(logits.sin().sum(), sources, materialize_grads=True)
        return [logits.detach(), *gradients, *(buffer.clone() for buffer in model.buffers())]

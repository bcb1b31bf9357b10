"""Trace a model's forward pass, and run a trace."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

Steps = Sequence[tuple[fx.Node, Any]]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TORCHS = vars(nn.Module()).keys()


class UntraceableError(Exception):
    """The text completes "the model runs as it is, because ..."."""


class StatefulError(UntraceableError):
    """Training changes the model in ways that no trace would follow."""


class MismatchError(UntraceableError):
    """A comparison with the model failed."""


def is_stock(model: nn.Module) -> bool:
    """A sequence of torch's own layers runs none of the user's code."""
    layers = (type(module).__module__ for module in model.modules())
    return type(model) is nn.Sequential and all(m.startswith("torch.nn.modules.") for m in layers)


def is_hooked(module: nn.Module) -> bool:
    own = vars(module)
    return "forward" in own or "_conv_forward" in own or any(map(own.get, _HOOKS))


def refuse_hidden_code(model: nn.Module) -> None:
    """Raise if a call of the model runs code that no trace would record."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UntraceableError("it is TorchScript")
        if is_hooked(module):
            raise UntraceableError("it has hooks")
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        raise UntraceableError("every module has hooks")


def trace(model: nn.Module) -> fx.Graph:
    """Record the forward pass, in the modes that the model's layers are in."""
    refuse_hidden_code(model)
    if is_stock(model) and not any(layer._modules for layer in model.children()):
        return _chain(model)
    # Tracing stores constants on the module it is given, so it gets a shallow copy.
    root, tracer = copy(model), fx.Tracer()
    tracer.proxy_buffer_attributes = True
    options = list(inspect.signature(model.forward).parameters.values())[1:]
    defaults = {p.name: p.default for p in options if p.default is not p.empty}
    try:
        with attributes_kept(root) as changed:
            try:
                graph = tracer.trace(root, defaults)
            except Exception as error:  # the user's code, on proxies, can fail in any way
                raise UntraceableError(f"torch.fx cannot trace it ({error})") from None
            if any(name.startswith("_tensor_constant") for name in vars(root).keys() - vars(model)):
                raise UntraceableError(
                    "its trace holds a computed tensor, which training may outdate"
                )
            if model.training and changed():
                raise StatefulError("its forward pass changes its attributes")
            return graph
    finally:
        # A tracer is full of reference cycles, which would keep every client's weights in memory.
        vars(root).clear()
        vars(tracer).clear()


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[Callable[[], bool]]:
    """Undo what a traced pass writes to its modules, and yield a test of whether it wrote."""
    held = [(each, copy(each)) for module in model.modules() for each in _containers(module)]
    try:
        yield lambda: any(_identities(now) != _identities(then) for now, then in held)
    finally:
        for now, then in held:
            now.clear()
            (now.update if isinstance(now, dict) else now.extend)(then)


def _chain(model: nn.Module) -> fx.Graph:
    """A flat sequence needs no tracer, which is slow beside a small client's round."""
    graph = fx.Graph()
    node = graph.placeholder("input")
    for name in model._modules:
        source, node = node, graph.call_module(name)
        node.args = (source,)  # set apart, since `call_module` is slow to inspect them
    graph.output(node)
    return graph


def _containers(module: nn.Module) -> list[Any]:
    own = vars(module)
    theirs = (own[name] for name in own.keys() - _TORCHS if type(own[name]) in (dict, list))
    return [own, module._buffers, *theirs]


def _identities(container: dict[Any, Any] | list[Any]) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def layer_of(model: nn.Module, node: fx.Node) -> Any:
    return attrgetter(str(node.target))(model) if node.op == "call_module" else None


def operation_of(model: nn.Module, node: fx.Node) -> Any:
    name = str(node.target)
    if node.op == "call_method":
        return partial(_call_method, name)
    if node.op == "placeholder":
        return lambda default: default
    if node.op == "get_attr":
        return partial(attrgetter(name), model)
    return layer_of(model, node).forward if node.op == "call_module" else node.target


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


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

"""A model as a list of operations, with a refusal for all that a trace could lose or misread."""

import operator
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clients.bounds.operations import Operation
from clients.bounds.rules import (
    CASTS,
    COPIES,
    DETACHES,
    OF_SEVERAL,
    RESHAPES,
    RULES,
    VIEWS,
    Call,
    UnboundedError,
    rule_for,
)
from clients.fast import tracing
from clients.model_state import eval_mode, unobserved

_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)
_OF_CONSTANTS = (operator.floordiv, operator.pow, torch.sqrt, "sqrt", "exp", "t")
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PROBES = (3, 1)  # batch sizes; `squeeze` treats a batch of one differently


class Step(NamedTuple):
    operation: Operation
    inputs: Sequence[int]
    """Places in a list of values: the network's input, and then each step's output."""


class Network:
    """The trace of `model` for float32 inputs like `sample`. It follows changes to the weights."""

    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        _refuse_hidden_code(model)
        self._root = model if tracing.is_stock(model) else nn.Sequential(model)
        self._prefix = "" if self._root is model else "0."
        self._nodes = list(_trace(self._root).nodes)
        self._varying, self._device = dict.fromkeys(self._nodes[:1]), sample.device
        """The input, and the values that depend on it, in order."""
        self._sizes: dict[fx.Node, Any] = {}
        self._shapes = {self._nodes[0]: sample.shape[1:]}
        for node in self._nodes[1:-1]:
            self._admit(node)
        with eval_mode(model), unobserved(model, sample.device):
            probes = [self._run(sample.new_full((n, *sample.shape[1:]), 0.5)) for n in _PROBES]
        self._measure(probes)
        if self._nodes[-1].args[0] is not list(self._varying)[-1] or len(self._varying) == 1:
            raise UnboundedError("it does not return the last value that it computes")
        self._refuse_overwriting()

    def __call__(self, x: Tensor) -> Tensor:
        logits: Tensor = self._run(x)[list(self._varying)[-1]]
        return logits

    def steps(self, dtype: torch.dtype, clean: Tensor | None = None) -> list[Step]:
        """Read the weights as they stand. A BatchNorm in training mode needs the `clean` batch."""
        modules = self._root.modules()
        learns = any(m.training and isinstance(m, _BatchNorm) for m in modules)
        values = self._run(clean.clone()) if learns and clean is not None else {}
        constants, steps, places = dict(self._sizes), list[Step](), {self._nodes[0]: 0}
        like_input = torch.empty(0, dtype=torch.float32, device=self._device)
        known = ChainMap(constants, dict.fromkeys(self._varying, like_input))  # for `w.type_as(x)`
        for node in self._nodes[1:-1]:
            if node in self._varying:
                operation, inputs = self._operation(node, constants, values, dtype)
                given = [places[each] for each in inputs]
                # A step for a copy would hide a last linear layer, and so loosen the bounds.
                if not (steps and given == [len(steps)] and self._does_nothing(node)):
                    steps.append(Step(operation, given))
                places[node] = len(steps)
            elif node not in constants:  # in the model's own precision, and so to the same bits
                constants[node] = self._evaluate(node, known)
        return steps

    def _does_nothing(self, node: fx.Node) -> bool:
        form = self._form(node)
        return form in COPIES or (form in DETACHES and not torch.is_grad_enabled())

    def _operation(
        self, node: fx.Node, constants: dict[fx.Node, Any], values: Any, dtype: torch.dtype
    ) -> tuple[Operation, list[fx.Node]]:
        inputs = []

        def filled(argument: fx.Node) -> Any:
            if argument in self._varying:
                inputs.append(argument)
            return constants.get(argument, argument)

        args, kwargs = fx.map_arg((node.args, node.kwargs), filled)
        if (form := self._form(node)) in CASTS:
            del inputs[1:]
        call = Call(
            tracing.operation_of(self._root, node),
            tracing.layer_of(self._root, node),
            args,
            kwargs,
            shapes=[self._shapes[each] for each in inputs],
            output=self._shapes[node],
            dtype=dtype,
            device=self._device,
            training=next(self._root.children()).training,
            clean=values.get(inputs[0]),
        )
        rule = rule_for(form)
        assert rule
        if form not in OF_SEVERAL and [*args[:1]] != inputs:
            raise self._refusal(node, "must be given the input as its first argument alone")
        try:
            return rule(call), inputs
        except UnboundedError as error:
            raise self._refusal(node, str(error)) from None

    def _admit(self, node: fx.Node) -> None:
        if node.op == "get_attr" or _asks_size(node):
            return
        form = self._form(node)
        read = node.all_input_nodes[:1] if form in CASTS else node.all_input_nodes
        varies = any(each in self._varying for each in read)
        if not (rule_for(form) or (not varies and form in _OF_CONSTANTS)) or "out" in node.kwargs:
            raise self._refusal(node, "is not among those that have bounds")
        if varies:
            self._varying[node] = None
        elif node.op == "call_module" or form is nn.functional.dropout or self._overwrites(node):
            raise self._refusal(node, "is applied to a constant")

    def _measure(self, probes: list[dict[fx.Node, Any]]) -> None:
        """Note each value's shape, and refuse whatever works across the examples of a batch."""
        by_batch: set[fx.Node] = set()
        for node in self._nodes[1:-1]:
            first, second = found = [probe[node] for probe in probes]
            reads = not by_batch.isdisjoint(node.all_input_nodes)
            if node in self._varying:
                if not isinstance(first, Tensor) or first.dtype != torch.float32:
                    raise self._refusal(node, "does not give one float32 tensor")
                if self._form(node) in CASTS and first.device != self._device:
                    raise self._refusal(node, "moves a value to another device")
                shape = self._shapes[node] = first.shape[1:]
                apart = [each.shape for each in found] == [(n, *shape) for n in _PROBES]
                if not (shape and apart) or (reads and self._form(node) not in RESHAPES):
                    raise self._refusal(node, "does not treat each example by itself")
            elif _asks_size(node) or (reads and node.target is operator.getitem):
                self._sizes[node] = first
                if isinstance(first, Tensor) or first != second:
                    by_batch.add(node)
            elif reads:
                by_batch.add(node)

    def _refuse_overwriting(self) -> None:
        """A trace gives a later reader the value from before an operation in place."""
        order = {node: place for place, node in enumerate(self._nodes)}
        sharing = {node: [node] for node in self._varying}
        for node in list(self._varying)[1:]:
            source = node.all_input_nodes[0]
            if self._overwrites(node):
                readers = (reader for each in sharing.get(source, ()) for reader in each.users)
                later = (r for r in readers if order[r] > order[node] and not _asks_size(r))
                if source not in sharing or any(later):
                    raise self._refusal(node, "overwrites a value that is used again")
            if source in sharing and (self._overwrites(node) or self._form(node) in VIEWS):
                sharing[node] = sharing[source]
                sharing[node].append(node)

    def _overwrites(self, node: fx.Node) -> bool:
        layer = tracing.layer_of(self._root, node)
        asked = getattr(layer, "inplace", False) or node.kwargs.get("inplace")
        named = node.op == "call_method" and str(node.target).endswith("_")
        return bool(asked or named or node.target in _IN_PLACE)

    def _run(self, x: Tensor) -> dict[fx.Node, Any]:
        values = {self._nodes[0]: x}
        for node in self._nodes[1:-1]:
            try:
                values[node] = self._evaluate(node, values)
            except (RuntimeError, IndexError) as error:
                raise self._refusal(node, f"fails on a batch of {len(x)} ({error})") from None
        return values

    def _evaluate(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return tracing.operation_of(self._root, node)(*args, **kwargs)

    def _form(self, node: fx.Node) -> Any:
        if node.target is getattr and node.args[1] == "data":
            return "data"
        return type(tracing.layer_of(self._root, node)) if node.op == "call_module" else node.target

    def _refusal(self, node: fx.Node, fault: str) -> UnboundedError:
        form = self._form(node)
        name = getattr(form, "__name__", form)
        if node.op == "call_module":
            return UnboundedError(
                f"{_named(str(node.target).removeprefix(self._prefix), form)} {fault}"
            )
        return UnboundedError(f"the operation {node.args[1] if form is getattr else name} {fault}")


def _asks_size(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "device", "dtype")
    return node.op == "call_method" and node.target in ("size", "dim")


def _named(path: str, kind: type) -> str:
    return f"layer {path} ({kind.__name__})" if path else f"the model ({kind.__name__})"


def _refuse_hidden_code(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if fault := next(_faults(module), ""):
            raise UnboundedError(f"{_named(path, type(module))} {fault}")


def _faults(module: nn.Module) -> Iterator[str]:
    kind: Any = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        yield "is TorchScript"
    known = rule_for(kind) or kind is nn.Sequential
    replaced = known and _package(kind.forward) not in ("torch", "torchvision")
    if replaced or tracing.is_hooked(module):
        yield "has a hook, or a method that was replaced"
    if kind.__call__ is not nn.Module.__call__ or kind._call_impl is not nn.Module._call_impl:
        yield "has a __call__ of its own"
    if isinstance(module, _BatchNorm) and module.running_mean is None:
        yield "has no running statistics"
    for base in kind.__mro__[1:]:
        if kind not in RULES and base in RULES and base not in _CONTAINERS:
            yield f"is an unknown subclass of {base.__name__}"
    for name, tensor in [*module.named_parameters("", False), *module.named_buffers("", False)]:
        if type(tensor) not in _PLAIN_TENSORS:
            yield f"holds {name} as a {type(tensor).__name__}, which is a subclass of Tensor"


def _package(function: Any) -> str:
    return str(function.__globals__["__name__"]).partition(".")[0]


class _Proxy(fx.Proxy):
    """Records `+=` as it is. torch's own records `+`, and so hides what it does to an alias."""


def _recording(operation: Any) -> Any:
    return lambda left, right: left.tracer.create_proxy(
        "call_function", operation, (left, right), {}
    )


for _operation in _IN_PLACE:
    setattr(_Proxy, f"__{_operation.__name__}__", _recording(_operation))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return bool(rule_for(type(m))) or super().is_leaf_module(m, module_qualified_name)


def _trace(root: nn.Module) -> fx.Graph:
    try:
        if tracing.is_stock(root):
            return tracing.trace(root)
        tracing.refuse_hidden_code(root)
        with tracing.attributes_kept(root[0]) as changed:  # type: ignore[index]
            try:
                graph = _Tracer().trace(root)
            except Exception as error:  # the user's code, on proxies, can fail in any way
                raise UnboundedError(f"torch.fx cannot trace it ({error})") from None
            if changed():
                raise UnboundedError("its forward pass changes its attributes")
        return graph
    except tracing.UntraceableError as error:
        raise UnboundedError(str(error)) from None

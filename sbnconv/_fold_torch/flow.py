"""Records how data flows through a model as it runs, as a graph that the folding rules can read.

Operations that a fold can enter or pass become their ONNX operators. Any other is a node that is in the way.
"""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sbnconv._fold_torch.paths import WEIGHTED_MODULES, Paths
from sbnconv._layers import Usage, has_forward_hooks
from sbnconv._torch_compat import DispatchMode, pytree, version_of

_READS_NO_VALUES = re.compile(
    "shape|size|n?dim|numel|stride|__len__|dtype|device|layout|requires_grad|is_(cuda|nested|floating_point)"
    "|is_contiguous|(zeros|ones|empty)_like|new_(zeros|ones|empty|full)"
)
_READ_ONLY_THE_FIRST = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_IDENTITIES = ("contiguous", "clone", "to", "type_as", "float", "half")
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}
_OF_ANY_MODULE = frozenset(dir(nn.Identity()))

_numbers = itertools.count()


@dataclass(eq=False)
class LayerCall:
    """One run of a BatchNorm layer."""

    source: ir.Value
    result: ir.Value | None = None
    nodes: list[ir.Node] = field(default_factory=list)  # its own operations
    activations: list[nn.Module] = field(default_factory=list)  # the children that did something
    input_is_changed_later: bool = False
    changes_strides: bool = False


class _CompiledOperations(DispatchMode):
    """Reports the arguments of operations that bypass torch's Python functions, as TorchScript's do."""

    report: Callable[[Sequence[Any]], None]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled meanwhile, and importing dynamo takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.report(args)
        return func(*args, **(kwargs or {}))


class Flow(TorchFunctionMode):
    """What happened in each run of a model inside `recording`.

    Attributes:
        graph: All the runs, side by side.
        calls: Each layer's runs.
        owners: The module whose weights each Conv, ConvTranspose or Gemm uses.
        obstacles: Why a layer cannot be removed, or a module's weights cannot change.
        usages: How each module was called.
    """

    def __init__(self, modules: Sequence[nn.Module], layers: Sequence[nn.Module]) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 20})
        self.calls: dict[nn.Module, list[LayerCall]] = {layer: [] for layer in layers}
        self.owners: dict[ir.Node, nn.Module] = {}
        self.obstacles: dict[nn.Module, str] = {}
        self.usages: dict[nn.Module, Usage] = defaultdict(Usage)
        self._modules = [each for each in modules if not isinstance(each, torch.jit.ScriptModule)]
        self._hooked = set(filter(has_forward_hooks, self._modules))
        self._is_in_function = False
        self._running: list[nn.Module] = []
        self._values = WeakIdKeyDictionary()
        self._holders: dict[int, list[nn.Module]] = defaultdict(list)
        self._versions: list[tuple[LayerCall, Tensor, int | None]] = []
        self.paths = Paths(modules, layers, self._running, self._expose)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Watch the model's runs. Its runner must be open, which undoes what this leaves behind."""
        with ExitStack() as stack:
            stack.callback(self._holders.clear)
            for module in self._modules:
                if isinstance(module, WEIGHTED_MODULES) and module._parameters.get("bias", False) is None:
                    # This shows whether the module would use the bias that a fold gives it.
                    size = module.out_features if isinstance(module, nn.Linear) else module.out_channels
                    module.bias = nn.Parameter(next(module.parameters()).new_zeros(size))
                    stack.callback(setattr, module, "bias", None)
                if isinstance(module, WEIGHTED_MODULES) or module in self.calls:
                    for tensor in (*module._parameters.values(), *module._buffers.values()):
                        self._holders[id(tensor)].append(module)
                stack.enter_context(
                    module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(self._exit, always_call=True))
            watchers = {cls: self._watcher(cls) for cls in set(map(type, self.calls))}
            for layer in self.calls:
                stack.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = watchers[type(layer)]
            stack.enter_context(_CompiledOperations()).report = self._record_compiled
            stack.enter_context(self)
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(self.paths)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # a property
        self._is_in_function = True
        try:
            result = func(*args, **(kwargs or {}))
            if self._running and not _READS_NO_VALUES.fullmatch(name):
                self._record(name, args, kwargs or {}, result)
        finally:
            self._is_in_function = False
        return result

    @property
    def _call(self) -> LayerCall | None:
        """The layer whose own code is running, if any is."""
        calls = self.calls.get(self._running[-1]) if self._running else None
        return calls[-1] if calls else None

    def _watcher(self, cls: type[nn.Module]) -> type[nn.Module]:
        def read(layer: nn.Module, name: str) -> Any:
            if name not in _OF_ANY_MODULE and self._running and layer not in self._running:
                self.obstacles.setdefault(layer, f"the model's code reads its attribute {name}")
            return cls.__getattribute__(layer, name)

        return type(cls.__name__, (cls,), {"__getattribute__": read, "__module__": cls.__module__})

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running.append(module)
        tensors = _tensors_in((args, kwargs))
        usage, ndims = self.usages[module], {tensor.dim() for tensor in tensors[:1]}
        self.usages[module] = Usage(usage.ndims | ndims, usage.residual or len(args) + len(kwargs) > 1)
        self._show_to_hooks(module, tensors)
        if module in self.calls:
            if len(args) != 1 or set(kwargs):
                self.obstacles.setdefault(module, "it is called with a keyword or a second argument")
            self.calls[module].append(LayerCall(self._value(tensors[0])))

    def _exit(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        self._show_to_hooks(module, _tensors_in(result))
        if (call := self._call) is not None and isinstance(result, Tensor) and args:
            call.result = self._values.get(result)
            call.changes_strides = result.stride() != args[0].stride()
        self._running.pop()
        if self._running:
            return
        # Whatever outlives the run is an output, or is kept in an attribute.
        self.graph.outputs.extend(value for value in self._values.values() if value.producer())
        self._values.clear()
        for call, source, version in self._versions:
            call.input_is_changed_later = version is None or version != version_of(source)
        self._versions.clear()

    def _show_to_hooks(self, module: nn.Module, tensors: list[Tensor]) -> None:
        if module in self._hooked:
            self.obstacles.setdefault(module, "it has hooks")
            for tensor in tensors:
                self._expose(tensor, "a hook")

    def _expose(self, tensor: Tensor, reader: str) -> None:
        if tensor in self._values:
            self.graph.append(ir.node(reader, [self._values[tensor]]))

    def _value(self, tensor: Tensor) -> ir.Value:
        if tensor not in self._values:
            self._values[tensor] = ir.Value(shape=_shape(tensor))
        value: ir.Value = self._values[tensor]
        return value

    def _record_compiled(self, arguments: Sequence[Any]) -> None:
        if self._running and not self._is_in_function:
            self._record("compiled code", [None, arguments], {}, None)

    def _record(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        module, call = self._running[-1], self._call
        tensors = _tensors_in(args[:1] if name in _READ_ONLY_THE_FIRST else (args, kwargs))
        data = [tensor for tensor in tensors if tensor in self._values]
        node, first = None, next(iter(args), None)
        if isinstance(result, Tensor) and isinstance(first, Tensor) and result.dtype == first.dtype:
            node = self._weighted(name, module, args, kwargs)
            # Where the model's own code asks for dropout, an argument may turn it on.
            may_be_random = "dropout" in name and not isinstance(module, nn.modules.dropout._DropoutNd)
            if node is None and len(data) == 1 and data[0] is args[0] and not may_be_random:
                node = _operator(name, self._values[args[0]], args, kwargs, in_layer=call is not None)
        is_own_work = call is not None or node in self.owners
        for holders in (self._holders.get(id(tensor), ()) for tensor in tensors):
            for holder in () if is_own_work and module in holders else holders:
                self.obstacles.setdefault(holder, "its weights are also used elsewhere")
        if node is None and (data or call is None):
            node = ir.node(name.strip("_") or "a function", [self._values[each] for each in data])
        if node is None:  # A layer computes its constants.
            return
        if call is not None and data and not call.nodes:
            self._versions.append((call, data[0].detach(), version_of(data[0])))
        results = _tensors_in(result)
        node.resize_outputs(len(results))
        node.meta["function"] = name
        for value, tensor in zip(node.outputs, results, strict=True):
            value.shape = _shape(tensor)
            self._values[tensor] = value
        self.graph.append(node)
        self._attribute(node)

    def _attribute(self, node: ir.Node) -> None:
        """Note the node in the layer that is running it, itself or through a child."""
        for depth, module in enumerate(self._running):
            if calls := self.calls.get(module):
                if depth + 1 == len(self._running):
                    calls[-1].nodes.append(node)
                elif node.op_type != "Identity" and self._running[depth + 1] not in calls[-1].activations:
                    calls[-1].activations.append(self._running[depth + 1])

    def _weighted(self, name: str, module: nn.Module, args: Sequence[Any], kwargs: Any) -> ir.Node | None:
        """Translate the operation of a convolution or a linear layer on its own parameters."""
        if not isinstance(module, WEIGHTED_MODULES) or not name.startswith(("linear", "conv")):
            return None
        given = _bind("input weight bias stride padding", args, kwargs)
        weight, bias = (module._parameters.get(role) for role in ("weight", "bias"))
        is_own = given.get("weight") is weight and given.get("bias") is bias
        if not is_own or weight is None or bias is None:
            self.obstacles.setdefault(module, "its weights are computed at run time")
            return ir.node("a layer whose weights are computed at run time", [self._value(args[0])])
        inputs = [self._value(args[0]), _constant(weight), _constant(bias)]
        if isinstance(module, nn.Linear):
            node = ir.node("Gemm", inputs, {"transB": 1})
        elif args[0].dim() == weight.dim():
            padding = given.get("padding", 0)
            pads = padding != "valid" and any(pytree.tree_leaves(padding))
            pads = pads and (padding != "same" or max(weight.shape[2:]) > 1)
            # Padding that its code works out may not be zero at another size.
            pads |= "padding" in given and padding is not module.padding and module.padding_mode == "zeros"
            kind = "ConvTranspose" if "transpose" in name else "Conv"
            # The rules ask only whether it pads.
            node = ir.node(kind, inputs, {"group": module.groups, "pads": [int(pads)]})
        else:
            return None
        self.owners[node] = module
        return node


def _operator(name: str, x: ir.Value, args: Sequence[Any], kwargs: Any, *, in_layer: bool) -> ir.Node | None:
    """Translate an operation on its first argument. Only inside a layer are other tensors constants."""
    ndim, stem = args[0].dim(), name.strip("_")
    is_dropout_off = "dropout" in name and _bind("x p training", args, kwargs).get("training") is False
    if name in _IDENTITIES or is_dropout_off:
        return ir.node("Identity", [x])
    if name in _RESHAPES:
        return ir.node("Reshape", [x])
    if name in ("permute", "transpose", "movedim"):
        marked = torch.empty(tuple(range(2, ndim + 2)), device="meta")  # Each axis is known by its size.
        sizes = getattr(marked, name)(*args[1:], **kwargs).shape
        return ir.node("Transpose", [x], {"perm": [size - 2 for size in sizes]})
    if name == "pad" and (given := _bind("x pad mode", args, kwargs)).get("mode", "constant") != "constant":
        # Repeating the border passes any map, as an average does.
        return ir.node("GlobalAveragePool", [x]) if len(given["pad"]) <= 2 * (ndim - 2) else None
    if name == f"adaptive_avg_pool{ndim - 2}d":
        return ir.node("GlobalAveragePool", [x])
    if name == f"max_pool{ndim - 2}d":
        return ir.node("MaxPool", [x])
    if stem == "relu":
        return ir.node("Relu", [x])
    if in_layer and stem in _ARITHMETIC and len(args) == 2 and not kwargs:
        return ir.node(_ARITHMETIC[stem], [x, _constant(torch.as_tensor(args[1], dtype=torch.float64))])
    if in_layer and name == "batch_norm":
        given = _bind("x running_mean running_var weight bias training momentum eps", args, kwargs)
        mean, variance, weight, bias = map(given.get, ("running_mean", "running_var", "weight", "bias"))
        if mean is None or variance is None or "eps" not in given:
            return None
        weight = torch.ones_like(mean) if weight is None else weight
        vectors = (weight, torch.zeros_like(mean) if bias is None else bias, mean, variance)
        attributes = {"epsilon": float(given["eps"]), "training_mode": int(given["training"])}
        return ir.node("BatchNormalization", [x, *map(_constant, vectors)], attributes)
    return None


def _bind(names: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(names.split(), args, strict=False)), **kwargs}


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _shape(tensor: Tensor) -> ir.Shape | None:
    return None if tensor.is_nested else ir.Shape(tuple(tensor.shape))


def _constant(tensor: Tensor) -> ir.Value:
    return ir.Value(name=f"constant_{next(_numbers)}", const_value=ir.tensor(tensor.detach()))

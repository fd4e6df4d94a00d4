"""Runs a torch model on arrays, and leaves no trace in it. Importing this imports torch."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch.nn import Module

from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._layers import Layer
from sbnconv._log import quiet
from sbnconv._runtime import Batch, FirstWeights, Outputs, Parameter
from sbnconv._runtime.drift import Array, LayerFit
from sbnconv._runtime.state import isolated, replace_tensors, unshadowed
from sbnconv._runtime.user_traceback import explain
from sbnconv._runtime.watch import BatchNormCalls, StopForward, layers_with_statistics, watching
from sbnconv._source import Call
from sbnconv._torch_compat import pytree


class TorchRunner:
    """A `Runner`. Open it around a job; otherwise each run opens it anew.

    Args:
        module: The model, without a DDP or DataParallel wrapper.
        example: A caller's own call. Its tensors are the inputs, and its other arguments stay as they are.
        is_owned: The module is sbnconv's own, so its parameters need no copies.
    """

    def __init__(self, module: Module, example: Call | None = None, *, is_owned: bool = False) -> None:
        self.module = module
        self._is_owned = is_owned
        self._is_open = False
        self._forward = _Forward(module)
        self._example = example and self._forward.in_order(example)
        # The modules that the model's owner had in training mode.
        self.in_training = {child for child in Module.modules(module) if getattr(child, "training", False)}

    @cached_property
    def example(self) -> Batch | None:
        """The tensors of the caller's own call."""
        if self._example is None:
            return None
        args, kwargs = self._example
        named = dict(zip(self._forward.positional(len(args)), args, strict=True)) | kwargs
        batch = {name: to_array(tensor) for name, tensor in named_tensors(named, "input").items()}
        if not batch:
            raise SbnconvError(
                "the example inputs hold no tensor. Pass a tensor, or a tuple or dict of them."
            )
        if not any(array.size for array in batch.values()):
            raise SbnconvError("the example inputs are empty. Pass one sample or more.")
        return batch

    @property
    def parameters(self) -> list[Parameter]:
        if self.example is None:
            return self._forward.parameters
        return [Parameter(name, dtype=array.dtype, shape=array.shape) for name, array in self.example.items()]

    @property
    def float_dtype(self) -> np.dtype:
        in_numpy = {torch.float16: np.float16, torch.float64: np.float64}
        return np.dtype(in_numpy.get(leading_weight(self.module).dtype, np.float32))

    @contextmanager
    def opened(self, device: torch.device | str | None = None) -> Iterator[Self]:
        """Put the model in eval mode on tensors of its own, and undo everything afterwards.

        Opening an open runner copies only the buffers, unless `device` is given.
        """
        was_open = self._is_open
        copies_parameters = device is not None or not (was_open or self._is_owned)
        with ExitStack() as stack:
            stack.enter_context(unshadowed(self.module))
            stack.enter_context(isolated(self.module, device, parameters=copies_parameters))
            if not was_open:
                self._enter_eval()
            stack.callback(setattr, self, "_is_open", was_open)
            self._is_open = True
            yield self

    def call_with(self, batch: Mapping[str, Array | torch.Tensor]) -> Call:
        """Arrange a batch as the model's arguments. Arrays are copied, as a model may write to its input."""
        weight = leading_weight(self.module)
        if self._example is None:
            return self._forward.call({name: _to_tensor(array, weight) for name, array in batch.items()})
        leaves, structure = pytree.tree_flatten(self._example)
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        for index, array in zip(places, batch.values(), strict=True):
            leaves[index] = _to_tensor(array, weight, like=leaves[index])
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return args, kwargs

    def result(self, batch: Batch) -> Any:
        """Run the model without gradients, and return what it returns. Raises `CannotRun`."""
        with ExitStack() as stack:
            if not self._is_open:
                stack.enter_context(self.opened())
            if "torch._dynamo" in sys.modules:  # A compiled child would hide its layers.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            args, kwargs = self.call_with(batch)
            try:
                with torch.no_grad():
                    return self.module(*args, **kwargs)
            except SbnconvError:
                raise
            except Exception as error:  # The user's code can raise anything.
                raise CannotRun(explain(error)) from error

    def run(self, batch: Batch) -> Outputs:
        with quiet(), without_shortcuts():
            return outputs_of(self.result(batch), taken=list(batch))

    def trial(self, batch: Batch) -> Outputs:
        with self.opened():
            return self.run(batch)

    @contextmanager
    def perturbed(self, perturbation: Callable[[Array], Array]) -> Iterator[Self]:
        with self.opened():
            # Other buffers may be masks or sizes, where the last digit is not noise.
            statistics = (buffer for name, buffer in self.module.named_buffers() if "running_" in name)
            weights = {
                id(each) for each in (*self.module.parameters(), *statistics) if each.is_floating_point()
            }
            replace_tensors(
                self.module,
                lambda each: (
                    torch.tensor(perturbation(to_array(each))).to(each) if id(each) in weights else None
                ),
            )
            yield self

    def first_layer_fit(self, batch: Batch) -> LayerFit | None:
        seen: list[LayerFit | None] = []

        def record(x: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor) -> None:
            seen.append(LayerFit.of(to_array(x), to_array(mean), to_array(variance)))
            raise StopForward

        def watcher(layer: Layer, x: torch.Tensor) -> None:
            record(x, layer.module.running_mean, layer.module.running_var)

        watch: AbstractContextManager[object]
        with self.opened():
            if isinstance(self.module, torch.jit.ScriptModule | torch.fx.GraphModule):
                watch = BatchNormCalls(record)
            elif layers := layers_with_statistics(self.module):
                watch = watching(self.module, layers, watcher)
            else:
                return None
            # What else the model raises, it raises again when it is run in earnest.
            with quiet(), suppress(StopForward, CannotRun), watch:
                self.result(batch)
        return seen[0] if seen else None

    def first_weights(self) -> FirstWeights | None:
        for layer, kind, weight in self._weights():
            if "Embedding" in kind:
                return FirstWeights((None,), takes_indices=True)
            upsamples = "ConvTranspose" in kind
            channels = weight.shape[0] if upsamples else weight.shape[1] * getattr(layer, "groups", 1)
            return FirstWeights((channels, *(None for _ in weight.shape[2:])), upsamples=upsamples)
        return None

    def table_sizes(self) -> list[int]:
        tables = (
            each for each in self._weights() if hasattr(each[0], "num_embeddings") or each[1] == "Embedding"
        )
        return [len(weight) for _, _, weight in tables]

    def held_in_eval(self, modules: Collection[Module]) -> set[Module]:
        """Find those that stay in eval mode while the model trains.

        A model that its owner had in eval mode is asked what its train() would leave.
        """
        if self.module in self.in_training:
            return set(modules) - self.in_training
        with self.opened():
            with suppress(Exception):  # The model's own train() may refuse.
                self.module.train()
            return {module for module in modules if self.module.training and not module.training}

    def _enter_eval(self) -> None:
        try:
            with quiet():
                self.module.eval()
        except Exception:  # A model's own eval() may be broken, and a saved program's refuses.
            for child in self.module.modules():
                child.training = False
        for child in self.module.modules():
            if isinstance(child, torch.nn.parallel.DistributedDataParallel):
                child.require_forward_param_sync = False  # or it broadcasts its buffers

    def _weights(self) -> Iterator[tuple[Module, str, torch.Tensor]]:
        """Each layer with a matrix or a kernel, the names of its classes, and that weight."""
        for layer in Module.modules(self.module):
            weight = getattr(layer, "weight", None)
            if isinstance(weight, torch.Tensor) and weight.dim() > 1:
                classes = " ".join(cls.__name__ for cls in type(layer).__mro__)
                yield layer, getattr(layer, "original_name", classes), weight


class _Forward:
    """The parameters of a module's `forward`."""

    def __init__(self, module: Module) -> None:
        self._by_position: list[Parameter] = []
        self._by_name: list[Parameter] = []
        self._takes_any_name = False
        if (schema := getattr(module.forward, "schema", None)) is not None:  # TorchScript
            self._by_position = [
                Parameter(each.name, not each.has_default_value()) for each in schema.arguments[1:]
            ]
            return
        with suppress(TypeError, ValueError):  # A built-in has no signature.
            for each in inspect.signature(module.forward).parameters.values():
                self._takes_any_name |= each.kind == each.VAR_KEYWORD
                if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                    kind = self._by_name if each.kind == each.KEYWORD_ONLY else self._by_position
                    kind.append(Parameter(each.name, each.default is each.empty))

    @property
    def parameters(self) -> list[Parameter]:
        """Empty for `forward(*args, flag=False)`, whose first input has no name."""
        parameters = [*self._by_position, *self._by_name]
        return parameters if self._by_position or any(each.is_required for each in parameters) else []

    def positional(self, count: int) -> list[str]:
        """Name the first `count` positions, also those that only `*args` takes."""
        names = [each.name for each in self._by_position[:count]]
        return names + [f"input_{index}" for index in range(len(names), count)]

    def in_order(self, call: Call) -> Call:
        """Sort the keywords, so that torch's exporters list the inputs in the same order as we do."""
        args, kwargs = call
        names = [each.name for each in self._by_position]
        return args, {name: kwargs[name] for name in (*names, *kwargs) if name in kwargs}

    def call(self, tensors: Mapping[str, torch.Tensor]) -> Call:
        names = list(tensors)
        pairs = enumerate(zip(names, self.positional(len(names)), strict=True))
        leading = next((index for index, (name, own) in pairs if name != own), len(names))
        is_renamed = not any(each.name in tensors for each in self.parameters)
        if is_renamed and (len(names) <= len(self._by_position) or not self._takes_any_name):
            leading = len(names)  # These are what a graph's inputs are to be called.
        return tuple(tensors[name] for name in names[:leading]), {
            name: tensors[name] for name in names[leading:]
        }


def leading_weight(model: Module) -> torch.Tensor:
    """Find the tensor whose device and type the model's inputs should have.

    A half model may keep its norms in float32, so matrices and kernels have the say.
    """
    first = None
    for registry in ("_parameters", "_buffers"):
        for child in Module.modules(model):
            for tensor in getattr(child, registry).values():
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    if tensor.dim() > 1:
                        return tensor
                    first = tensor if first is None else first
    return torch.empty(0) if first is None else first


def _to_tensor(
    array: Array | torch.Tensor, weight: torch.Tensor, like: torch.Tensor | None = None
) -> torch.Tensor:
    """`like` is the caller's own tensor in this place. It may be on the CPU on purpose, as lengths are."""
    tensor = array
    if not isinstance(tensor, torch.Tensor):
        tensor = torch.tensor(array, device="cpu" if like is not None and like.is_cpu else weight.device)
    if like is not None and like.is_complex():
        return torch.view_as_complex(tensor.contiguous())
    # numpy has no bfloat16.
    if (
        tensor.is_floating_point()
        and weight.dtype == (weight if like is None else like).dtype == torch.bfloat16
    ):
        return tensor.bfloat16()
    return tensor


def to_array(tensor: torch.Tensor) -> Array:
    """Convert a tensor to a numpy array, which may share its memory."""
    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())  # as the exporter does
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def outputs_of(result: object, taken: Sequence[str] = ()) -> Outputs:
    """Copy the tensors in a model's result, under names other than those `taken`."""
    tensors = named_tensors(without_dataclasses(result), "output", taken)
    return {name: to_array(tensor).copy() for name, tensor in tensors.items()}


def named_tensors(tree: Any, stem: str, taken: Sequence[str] = ()) -> dict[str, torch.Tensor]:
    """Name tensors by their place: `logits` for a key or field, `output_1` for a position."""
    found: dict[str, torch.Tensor] = {}
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, torch.Tensor):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            if not name.isidentifier() or name in taken:
                name = f"{stem}_{name}".rstrip("_")
            while name in found or name in taken:
                name += "_"
            found[name] = leaf
    return found


def without_dataclasses(result: Any) -> Any:
    """Turn dataclasses into dicts, so that torch's tree functions look inside them."""

    def opened(leaf: Any) -> Any:
        if not is_dataclass(leaf):
            return leaf
        return without_dataclasses({field.name: getattr(leaf, field.name) for field in fields(leaf)})

    return pytree.tree_map(opened, result)


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Turn off what makes torch's results differ from their definition, so that they can be compared.

    Fused attention has no ONNX form and zeroes padded positions. TF32 keeps 10 bits of each factor.
    """
    backends: Any = torch.backends
    switches = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul)
    with ExitStack() as stack:
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # A model may read torch's older switches, which raise while they disagree with the newer ones.
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield

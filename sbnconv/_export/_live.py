"""Runs a torch model as the reference for a graph, and borrows it without leaving a mark."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from sbnconv._errors import SbnconvError
from sbnconv._export._blame import explain
from sbnconv._export._quiet import quiet
from sbnconv._export._trials import Array, Arrays, CannotRun, Nudge

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, seen as a flat list of tensors and a frame that holds everything else."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    names: list[str]

    @classmethod
    def of(cls, module: torch.nn.Module, call: Call) -> "Arguments":
        args, kwargs = call
        parameters = parameter_names(module)
        # Both of torch's exporters then list the inputs in the same order as we do.
        kwargs = {name: kwargs[name] for name in (*parameters, *kwargs) if name in kwargs}
        leaves, structure = pytree.tree_flatten((args, kwargs))
        positional = [*parameters, *(f"input_{index}" for index in range(len(parameters), len(args)))]
        named = dict(zip(positional, args, strict=False)) | kwargs
        return cls(leaves, structure, list(_named_tensors(named, "input")))

    def in_float32(self) -> "Arguments":
        doubles = (isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float64 for leaf in self.leaves)
        return replace(
            self,
            leaves=[
                leaf.float() if double else leaf for leaf, double in zip(self.leaves, doubles, strict=True)
            ],
        )

    @property
    def arrays(self) -> Arrays:
        return [to_array(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def call_with(self, arrays: Arrays) -> Call:
        return self.call_with_tensors(map(torch.tensor, arrays))  # Copies: a model may write to its input.

    def call_with_tensors(self, tensors: Iterator[torch.Tensor]) -> Call:
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return args, kwargs


class TorchModel:
    """A `Subject`. Its outputs are known once it has run."""

    def __init__(self, module: torch.nn.Module, arguments: Arguments) -> None:
        self.module = module
        self.arguments = arguments
        self.output_names: list[str] = []
        self.other_outputs: list[str] = []  # the types of what it returns besides tensors

    def run(self, batches: Sequence[Arrays], nudge: Nudge | None = None) -> list[Arrays]:
        with quiet(), torch.no_grad(), without_fused_attention(), self._nudged(nudge):
            return [self._run(inputs) for inputs in batches]

    def _run(self, inputs: Arrays) -> Arrays:
        args, kwargs = self.arguments.call_with(inputs)
        try:
            result = self.module(*args, **kwargs)
        except Exception as error:  # The user's code can raise anything.
            raise CannotRun(explain(error)) from error
        result = _opened(result)
        outputs = _named_tensors(result, "output", taken=self.arguments.names)
        if not outputs:
            raise SbnconvError(
                f"no tensor was found in the {type(result).__name__} that the model returns. "
                "Make it return a tensor, or a tuple, list or dict of tensors."
            )
        self.output_names = list(outputs)
        others = (leaf for leaf in pytree.tree_leaves(result) if not isinstance(leaf, torch.Tensor | None))
        self.other_outputs = sorted({type(leaf).__name__ for leaf in others})
        return [to_array(tensor).copy() for tensor in outputs.values()]

    @contextmanager
    def returning_tensors(self) -> Iterator[None]:
        """For a while the module returns a flat tuple, as the exporters fail on most else."""
        if isinstance(self.module, torch.jit.ScriptModule):
            yield
            return
        with self.module.register_forward_hook(_only_tensors):
            yield

    @contextmanager
    def _nudged(self, nudge: Nudge | None) -> Iterator[None]:
        if nudge is None:
            yield
            return
        # Other buffers may be masks or sizes, where the last digit is not noise.
        statistics = [buffer for name, buffer in self.module.named_buffers() if "running_" in name]
        weights = [
            tensor for tensor in (*self.module.parameters(), *statistics) if tensor.is_floating_point()
        ]
        with _restoring_data(weights):
            for tensor in weights:
                tensor.data = torch.from_numpy(nudge(to_array(tensor)))
            yield


@contextmanager
def without_fused_attention() -> Iterator[None]:
    """torch's shortcut for transformers has no ONNX form, and puts zeros at padded positions."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _opened(result: Any) -> Any:
    """With dataclasses as dicts, so that torch's tree functions look inside them."""
    return pytree.tree_map(lambda leaf: _opened(_fields(leaf)) if is_dataclass(leaf) else leaf, result)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _only_tensors(module: torch.nn.Module, args: Any, result: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(_opened(result)) if isinstance(leaf, torch.Tensor))


def to_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())  # as the exporter does
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Parameters, buffers and tensors held as plain attributes, each once."""
    loose = (value for child in module.modules() for value in vars(child).values())
    found = (*module.parameters(), *module.buffers(), *loose)
    return list({id(tensor): tensor for tensor in found if isinstance(tensor, torch.Tensor)}.values())


@contextmanager
def borrowed(module: torch.nn.Module) -> Iterator[None]:
    """Put the module on the CPU with copies of its tensors, and afterwards undo whatever was done to it.

    A deep copy would fail on process groups and weight norm, and leave hooks bound to the old model.
    """
    tensors = tensors_of(module)
    if any(tensor.is_meta or torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise SbnconvError("the model has tensors without values. Load its weights, or run it once, first.")
    modes = [(child, child.training) for child in module.modules() if hasattr(child, "training")]
    attributes = [vars(child) for child in module.modules()]
    caches = (value for own in attributes for value in own.values() if isinstance(value, dict | list))
    containers: list[tuple[Any, Any]] = [(each, each.copy()) for each in (*attributes, *caches)]
    try:
        with _without_gradients(tensors), _restoring_data(tensors):
            for tensor in tensors:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.detach().to("cpu", copy=True)
            yield
    finally:
        for container, contents in containers:
            if isinstance(container, list):
                container[:] = contents
            elif not _has_same_items(container, contents):
                container.clear()
                container.update(contents)
        for child, training in modes:  # TorchScript keeps the flag outside `vars`.
            child.training = training


@contextmanager
def _without_gradients(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """torch.export fails on a gradient that is not of its tensor's type and device."""
    # One that does not fit even now could not be put back.
    saved = [
        (tensor, grad)
        for tensor in tensors
        if tensor.is_leaf
        and (grad := tensor.grad) is not None
        and (grad.dtype, grad.device, grad.shape) == (tensor.dtype, tensor.device, tensor.shape)
    ]
    try:
        for tensor, _ in saved:
            tensor.grad = None
        yield
    finally:
        for tensor, grad in saved:
            tensor.grad = grad


def _has_same_items(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return list(first) == list(second) and all(first[key] is second[key] for key in first)


@contextmanager
def _restoring_data(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Swapping `.data` keeps each tensor's identity, and so ties, optimisers and scripted modules."""
    saved = [tensor.data for tensor in tensors]
    try:
        yield
    finally:
        for tensor, data in zip(tensors, saved, strict=True):
            tensor.data = data


def parameter_names(module: torch.nn.Module) -> list[str]:
    schema = getattr(module.forward, "schema", None)
    if schema is not None:  # TorchScript
        return [argument.name for argument in schema.arguments[1:]]
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(module.forward).parameters.values()
        return [
            each.name
            for each in parameters
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        ]
    return []


def _named_tensors(tree: Any, stem: str, taken: Sequence[str] = ()) -> dict[str, torch.Tensor]:
    """Names tensors by their place: `logits` for a key or field, `output_1` for a position."""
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

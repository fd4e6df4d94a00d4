"""The arguments of a call to a model, as a flat list of named arrays."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from sbnconv._data import Array, Arrays
from sbnconv._source import Call
from sbnconv._torch_compat import pytree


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
        return cls(leaves, structure, list(named_tensors(named, "input")))

    @property
    def arrays(self) -> Arrays:
        return [to_array(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def call_with(self, arrays: Arrays) -> Call:
        return self.call_with_tensors(map(torch.tensor, arrays))  # Copies: a model may write to its input.

    def call_with_tensors(self, tensors: Iterator[torch.Tensor]) -> Call:
        leaves = self.leaves.copy()
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                tensor = next(tensors)
                leaves[index] = torch.view_as_complex(tensor.contiguous()) if leaf.is_complex() else tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return args, kwargs


def to_array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())  # as the exporter does
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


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


def named_tensors(tree: Any, stem: str, taken: Sequence[str] = ()) -> dict[str, torch.Tensor]:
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

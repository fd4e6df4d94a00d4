"""Finds the BatchNorm layers of a graph, frozen ones included."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from sbnconv._onnx.graph import (
    constant_tensor,
    data_index,
    has_one_reader,
    input_of,
    operand,
    operator,
    static_size,
)
from sbnconv._onnx.names import module_class, module_path, node_name, without_call_numbers

_REARRANGING = ("Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


@dataclass(frozen=True, eq=False)
class Site:
    """One use of a layer: a BatchNormalization node, or the chain of arithmetic that a frozen one becomes."""

    name: str
    class_name: str | None
    channels: int | None
    nodes: tuple[ir.Node, ...]


def batchnorm_nodes(model: ir.Model) -> list[Site]:
    """Every BatchNormalization node, also in subgraphs and functions.

    Nodes have one name only if they share their parameters, which makes them uses of one layer.
    """
    nodes = [
        *model.graph.all_nodes(),
        *(node for body in model.functions.values() for node in body.all_nodes()),
    ]
    owners: dict[str, tuple[object, ...]] = {}
    sites = []
    for node in nodes:
        if operator(node) != "BatchNormalization" or len(node.inputs) != 5 or None in node.inputs:
            continue
        if "InstanceNorm" in (module_class(node) or ""):  # One that tracks statistics exports like this.
            continue
        name = node_name(node)
        parameters = tuple(
            value if value is not None and value.is_initializer() else None for value in node.inputs[1:]
        )
        if owners.setdefault(name, parameters) != parameters:
            name = f"{name} ({node.outputs[0].name})"
        sites.append(Site(name, module_class(node), _channels(node), (node,)))
    return sites


def frozen_batchnorms(model: ir.Model, layer_paths: Collection[str]) -> list[Site]:
    """Chains of arithmetic with constants that are a BatchNorm. Constants must have been computed."""
    chains: dict[ir.Node, list[ir.Node]] = {}  # by their last node
    for node in model.graph.all_nodes():
        index = data_index(node)
        if index is None or operator(node) == "BatchNormalization":
            continue
        source = operand(node, index)
        before = source.producer()
        continues = before in chains and has_one_reader(source) and module_path(before) == module_path(node)
        chains[node] = [*chains.pop(before), node] if continues and before else [node]
    sites = []
    for chain in chains.values():
        channels = _constant_channels(chain)
        if channels is not None and _is_frozen_batchnorm(chain, channels, layer_paths):
            name = _declared_path(chain[0], layer_paths)
            sites.append(
                Site(
                    node_name(chain[0]) if name is None else name,
                    module_class(chain[0]),
                    channels,
                    tuple(chain),
                )
            )
    return sites


def _channels(node: ir.Node) -> int | None:
    for index, axis in ((1, 0), (3, 0), (0, 1)):
        value = input_of(node, index)
        tensor = constant_tensor(value) if index else None
        if tensor is not None:
            return tensor.size
        if (
            value is not None
            and value.shape is not None
            and len(value.shape) > axis
            and static_size(value, axis)
        ):
            return static_size(value, axis)
    return None


def _constant_channels(chain: list[ir.Node]) -> int | None:
    """The size of the chain's constants, if each holds one number per channel."""
    tensors = [tensor for node in chain for tensor in map(constant_tensor, node.inputs) if tensor is not None]
    sizes = {tensor.size for tensor in tensors}
    per_channel = all(
        tensor.dtype.is_floating_point() and tensor.size == max(tensor.shape.numpy(), default=1)
        for tensor in tensors
    )
    return max(sizes) if per_channel and len(sizes - {1}) <= 1 else None


def _declared_path(node: ir.Node, layer_paths: Collection[str]) -> str | None:
    path = module_path(node)
    if path is None:
        return None
    return next((each for each in (path, without_call_numbers(path)) if each in layer_paths), None)


def _maps_the_layers_input(first: ir.Node, channels: int) -> bool:
    """Later arithmetic in a layer belongs to its activation, or to statistics that it takes of the batch."""
    node = operand(first, data_index(first) or 0).producer()
    while node is not None and module_path(node) == module_path(first):
        index = data_index(node) if channels > 1 else None  # A layer may scale and shift in several steps.
        if index is None and operator(node) not in _REARRANGING:
            return False
        node = operand(node, index or 0).producer()
    return True


def _is_frozen_batchnorm(chain: list[ir.Node], channels: int, layer_paths: Collection[str]) -> bool:
    first = chain[0]
    if _declared_path(first, layer_paths) is not None:
        return _maps_the_layers_input(first, channels)
    if (class_name := module_class(first)) is not None:
        return "BatchNorm" in class_name.rpartition(".")[2] and _maps_the_layers_input(first, channels)
    # With no record of the module, go by the form: per-channel scale and shift, straight after a convolution.
    source = operand(first, data_index(first) or 0).producer()
    if [operator(node) for node in chain] != ["Mul", "Add"] or source is None:
        return False
    shape = source.outputs[0].shape
    tensors = [tensor for node in chain for tensor in map(constant_tensor, node.inputs) if tensor is not None]
    return (
        operator(source) in ("Conv", "ConvTranspose")
        and shape is not None
        and all(
            len(tensor.shape) >= len(shape) - 1 and tensor.shape[1 - len(shape)] == tensor.size
            for tensor in tensors
        )
    )

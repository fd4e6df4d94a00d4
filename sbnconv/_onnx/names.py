"""The module path that a node came from, as far as its exporter left a trace of it."""

import ast
import re
from itertools import pairwise

import onnx_ir as ir

from sbnconv._onnx.graph import input_of, operator

_SCOPES = "pkg.torch.onnx.name_scopes"
_CLASSES = "pkg.torch.onnx.class_hierarchy"
_TORCHSCRIPT_NODE_NAME = re.compile(r"/(?:(.+)/)?[A-Za-z]+(?:_\d+)?")


class UniqueNames:
    """Hands out names that no value of the model has yet."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = set(ir.convenience.create_value_mapping(model.graph))

    def new(self, wanted: str) -> str:
        name, number = wanted, 0
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name


def module_path(node: ir.Node) -> str | None:
    """Return the innermost module that was running when the node was traced. The model itself is ''."""
    if scopes := _metadata_list(node, _SCOPES):
        return scopes[-2] if len(scopes) > 1 else None
    if match := _TORCHSCRIPT_NODE_NAME.fullmatch(node.name or ""):
        # That exporter writes /layer1/layer1.0/bn1/Mul: a numbered child repeats its parent.
        parts = (match[1] or "").split("/")
        return ".".join(part for part, after in pairwise([*parts, ""]) if not after.startswith(part + "."))
    return None


def module_paths(model: ir.Model) -> set[str]:
    """Return the modules that left nodes in the graph."""
    return {path for node in model.graph.all_nodes() if (path := module_path(node)) is not None}


def module_class(node: ir.Node) -> str | None:
    classes = _metadata_list(node, _CLASSES)
    return classes[-2] if len(classes) > 1 else None


def node_name(node: ir.Node) -> str:
    """Return what the model's author would call the node."""
    index, suffix = (3, ".running_mean") if operator(node) == "BatchNormalization" else (1, ".weight")
    tensor = input_of(node, index)
    tensor_name = (tensor is not None and tensor.name) or ""
    owner = tensor_name.removesuffix(suffix) if tensor_name.endswith(suffix) else None
    path = module_path(node)
    if tensor_name == "running_mean" and path == "":
        return ""  # The model is this one layer.
    # Optimisers merge equal tensors, so a tensor's name counts only inside the module that was running.
    if owner and (not path or owner.startswith(path + ".") or _is_repeat(node, path, owner)):
        return owner
    return path or node.name or node.outputs[0].name or node.op_type


def without_call_numbers(path: str) -> str:
    """Strip the numbers that the TorchScript exporter gives to later calls, as in `bn_1`."""
    return re.sub(r"_\d+(?=\.|$)", "", path)


def _is_repeat(node: ir.Node, path: str, owner: str) -> bool:
    return not node.metadata_props and without_call_numbers(path) == without_call_numbers(owner)


def _metadata_list(node: ir.Node, key: str) -> list[str]:
    try:
        found = ast.literal_eval(node.metadata_props.get(key, "[]"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []
    return found if isinstance(found, list) and all(isinstance(item, str) for item in found) else []

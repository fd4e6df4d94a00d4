"""Recognises a pickled `torch.nn.Module` by its shape, since its class is never imported."""

from typing import Any

from sbnconv._checkpoint.tree import Object, entries_of

COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
COMPILED_CHILD = "_orig_mod"
REGISTRIES = ("_modules", "_parameters", "_buffers")
_GRAPH_MODULE = "torch.fx.graph_module.reduce_graph_module"


def module_attributes(node: Any) -> dict[Any, Any] | None:
    """The `__dict__` of a pickled module. None if `node` is anything else."""
    if not isinstance(node, Object):
        return None
    attributes = node.attributes
    # These two are rebuilt from arguments, and have no state.
    if not attributes and node.args and node.class_name == COMPILED:
        return {"_modules": {COMPILED_CHILD: node.args[0]}, "_parameters": {}, "_buffers": {}}
    if node.args and node.class_name == _GRAPH_MODULE and isinstance(node.args[0], dict):
        attributes = node.args[0]
    registries = (entries_of(attributes.get(name)) for name in REGISTRIES)
    return attributes if all(registry is not None for registry in registries) else None

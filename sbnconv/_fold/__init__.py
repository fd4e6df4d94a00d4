"""Folds BatchNorm into the weights around it, in an ONNX graph. Never imports torch."""

from sbnconv._fold._files import (
    external_data_path,
    external_files,
    load_onnx,
    needs_external_data,
    save_onnx,
)
from sbnconv._fold._graph import operator
from sbnconv._fold._names import drop_debug_metadata, module_paths, node_name
from sbnconv._fold._pass import NOT_IN_GRAPH, FoldResult, fold_model
from sbnconv._fold._shapes import forget_inner_shapes, rename_sizes
from sbnconv._fold._simplify import optimize, set_input_shapes
from sbnconv._fold._sites import Site, batchnorm_nodes

__all__ = [
    "NOT_IN_GRAPH",
    "FoldResult",
    "Site",
    "batchnorm_nodes",
    "drop_debug_metadata",
    "external_data_path",
    "external_files",
    "fold_model",
    "forget_inner_shapes",
    "load_onnx",
    "module_paths",
    "needs_external_data",
    "node_name",
    "operator",
    "optimize",
    "rename_sizes",
    "save_onnx",
    "set_input_shapes",
]

"""Folds BatchNorm into the weights around it, in an ONNX graph. Never imports torch."""

from sbnconv._fold._files import (
    external_data_path,
    external_files,
    load_onnx,
    needs_external_data,
    save_onnx,
)
from sbnconv._fold._pass import NOT_IN_GRAPH, FoldResult, fold_model
from sbnconv._fold._simplify import optimize
from sbnconv._fold._sites import Site, batchnorm_nodes

__all__ = [
    "NOT_IN_GRAPH",
    "FoldResult",
    "Site",
    "batchnorm_nodes",
    "external_data_path",
    "external_files",
    "fold_model",
    "load_onnx",
    "needs_external_data",
    "optimize",
    "save_onnx",
]

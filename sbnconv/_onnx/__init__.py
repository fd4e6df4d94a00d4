"""ONNX files, graphs and shapes, and where the BatchNorm layers are. Never imports torch."""

from sbnconv._onnx.constants import compute_constants
from sbnconv._onnx.dims import Dim, dims_of, product
from sbnconv._onnx.evaluate import Evaluator
from sbnconv._onnx.files import (
    external_data_path,
    external_files,
    load_onnx,
    needs_external_data,
    release_weights,
    save_onnx,
)
from sbnconv._onnx.graph import (
    WEIGHTED,
    add_initializer,
    attribute,
    constant_tensor,
    data_index,
    has_one_reader,
    input_of,
    integers,
    is_constant,
    is_used,
    needed_nodes,
    nodes_that_follow_inputs,
    operand,
    operator,
    readers,
    remove_if_unused,
    replace,
    slices,
    static_size,
)
from sbnconv._onnx.interface import (
    declare_seen_sizes,
    node_with_a_size_written_in,
    open_inputs,
    select_outputs,
)
from sbnconv._onnx.misfits import misfit_layers
from sbnconv._onnx.names import UniqueNames, drop_debug_metadata, module_path, module_paths, node_name
from sbnconv._onnx.opsets import OLDEST_RUNNABLE_OPSET, convert_opset, mend_spatial, opset_of
from sbnconv._onnx.overflow import Overflow, widen_overflows
from sbnconv._onnx.precision import convert_precision, float_type
from sbnconv._onnx.shapes import (
    distinct_unknowns,
    forget_inner_shapes,
    open_negative_sizes,
    rename_sizes,
    same_interface,
)
from sbnconv._onnx.simplify import (
    drop_initializers_from_inputs,
    inline_functions,
    optimize,
    remove_leftovers,
    set_input_shapes,
)
from sbnconv._onnx.sites import Site, batchnorm_nodes, frozen_batchnorms
from sbnconv._onnx.storage import Scaled, is_large_and_narrow, set_storage, storage_of

__all__ = [
    "OLDEST_RUNNABLE_OPSET",
    "WEIGHTED",
    "Dim",
    "Evaluator",
    "Overflow",
    "Scaled",
    "Site",
    "UniqueNames",
    "add_initializer",
    "attribute",
    "batchnorm_nodes",
    "compute_constants",
    "constant_tensor",
    "convert_opset",
    "convert_precision",
    "data_index",
    "declare_seen_sizes",
    "dims_of",
    "distinct_unknowns",
    "drop_debug_metadata",
    "drop_initializers_from_inputs",
    "external_data_path",
    "external_files",
    "float_type",
    "forget_inner_shapes",
    "frozen_batchnorms",
    "has_one_reader",
    "inline_functions",
    "input_of",
    "integers",
    "is_constant",
    "is_large_and_narrow",
    "is_used",
    "load_onnx",
    "mend_spatial",
    "misfit_layers",
    "module_path",
    "module_paths",
    "needed_nodes",
    "needs_external_data",
    "node_name",
    "node_with_a_size_written_in",
    "nodes_that_follow_inputs",
    "open_inputs",
    "open_negative_sizes",
    "operand",
    "operator",
    "opset_of",
    "optimize",
    "product",
    "readers",
    "release_weights",
    "remove_if_unused",
    "remove_leftovers",
    "rename_sizes",
    "replace",
    "same_interface",
    "save_onnx",
    "select_outputs",
    "set_input_shapes",
    "set_storage",
    "slices",
    "static_size",
    "storage_of",
    "widen_overflows",
]

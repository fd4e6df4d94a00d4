"""ONNX files, graphs and shapes, and where the BatchNorm layers are. Never imports torch."""

from sbnconv._onnx.files import (
    external_data_path,
    external_files,
    load_onnx,
    needs_external_data,
    release_weights,
    save_onnx,
)
from sbnconv._onnx.graph import (
    REARRANGING,
    WEIGHTED,
    Array,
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
    widens_weights,
)
from sbnconv._onnx.interface import (
    declare_seen_sizes,
    make_dynamic,
    node_with_a_size_written_in,
    select_outputs,
)
from sbnconv._onnx.names import UniqueNames, module_path, module_paths, node_name
from sbnconv._onnx.opsets import OLDEST_RUNNABLE_OPSET, convert_opset, mend_spatial, opset_of
from sbnconv._onnx.precision import Overflow, convert_precision, float_type, widen_overflows
from sbnconv._onnx.shapes import (
    Dim,
    dims_of,
    distinct_unknowns,
    forget_inner_shapes,
    open_negative_sizes,
    product,
    rename_sizes,
    same_interface,
)
from sbnconv._onnx.simplify import (
    compute_constants,
    drop_initializers_from_inputs,
    evaluate,
    inline_functions,
    optimize,
    remove_leftovers,
    set_input_shapes,
)
from sbnconv._onnx.sites import Site, batchnorm_nodes, frozen_batchnorms, misfit_layers

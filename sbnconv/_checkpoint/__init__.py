"""Checkpoint files to and from an inert tree, without torch and without running anything in them."""

from sbnconv._checkpoint import dtypes, limits
from sbnconv._checkpoint.damage import parsing
from sbnconv._checkpoint.data import CHUNK, Data, File, Memory
from sbnconv._checkpoint.devices import HOST_SCALARS, belongs_on_cpu, move_tensors, parse_device
from sbnconv._checkpoint.formats import (
    checkpoint_files,
    is_onnx_file,
    output_format,
    read_checkpoint,
    write_checkpoint,
)
from sbnconv._checkpoint.formats.arrays import is_array
from sbnconv._checkpoint.formats.folders import MISSING_RANK
from sbnconv._checkpoint.formats.opened import read_json
from sbnconv._checkpoint.formats.torch_zip import corrupt
from sbnconv._checkpoint.repickle import copy_tree, pickle_tree
from sbnconv._checkpoint.tensors import REBUILDER_NAMES, dense_tensor, plain_tensor
from sbnconv._checkpoint.tree import (
    COMPILED,
    COMPILED_CHILD,
    NO_STATE,
    ONNX,
    REGISTRIES,
    TORCH_ZIP,
    Checkpoint,
    Form,
    Format,
    Global,
    Object,
    Storage,
    Tensor,
    View,
    count_devices,
    entries_of,
    key_text,
    module_attributes,
    outside_tensors,
    span_of,
    tensors_in,
    walk,
)
from sbnconv._checkpoint.values import numpy_dtype, read_array, replace_values, stored_values
from sbnconv._checkpoint.weight_sets import (
    STATISTICS,
    VECTORS,
    Fragment,
    WeightSet,
    candidates,
    find_fragment,
    find_weight_sets,
    foreign_layers,
    select,
    select_one,
)

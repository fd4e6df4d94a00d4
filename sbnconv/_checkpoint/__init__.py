"""Checkpoint files to and from an inert tree, without torch and without running anything in them."""

from sbnconv._checkpoint import dtypes, limits, repickle
from sbnconv._checkpoint.arrays import is_array
from sbnconv._checkpoint.damage import parsing, unreadable
from sbnconv._checkpoint.data import CHUNK, Data, File, Memory
from sbnconv._checkpoint.devices import HOST_SCALARS, belongs_on_cpu, move_tensors, parse_device
from sbnconv._checkpoint.file_format import ONNX, TORCH_ZIP, Format
from sbnconv._checkpoint.formats import (
    checkpoint_files,
    is_onnx_file,
    output_format,
    read_checkpoint,
    write_checkpoint,
)
from sbnconv._checkpoint.formats.distributed import MISSING_RANK
from sbnconv._checkpoint.formats.source import read_json
from sbnconv._checkpoint.formats.torch_zip import corrupt
from sbnconv._checkpoint.key_names import foreign_layers
from sbnconv._checkpoint.pickled_modules import COMPILED, COMPILED_CHILD, REGISTRIES, module_attributes
from sbnconv._checkpoint.repickle import copy_tree, pickle_tree
from sbnconv._checkpoint.tensors import REBUILDER_NAMES, dense_tensor, plain_tensor
from sbnconv._checkpoint.traversal import count_devices, key_text, outside_tensors, tensors_in, walk
from sbnconv._checkpoint.tree import (
    NO_STATE,
    Checkpoint,
    Form,
    Global,
    Object,
    Storage,
    Tensor,
    View,
    entries_of,
)
from sbnconv._checkpoint.values import numpy_dtype, read_array, read_view, replace_values, stored_values
from sbnconv._checkpoint.weight_sets import (
    Fragment,
    WeightSet,
    candidates,
    find_fragment,
    find_weight_sets,
    select,
    select_one,
)

__all__ = [
    "CHUNK",
    "COMPILED",
    "COMPILED_CHILD",
    "HOST_SCALARS",
    "MISSING_RANK",
    "NO_STATE",
    "ONNX",
    "REBUILDER_NAMES",
    "REGISTRIES",
    "TORCH_ZIP",
    "Checkpoint",
    "Data",
    "File",
    "Form",
    "Format",
    "Fragment",
    "Global",
    "Memory",
    "Object",
    "Storage",
    "Tensor",
    "View",
    "WeightSet",
    "belongs_on_cpu",
    "candidates",
    "checkpoint_files",
    "copy_tree",
    "corrupt",
    "count_devices",
    "dense_tensor",
    "dtypes",
    "entries_of",
    "find_fragment",
    "find_weight_sets",
    "foreign_layers",
    "is_array",
    "is_onnx_file",
    "key_text",
    "limits",
    "module_attributes",
    "move_tensors",
    "numpy_dtype",
    "output_format",
    "outside_tensors",
    "parse_device",
    "parsing",
    "pickle_tree",
    "plain_tensor",
    "read_array",
    "read_checkpoint",
    "read_json",
    "read_view",
    "repickle",
    "replace_values",
    "select",
    "select_one",
    "stored_values",
    "tensors_in",
    "unreadable",
    "walk",
    "write_checkpoint",
]

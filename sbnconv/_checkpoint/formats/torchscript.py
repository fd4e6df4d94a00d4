"""What `torch.jit.save` writes. Its modules are read as a state_dict with class names."""

import re

from sbnconv._checkpoint.formats import torch_zip
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.traversal import walk
from sbnconv._checkpoint.tree import Checkpoint, Object, Tensor
from sbnconv._text import join_path

_MANGLING = re.compile(r"^__torch__\.|___torch_mangle_\d+\.")


def matches(source: OpenedFile) -> bool:
    return source.has_record("constants.pkl") and source.has_record("data.pkl")


def read(source: OpenedFile) -> Checkpoint:
    checkpoint = Checkpoint({}, unwritable="it is TorchScript, whose layers are compiled code")
    # Freezing and tracing turn tensors into constants of the code.
    others = list(torch_zip.read_archive(source.archive, "constants").root)
    script = torch_zip.read_archive(source.archive).root
    for path, node in walk(script, lambda node: not isinstance(node, Tensor)):
        if isinstance(node, Tensor):
            others.append(node)
        elif isinstance(node, Object) and node.class_name.startswith("__torch__."):
            checkpoint.class_names[path] = _MANGLING.sub("", node.class_name)
            for name, value in node.attributes.items():
                if isinstance(value, Tensor):
                    checkpoint.root[join_path(path, name)] = value
    named = set(checkpoint.root.values())
    if constants := [tensor for tensor in others if tensor not in named]:
        checkpoint.root["<constants>"] = constants
    return checkpoint

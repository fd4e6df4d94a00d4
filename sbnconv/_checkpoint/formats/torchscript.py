"""What `torch.jit.save` writes, frozen or not, and for mobile. Read as a state_dict with class names."""

import re
from collections.abc import Iterator
from typing import Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.formats import torch_zip
from sbnconv._checkpoint.formats.archive import Archive
from sbnconv._checkpoint.formats.script_calls import batch_norm_calls
from sbnconv._checkpoint.formats.source import OpenedFile
from sbnconv._checkpoint.key_names import ROLES
from sbnconv._checkpoint.traversal import outside_tensors, tensors_in, walk
from sbnconv._checkpoint.tree import Checkpoint, Object, Tensor
from sbnconv._text import byte_size, join_path

_MANGLING = re.compile(r"^__torch__\.|___torch_mangle_\d+\.")


def matches(source: OpenedFile) -> bool:
    return source.has_record("constants.pkl") and source.has_record("data.pkl")


def read(source: OpenedFile) -> Checkpoint:
    checkpoint = Checkpoint({}, unwritable="it is TorchScript, whose layers are compiled code")
    # Freezing and tracing turn tensors into constants of the code.
    constants = torch_zip.read_archive(source.archive, "constants").root
    script = torch_zip.read_archive(source.archive).root
    _add_modules(checkpoint, script)
    _add_frozen_layers(checkpoint, source.archive, constants)
    named = set(checkpoint.root.values())
    if others := [tensor for _, tensor in tensors_in([constants, script]) if tensor not in named]:
        checkpoint.root["<constants>"] = others
    return checkpoint


def _add_modules(checkpoint: Checkpoint, script: Any) -> None:
    for path, node in walk(script, outside_tensors):
        if isinstance(node, Object) and node.class_name.startswith("__torch__."):
            checkpoint.class_names[path] = _MANGLING.sub("", node.class_name)
            for name, value in node.attributes.items():
                if isinstance(value, Tensor):
                    checkpoint.root[join_path(path, name)] = value


def _add_frozen_layers(checkpoint: Checkpoint, archive: Archive, constants: Any) -> None:
    """Freezing loses the layers' names, so each call on constants becomes a numbered layer."""
    by_name = {f"CONSTANTS.c{at}": value for at, value in enumerate(constants) if isinstance(value, Tensor)}
    number = 0
    for arguments in _calls(archive):
        given = {role: text for role, text in zip(ROLES, arguments[1:], strict=False) if text != "None"}
        if not given or not all(text in by_name for text in given.values()):
            checkpoint.hidden_layers = "its code calls batch_norm on tensors that are not named as a layer's"
            continue
        path = f"batch_norm_{number}"
        number += 1
        checkpoint.class_names[path] = "torch.batch_norm"
        checkpoint.root |= {join_path(path, role): by_name[text] for role, text in given.items()}


def _calls(archive: Archive) -> Iterator[list[str]]:
    searched = 0
    for name in archive.names:
        if re.fullmatch(r"code/.*\.py", name) and b"batch_norm" in (code := archive.checked(name).read()):
            searched += len(code)
            if searched > limits.CODE_BYTES:
                raise limits.exceeded(f"its code is larger than {byte_size(limits.CODE_BYTES)}")
            yield from batch_norm_calls(code.decode("latin-1"))

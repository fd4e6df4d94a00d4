"""What `torch.jit.save` and `torch.package` write. The weights are read, and no code is compiled."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from sbnconv._checkpoint import limits
from sbnconv._checkpoint.damage import unsupported
from sbnconv._checkpoint.formats.archive import Archive
from sbnconv._checkpoint.formats.opened import OpenedFile
from sbnconv._checkpoint.formats.torch_zip import read_archive, storage_loader
from sbnconv._checkpoint.key_names import ROLES
from sbnconv._checkpoint.traversal import outside_tensors, tensors_in, walk
from sbnconv._checkpoint.tree import Checkpoint, Object, Tensor
from sbnconv._checkpoint.unpickle import Unpickler
from sbnconv._text import byte_size, join_path

_MANGLING = re.compile(r"^__torch__\.|___torch_mangle_\d+\.")

_TOKEN = (
    r"""(?P<call>\b(?:torch|ops\.\w{1,40})\.\w{0,40}batch_norm\w{0,40}\()"""
    r"""|(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<comma>,)|"(?:[^"\\\n]|\\.)*+"?"""
)
_ARGUMENTS = 5
# Longer arguments are expressions, which are of no use.
_MAX_ARGUMENT_LENGTH = 40

_PICKLE_STARTS = (b"\x80\x03", b"\x80\x04")


def is_torchscript(opened: OpenedFile) -> bool:
    return opened.has_record("constants.pkl") and opened.has_record("data.pkl")


def read_torchscript(opened: OpenedFile) -> Checkpoint:
    """Read a script, frozen or not, or for mobile, as a state_dict with class names."""
    checkpoint = Checkpoint({}, unwritable="it is TorchScript, whose layers are compiled code")
    # Freezing and tracing turn tensors into constants of the code.
    constants = read_archive(opened.archive, "constants").root
    script = read_archive(opened.archive).root
    _add_modules(checkpoint, script)
    _add_frozen_layers(checkpoint, opened.archive, constants)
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
            if searched > limits.MAX_CODE_BYTES:
                raise limits.exceeded(f"its code is larger than {byte_size(limits.MAX_CODE_BYTES)}")
            yield from batch_norm_calls(code.decode("latin-1"))


def batch_norm_calls(code: str) -> Iterator[list[str]]:
    """Find the calls in TorchScript's code, as text. Gives the input, weight, bias, mean and variance."""
    # For each open bracket, where its arguments start. None if it belongs to anything else.
    brackets: list[list[int] | None] = []
    for token in re.finditer(_TOKEN, code):
        if token.lastgroup in ("call", "open"):
            brackets.append([token.end()] if token.lastgroup == "call" else None)
        elif token.lastgroup and brackets:
            if (starts := brackets[-1]) is not None and len(starts) <= _ARGUMENTS:
                starts.append(token.end())
            if token.lastgroup == "close" and brackets.pop() and starts:
                spans = pairwise(starts)
                yield [
                    code[start : min(end - 1, start + _MAX_ARGUMENT_LENGTH)].strip() for start, end in spans
                ]


def is_package(opened: OpenedFile) -> bool:
    return opened.has_record(".data/extern_modules")


def read_package(opened: OpenedFile) -> Checkpoint:
    archive = opened.archive
    load_storage = storage_loader(archive, ".data/{}.storage")
    checkpoint = Checkpoint({}, unwritable="it is a torch.package archive, which holds code too")

    def persistent(identifier: Any) -> Any:
        if identifier[0] != "reduce_package":
            return load_storage(identifier)
        checkpoint.hidden_layers = "part of it is a traced or scripted module, which only torch.package opens"
        return Object(identifier[-2], tuple(identifier[-1]))

    # A pickle may have any name.
    for name in (name for name in archive.names if not name.startswith(".data/")):
        record = archive.record(name)
        if record.size > 2 and record.read(0, 2) in _PICKLE_STARTS:
            with archive.open(name) as file:
                key = name.removesuffix(".pkl").replace("/", ".")
                checkpoint.root[key] = Unpickler(persistent).load(file)
    if not checkpoint.root:
        raise unsupported("it is a torch.package archive without a pickle")
    return checkpoint

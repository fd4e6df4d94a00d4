"""Files that hold code too: TorchScript, `torch.package` and `.pt2`. Only their weights are read."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from sbnconv._checkpoint import dtypes, limits
from sbnconv._checkpoint.damage import unsupported
from sbnconv._checkpoint.data import Data
from sbnconv._checkpoint.formats.archive import Archive
from sbnconv._checkpoint.formats.opened import OpenedFile, read_json
from sbnconv._checkpoint.formats.torch_zip import read_archive, storage_loader
from sbnconv._checkpoint.tensors import dense_tensor, meta_tensor
from sbnconv._checkpoint.tree import Checkpoint, Object, Tensor, entries_of, outside_tensors, tensors_in, walk
from sbnconv._checkpoint.unpickle import unpickle
from sbnconv._checkpoint.weight_sets import VECTORS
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

# Until torch 2.7 the archive had no folders, and one program.
_OLD_GRAPH = "serialized_exported_program.json"
_FAKE_TENSOR = "torch._export.serde.serialize._reconstruct_fake_tensor"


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
    """Add a numbered layer for each call on constants, since freezing loses the layers' names."""
    by_name = {f"CONSTANTS.c{at}": value for at, value in enumerate(constants) if isinstance(value, Tensor)}
    number = 0
    for arguments in _calls(archive):
        given = {role: text for role, text in zip(VECTORS, arguments[1:], strict=False) if text != "None"}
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
                checkpoint.root[key] = unpickle(file, persistent).root
    if not checkpoint.root:
        raise unsupported("it is a torch.package archive without a pickle")
    return checkpoint


def is_pt2(opened: OpenedFile) -> bool:
    return opened.has_record("archive_format") or opened.has_record(_OLD_GRAPH)


def read_pt2(opened: OpenedFile) -> Checkpoint:
    """Read what `torch.export.save` wrote, as a state_dict with class names."""
    archive = opened.archive
    archive.require_little_endian()
    programs = _programs(archive)
    if not programs:
        raise unsupported(
            "it is a .pt2 archive without an exported program, such as AOTInductor's",
            "Pass a file from torch.export.save, or the model's weights.",
        )
    checkpoint = Checkpoint({}, unwritable="it is an exported program, whose layers are traced operators")
    for name, (graph_record, weights, constants) in programs.items():
        if constants:
            weights["<constants>"] = list(constants.values())
        prefix = f"{name}." if len(programs) > 1 else ""
        checkpoint.root |= {name: weights} if prefix else weights
        graph = archive.checked(graph_record)
        nodes = read_json(graph, graph_record)["graph_module"]["graph"]["nodes"]
        checkpoint.class_names |= {prefix + path: name for path, name in _classes(nodes).items()}
        # By its text, so that the branches of a `torch.cond` count too.
        if re.search(rb'"target": ?"[\w.]{0,80}batch_norm', graph.read()):
            checkpoint.hidden_layers = "its graph calls batch_norm on tensors that are not named as a layer's"
    return checkpoint


def _programs(archive: Archive) -> dict[str, tuple[str, dict[str, Any], dict[str, Any]]]:
    """Give each program's graph record, weights and constants, by its name."""
    if _OLD_GRAPH in archive:
        weights, constants = (_old_payloads(archive, kind) for kind in ("state_dict", "constants"))
        return {"model": (_OLD_GRAPH, weights, constants)}
    names = [found[1] for name in archive.names if (found := re.fullmatch(r"models/(.*)\.json", name))]
    return {
        name: (
            f"models/{name}.json",
            _payloads(archive, "weights", name),
            _payloads(archive, "constants", name),
        )
        for name in names
    }


def _old_payloads(archive: Archive, kind: str) -> dict[str, Any]:
    """Read the weights or constants of torch 2.7 or earlier. At first they were misnamed `.json`."""
    names = [name for suffix in (".pt", ".json") if (name := f"serialized_{kind}{suffix}") in archive]
    return _saved_dict(archive.record(names[0])) if names else {}


def _payloads(archive: Archive, kind: str, program: str) -> dict[str, Any]:
    folder = f"data/{kind}/"
    if f"{folder}{program}.pt" in archive:  # torch 2.8 saved one state_dict
        return _saved_dict(archive.record(f"{folder}{program}.pt"))
    name = f"{folder}{program}_{kind}_config.json"
    payloads = {}
    for key, entry in read_json(archive.checked(name), name)["config"].items():
        meta = entry["tensor_meta"]
        if meta is not None:  # else it is a script object, not a tensor
            record = archive.record(folder + entry["path_name"])
            payloads[key] = _saved(record) if entry["use_pickle"] else _raw(record, meta)
    return payloads


def _saved(record: Data) -> Any:
    return read_archive(Archive(record)).root


def _saved_dict(record: Data) -> dict[str, Any]:
    entries = (entries_of(_saved(record)) or {}) if record.size else {}
    return {key: _without_fake(value) for key, value in entries.items()}


def _without_fake(node: Any) -> Any:
    """Turn a fake tensor, which was pickled as its description in JSON, into a meta tensor."""
    if not (isinstance(node, Object) and node.class_name == _FAKE_TENSOR):
        return node
    text = node.args[0]
    return _without_data(json.loads(text.args[0] if isinstance(text, Object) else text))


def _raw(record: Data, meta: dict[str, Any]) -> Object:
    kind, index, shape = meta["device"]["type"], meta["device"]["index"], _numbers(meta["sizes"])
    if kind == "meta" or (not record.size and all(shape)):
        return _without_data(meta)
    (offset,) = _numbers([meta["storage_offset"]])
    device = f"{kind}" if index is None else f"{kind}:{index}"
    return dense_tensor(record, _dtype(meta), shape, _numbers(meta["strides"]), offset, device)


def _without_data(meta: dict[str, Any]) -> Object:
    return meta_tensor(_dtype(meta), _numbers(meta["sizes"]))


def _dtype(meta: dict[str, Any]) -> str:
    if meta["dtype"] not in dtypes.BY_PT2:
        raise unsupported("it holds a tensor of an unknown dtype", "Try a newer sbnconv.")
    return dtypes.BY_PT2[meta["dtype"]].name


def _numbers(sizes: list[dict[str, Any]]) -> list[int]:
    """Read sizes. A symbolic one has the example's as its hint."""
    return [size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"] for size in sizes]


def _classes(nodes: list[dict[str, Any]]) -> dict[str, str]:
    """Read each module's class from the nodes that were traced inside it, as `key,path,class;...`."""
    frames = (frame for node in nodes for frame in node["metadata"].get("nn_module_stack", "").split(";"))
    return {parts[1]: parts[2] for frame in frames if len(parts := frame.split(",")) == 3}

"""What `torch.export.save` writes. Its weights are read as a state_dict with class names."""

import json
import re
from typing import Any, NamedTuple

from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.damage import unsupported
from sbnconv._checkpoint.data import Data
from sbnconv._checkpoint.formats import torch_zip
from sbnconv._checkpoint.formats.archive import Archive
from sbnconv._checkpoint.formats.opened import OpenedFile, read_json
from sbnconv._checkpoint.tensors import dense_tensor, meta_tensor
from sbnconv._checkpoint.tree import Checkpoint, Object, entries_of

# Until torch 2.7 the archive had no folders, and one program.
_OLD_GRAPH = "serialized_exported_program.json"
_FAKE_TENSOR = "torch._export.serde.serialize._reconstruct_fake_tensor"


class _Program(NamedTuple):
    graph_record: str
    weights: dict[str, Any]
    constants: dict[str, Any]


def is_pt2(opened: OpenedFile) -> bool:
    return opened.has_record("archive_format") or opened.has_record(_OLD_GRAPH)


def read_pt2(opened: OpenedFile) -> Checkpoint:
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


def _programs(archive: Archive) -> dict[str, _Program]:
    if _OLD_GRAPH in archive:
        weights, constants = (_old_payloads(archive, kind) for kind in ("state_dict", "constants"))
        return {"model": _Program(_OLD_GRAPH, weights, constants)}
    names = [found[1] for name in archive.names if (found := re.fullmatch(r"models/(.*)\.json", name))]
    return {
        name: _Program(
            f"models/{name}.json", _payloads(archive, "weights", name), _payloads(archive, "constants", name)
        )
        for name in names
    }


def _old_payloads(archive: Archive, kind: str) -> dict[str, Any]:
    """The earliest releases called these `.json`, though `torch.save` wrote them."""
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
    return torch_zip.read_archive(Archive(record)).root


def _saved_dict(record: Data) -> dict[str, Any]:
    entries = (entries_of(_saved(record)) or {}) if record.size else {}
    return {key: _without_fake(value) for key, value in entries.items()}


def _without_fake(node: Any) -> Any:
    """A fake tensor was pickled as its description in JSON."""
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
    """A symbolic size has the example's as its hint."""
    return [size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"] for size in sizes]


def _classes(nodes: list[dict[str, Any]]) -> dict[str, str]:
    """Each node records the modules that it was traced inside, as `key,path,class;...`."""
    frames = (frame for node in nodes for frame in node["metadata"].get("nn_module_stack", "").split(";"))
    return {parts[1]: parts[2] for frame in frames if len(parts := frame.split(",")) == 3}

"""What `torch.export.save` writes. Its weights are read as a state_dict with class names."""

import re
from typing import Any

from sbnconv._checkpoint import dtypes
from sbnconv._checkpoint.formats import torch_zip
from sbnconv._checkpoint.formats.archive import Archive
from sbnconv._checkpoint.formats.source import OpenedFile, read_json
from sbnconv._checkpoint.tensors import dense_tensor
from sbnconv._checkpoint.tree import Checkpoint, Tensor, entries_of
from sbnconv._errors import SbnconvError


def matches(source: OpenedFile) -> bool:
    return source.has_record("archive_format")


def read(source: OpenedFile) -> Checkpoint:
    archive = source.archive
    archive.require_little_endian()
    programs = [found[1] for name in archive.names if (found := re.fullmatch(r"models/(.*)\.json", name))]
    if not programs:
        raise SbnconvError(
            "it is a .pt2 archive without an exported program, such as AOTInductor's. "
            "Pass a file from torch.export.save, or the model's weights."
        )
    checkpoint = Checkpoint({}, unwritable="it is an exported program, whose layers are traced operators")
    for program in programs:
        weights = _payloads(archive, "weights", program)
        if constants := _payloads(archive, "constants", program):
            weights["<constants>"] = list(constants.values())
        prefix = f"{program}." if len(programs) > 1 else ""
        checkpoint.root |= {program: weights} if prefix else weights
        checkpoint.class_names |= {prefix + path: name for path, name in _classes(archive, program).items()}
    return checkpoint


def _payloads(archive: Archive, kind: str, program: str) -> dict[str, Any]:
    folder = f"data/{kind}/"
    if f"{folder}{program}.pt" in archive:  # torch 2.8 saved one state_dict
        return entries_of(_saved(archive, f"{folder}{program}.pt")) or {}
    name = f"{folder}{program}_{kind}_config.json"
    payloads = {}
    for key, entry in read_json(archive.checked(name), name)["config"].items():
        record, meta = folder + entry["path_name"], entry["tensor_meta"]
        if meta is None:  # a script object, not a tensor
            continue
        payloads[key] = _saved(archive, record) if entry["use_pickle"] else _raw(archive, record, meta)
    return payloads


def _saved(archive: Archive, record: str) -> Any:
    return torch_zip.read_archive(Archive(archive.record(record))).root


def _raw(archive: Archive, record: str, meta: dict[str, Any]) -> Tensor:
    kind, index = meta["device"]["type"], meta["device"]["index"]
    return dense_tensor(
        archive.record(record),
        dtypes.BY_PT2[meta["dtype"]].name,
        [size["as_int"] for size in meta["sizes"]],
        [step["as_int"] for step in meta["strides"]],
        meta["storage_offset"]["as_int"],
        f"{kind}" if index is None else f"{kind}:{index}",
    )


def _classes(archive: Archive, program: str) -> dict[str, str]:
    """Each node records the modules that it was traced inside, as `key,path,class;...`."""
    name = f"models/{program}.json"
    nodes = read_json(archive.checked(name), name)["graph_module"]["graph"]["nodes"]
    frames = (frame for node in nodes for frame in node["metadata"].get("nn_module_stack", "").split(";"))
    return {parts[1]: parts[2] for frame in frames if len(parts := frame.split(",")) == 3}

"""Turns part of an inert tree into real objects, on the CPU. This is where a file's code can run."""

import builtins
import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from sbnconv import _progress
from sbnconv._checkpoint import Data, Storage, corrupt, move_tensors, pickle_tree
from sbnconv._log import quiet
from sbnconv._torch_compat import typed_storage, validate_loaded_sparse_tensors

_MOVED = {"torch.tensor": "torch._tensor", "dill.dill": "dill._dill"}


def materialise(node: Any, substitutes: Mapping[Any, Any] | None = None) -> Any:
    """Unpickles our own serialisation of `node`, so that what runs is exactly what the tree shows.

    Args:
        node: A copy from `copy_tree`, since its tensors are tagged for the CPU.
        substitutes: Nodes to load in place of others.
    """
    move_tensors(node, "cpu")
    storages: list[Storage] = []

    def storage_id(storage: Storage) -> int:
        storages.append(storage)
        return len(storages) - 1

    instructions = pickle_tree(node, storage_id, substitutes)
    sources = dict.fromkeys(storage.data for storage in storages)
    with _progress.task("Loading weights", sum(data.size for data in sources)) as advance:
        loaded = {data: _read(data, node, advance) for data in sources}

    # dill's names. The globals of the script that saved a class are never those of this process.
    script = {"__name__": "__main__", "__builtins__": builtins}
    special = {
        ("__builtin__", "__main__"): script,
        ("__main__", "__dict__"): script,
        ("__builtin__", "NoneType"): type(None),
    }

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> Any:
            storage = storages[pid]
            dtype = getattr(torch, storage.dtype or "uint8")
            return typed_storage(loaded[storage.data], dtype)

        def find_class(self, module: str, name: str) -> Any:
            if (module, name) in special:
                return special[module, name]
            return super().find_class(_MOVED.get(module, module), name)

    with quiet():  # torch's deprecations of what old files hold
        result = Unpickler(io.BytesIO(instructions), encoding="latin-1").load()
        validate_loaded_sparse_tensors()
    return result


def _read(data: Data, root: Any, advance: _progress.Advance) -> torch.UntypedStorage:
    tensor = torch.empty(data.size, dtype=torch.uint8)
    buffer = memoryview(tensor.numpy().data)
    position = crc = 0
    for chunk in data.chunks():
        buffer[position : position + len(chunk)] = chunk
        position += len(chunk)
        crc = zlib.crc32(chunk, crc)
        advance(len(chunk))
    if not data.intact_given(crc):
        raise corrupt(root, data)
    return tensor.untyped_storage()

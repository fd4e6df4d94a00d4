"""Turns part of an inert tree into real objects, on the CPU. This is where a file's code can run."""

import builtins
import io
import logging
import pickle
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sbnconv import _progress
from sbnconv._caller import option
from sbnconv._checkpoint import (
    Checkpoint,
    Data,
    Object,
    Storage,
    copy_tree,
    corrupt,
    move_tensors,
    pickle_tree,
    tensors_in,
)
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import (
    Change,
    Goal,
    add_missing_defaults,
    apply_changes,
    decide,
    disarm_wrappers,
    find_modules,
    layers_among,
    replace_foreign_classes,
    unwrap,
)
from sbnconv._log import quiet
from sbnconv._model.trust import unreviewed_names
from sbnconv._torch_compat import typed_storage, validate_loaded_sparse_tensors
from sbnconv._user_code import make_importable, require

logger = logging.getLogger(__name__)

_MOVED = {"torch.tensor": "torch._tensor", "dill.dill": "dill._dill"}


def load_pickled(node: Object, *, trust: bool) -> tuple[torch.nn.Module, dict[str, torch.nn.Module]]:
    """Unpickle a model without its wrappers, for one CPU process. Also gives its layers by their paths.

    Args:
        node: A model in a checkpoint's tree. It is not changed.
        trust: Whether it may import and run code that is not on the reviewed list.
    """
    node = copy_tree(node)
    found = find_modules({"": node})
    add_missing_defaults(found)
    layers = layers_among(found)
    foreign = (decide(layer, Goal("sync")) for layer in layers if layer.family and layer.family.package)
    apply_changes([decision for decision in foreign if isinstance(decision, Change)])
    for layer in layers:
        if "process_group" in layer.attributes:  # this process has none to restore
            layer.attributes["process_group"] = None
    substitutes = disarm_wrappers(found, vars(torch.nn.Module()))
    replace_foreign_classes(node, "sync", substitutes)
    wanted = (unwrap(node), {layer.name: layer.module for layer in layers})
    names = unreviewed_names(wanted, substitutes)
    if local := [name for name in names if name.startswith("__main__.") and name != "__main__.__dict__"]:
        raise SbnconvError(
            f"the model needs {', '.join(names)}, and {local[0]} was defined in the script that saved it, so "
            f"not even {trust_option()} can import it. Pass {_use_model()}."
        )
    if names and not trust:
        raise SbnconvError(
            f"loading the model would import and run code that sbnconv has not reviewed: {', '.join(names)}. "
            f"Pass {trust_option()} if you trust the file, or {_use_model()}."
        )
    if names:
        logger.debug("Trusting %s", ", ".join(names))
        make_importable(Path.cwd())
    for package in {name.partition(".")[0] for name in names} & {"dill", "cloudpickle"}:
        require(package, "loading this model")  # They save a class by value, as calls of their functions.
    try:
        loaded: tuple[torch.nn.Module, dict[str, torch.nn.Module]] = materialise(wanted, substitutes)
    except SbnconvError:
        raise
    except Exception as error:
        raise SbnconvError(
            f"the model cannot be loaded ({describe(error)}). Run from the folder that holds its code, with "
            f"the packages and versions that saved it, or pass {_use_model()}."
        ) from error
    return loaded


def load_program(checkpoint: Checkpoint, *, trust: bool) -> Any:
    """Load TorchScript or an ExportedProgram with torch's own loader."""
    if not trust:
        raise SbnconvError(
            f"it is a {checkpoint.format.program} program, and loading it runs the code inside. "
            f"Pass {trust_option()} if you trust the file, or {_use_model()}."
        )
    for _, tensor in tensors_in(checkpoint.root):  # torch does not look at checksums.
        if tensor.view and not tensor.view.storage.data.intact():
            raise corrupt(checkpoint.root, tensor.view.storage.data)
    assert checkpoint.data is not None
    try:
        with quiet(), checkpoint.data.stream() as file:
            if checkpoint.format.loader == "torch.jit.load":
                return torch.jit.load(file, map_location="cpu")
            return torch.export.load(file)
    except Exception as error:
        raise SbnconvError(
            f"this torch cannot load the program ({describe(error)}). Use the version that saved it, or pass "
            f"{_use_model()}."
        ) from error


def trust_option() -> str:
    return option("--trust", "trust=True")


def _use_model() -> str:
    return f"{option('--model FILE.py', 'model=FILE.py')}, which takes only the tensors from this file"


def materialise(node: Any, substitutes: Mapping[Any, Any] | None = None) -> Any:
    """Unpickle our own serialisation of `node`, so that what runs is exactly what the tree shows.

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

"""One small model, saved in every format by the library that owns the format."""

import gzip
import io
import json
import pickle
import struct
import tarfile
import warnings
import zipfile

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import torch.package
from torch import nn


def small_model():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    model(torch.randn(4, 3, 8, 8))
    return model.eval()


def _sharded(model, path):
    """The BatchNorm layer spans both shards."""
    path.mkdir()
    state = model.state_dict()
    keys, weight_map = list(state), {}
    for number, part in enumerate((keys[:4], keys[4:]), 1):
        name = f"model-{number:05}-of-00002.safetensors"
        safetensors.torch.save_file({key: state[key] for key in part}, path / name)
        weight_map |= dict.fromkeys(part, name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _gzipped(model, path):
    with gzip.open(path, "wb") as file:
        torch.save(model, file)


def _exported(model, path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(model, (torch.randn(2, 3, 8, 8),)), file)


def _packaged(model, path):
    with torch.package.PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", model)


def _npz(model, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **{key: value.numpy() for key, value in model.state_dict().items()})


class OldPickler(pickle.Pickler):
    """Pickles a parameter as torch 0.3 did: empty, and then with a state."""

    def reducer_override(self, value):
        if type(value) is not nn.Parameter:
            return NotImplemented
        return nn.Parameter, (), (value.data, None, None, value.requires_grad, False)


def _tar(model, path):
    """No release that writes this format still installs, so the tests check it with `torch.load`."""
    tensors, body = [], io.BytesIO()

    class Pickler(OldPickler):
        def persistent_id(self, value):
            if type(value) is torch.Tensor:
                tensors.append(value)
                return str(len(tensors))
            return None

    Pickler(body, 2).dump(model)
    storages = described = pickle.dumps(len(tensors), 2)
    for key, tensor in enumerate(tensors, 1):
        kind = torch.FloatStorage if tensor.is_floating_point() else torch.LongStorage
        storages += pickle.dumps((-key, "cpu", kind), 2) + struct.pack("<q", tensor.numel())
        storages += tensor.numpy().tobytes()
        described += pickle.dumps((key, -key, None), 2)
        described += struct.pack(
            f"<i4x{2 * tensor.ndim + 1}q", tensor.ndim, *tensor.shape, *tensor.stride(), 0
        )
    members = {
        "sys_info": pickle.dumps({}, 2),
        "pickle": body.getvalue(),
        "tensors": described,
        "storages": storages + pickle.dumps([], 2),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, size = rng.randrange(len(content)), rng.randint(1, 12)
        source = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 1, 1, size])] = rng.choice(
            [rng.randbytes(1), rng.randbytes(1), b"\xff" * size, b"0", content[source : source + size]]
        )
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.05 else content)


def with_record(path, name, change):
    """Rewrites the zip's records whose names end so, with right checksums."""
    with zipfile.ZipFile(path) as archive:
        records = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in records.items():
            archive.writestr(member, change(content) if member.endswith(name) else content)
    return path


WRITERS = {
    "torch-zip": torch.save,
    "torch-legacy": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "gzip+torch-zip": _gzipped,
    "pickle": lambda model, path: path.write_bytes(pickle.dumps(model)),
    "safetensors": lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
    "sharded": _sharded,
    "torch-distributed": lambda model, path: dcp.save(
        {"model": model.state_dict(), "step": 3}, checkpoint_id=path
    ),
    "torchscript": lambda model, path: torch.jit.script(model).save(str(path)),
    "pt2": _exported,
    "torch-tar": _tar,
    "torch-package": _packaged,
    "npz": _npz,
}


def _frozen(model, path):
    torch.jit.freeze(torch.jit.script(nn.Sequential(nn.ReLU(), model[1]).eval())).save(str(path))


def _paddle(model, path):
    names = {"weight": "weight", "bias": "bias", "running_mean": "_mean", "running_var": "_variance"}
    arrays = {f"bn.{key}": getattr(model[1], role).detach().numpy() for role, key in names.items()}
    path.write_bytes(pickle.dumps(arrays, 2))


# Other forms of those formats, whose keys are not the model's.
OTHER_FORMS = {
    "frozen": _frozen,
    "paddle": _paddle,
    "by-rank": lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path, use_collectives=False),
}


def saved_as(name, folder):
    """The file's name says nothing of its format."""
    path = folder / "checkpoint.data"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (WRITERS | OTHER_FORMS)[name](small_model(), path)
    return path

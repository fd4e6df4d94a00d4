"""One small model, saved in every format by the library that owns the format."""

import gzip
import json
import pickle
import warnings

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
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
}


def saved_as(name, folder):
    """The file's name says nothing of its format."""
    path = folder / "checkpoint.data"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        WRITERS[name](small_model(), path)
    return path

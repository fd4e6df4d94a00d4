import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from sbnconv._checkpoint import find_weight_sets, read_checkpoint, select_one, write_checkpoint
from sbnconv._checkpoint.values import read_array
from sbnconv._layers import Contents
from sbnconv._model import load_model
from sbnconv._source import Source
from tests.checkpoint.files import WRITERS, saved_as, small_model
from tests.equality import assert_same
from tests.helpers import cli_error, cli_json


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_format_is_recognised_by_content_and_gives_layers_and_weights(tmp_path, name):
    path = saved_as(name, tmp_path)
    checkpoint = read_checkpoint(path)
    assert checkpoint.format.name == name
    [layer] = Contents(path).layers
    assert (layer.name.rpartition(".")[2], layer.channels) == ("1", 4)
    records_class = name not in ("safetensors", "sharded", "torch-distributed", "npz")
    assert layer.class_name == ("torch.nn.modules.batchnorm.BatchNorm2d" if records_class else None)
    assert np.array_equal(read_array(layer.tensors["running_var"]), small_model()[1].running_var.numpy())

    (tmp_path / "blank_model.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))"
    )
    loaded = load_model(Source(path, f"{tmp_path / 'blank_model.py'}:build")).module
    assert_same(dict(small_model().state_dict()), dict(loaded.state_dict()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_a_windows_editor_is_read(tmp_path, encoding):
    index = saved_as("sharded", tmp_path) / "model.safetensors.index.json"
    index.write_text("\r\n" + json.dumps(json.loads(index.read_text()), indent=2), encoding=encoding)
    assert read_checkpoint(index).root.keys() == small_model().state_dict().keys()


def test_safetensors_stays_safetensors_with_its_metadata(tmp_path):
    dtypes = (torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.int8, torch.bool)
    state = {str(dtype): (torch.rand(3, 5) * 9).to(dtype) for dtype in dtypes}
    state |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(3)}
    safetensors.torch.save_file(state, tmp_path / "in", metadata={"author": "é"})
    write_checkpoint(read_checkpoint(tmp_path / "in"), tmp_path / "out")
    assert_same(safetensors.torch.load_file(tmp_path / "in"), safetensors.torch.load_file(tmp_path / "out"))
    with safetensors.safe_open(tmp_path / "out", "pt") as file:
        assert file.metadata() == {"author": "é"}


SHARDED_SAVE = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", store=dist.FileStore(folder + ".store", 2), rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
whole = torch.arange(15.0).reshape(3, 5)
state = {f"by{axis}.weight": distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1)}
state["one.weight"] = distribute_tensor(whole[:1], mesh, [Shard(0)])
state["copied.weight"] = whole
dcp.save({"model": state}, checkpoint_id=folder)
dcp.save({"model": state}, checkpoint_id=folder + ".by_rank", use_collectives=False)
dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(folder + ".hub", save_distributed=True))
kind = dcp.filesystem.SerializationFormat.SAFETENSORS
safe = dcp.FileSystemWriter(folder + ".safe", serialization_format=kind)
dcp.save({"model": state, "step": 3}, storage_writer=safe)
dcp.save({"model": state}, storage_writer=dcp.FileSystemWriter(folder + ".split", single_file_per_rank=False))
torch.save(state, f"{folder}.rank{rank}")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_tensors_that_two_ranks_sharded_are_put_together(tmp_path):
    folder = tmp_path / "dcp"
    ranks = [subprocess.Popen([sys.executable, "-c", SHARDED_SAVE, str(rank), folder]) for rank in (0, 1)]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    whole = np.arange(15.0).reshape(3, 5)
    for layout in ("dcp", "dcp.by_rank", "dcp.hub", "dcp.safe", "dcp.split"):
        checkpoint = read_checkpoint(tmp_path / layout)
        assert checkpoint.format.name == "torch-distributed"
        assert checkpoint.may_be_incomplete == (layout in ("dcp.by_rank", "dcp.hub"))
        tensors = select_one(find_weight_sets(checkpoint.root), None).tensors
        for name in ("by0", "by1", "copied"):
            assert np.array_equal(read_array(tensors[f"{name}.weight"]), whole)
        assert np.array_equal(read_array(tensors["one.weight"]), whole[:1])

    (tmp_path / "dcp.by_rank" / "__1.metadata").unlink()
    assert "files of every rank" in cli_error("audit", tmp_path / "dcp.by_rank")
    first = min((tmp_path / "dcp.hub").glob("*.safetensors"))
    assert "one shard of several" in cli_error("audit", first)
    last = max((tmp_path / "dcp.hub").glob("*.safetensors")).rename(tmp_path / "last")
    assert "may-be-incomplete" in cli_json("audit", tmp_path / "dcp.hub")["note_codes"]
    first.unlink()
    last.rename(first.with_name(first.name.replace("shard-00001", "shard-00002")))
    assert "some ranks are missing" in cli_error("audit", tmp_path / "dcp.hub")

    local = read_checkpoint(tmp_path / "dcp.rank0").root.get("by0.weight")
    assert (local.form, local.shape, local.subclass.rpartition(".")[2]) == ("opaque", (3, 5), "DTensor")

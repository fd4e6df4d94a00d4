"""A tensor's new values are what is read back, and what torch loads from the written file."""

import numpy as np
import pytest
import safetensors.torch
import torch

from sbnconv import SbnconvError
from sbnconv._checkpoint import read_array, read_checkpoint, replace_values, tensors_in, write_checkpoint
from sbnconv._checkpoint.data import CHUNK
from tests.checkpoint.files import saved_as, small_model
from tests.equality import assert_same
from tests.helpers import load, save


@pytest.mark.parametrize("name", ["torch-zip", "torch-legacy", "gzip+torch-zip", "pickle", "safetensors"])
def test_only_the_replaced_tensor_changes(tmp_path, name):
    checkpoint = read_checkpoint(saved_as(name, tmp_path))
    variance = dict(tensors_in(checkpoint.root))["1.running_var"]
    replace_values(variance, np.arange(4.0))
    assert read_array(variance).tolist() == [0, 1, 2, 3]

    out = tmp_path / "out"
    write_checkpoint(checkpoint, out)
    state = safetensors.torch.load_file(out) if name == "safetensors" else load(out).state_dict()
    expected = {**small_model().state_dict(), "1.running_var": torch.arange(4.0)}
    assert_same(expected, {key: state[key] for key in expected})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_views_of_one_buffer_change_as_they_would_in_torch(tmp_path, dtype):
    flat = torch.zeros(CHUNK + 64, dtype=dtype)
    edge = CHUNK // flat.element_size()
    views = {"flat": flat, "strided": flat[:12].view(3, 4).T[1:3], "across": flat[edge - 3 : edge + 3]}
    checkpoint = read_checkpoint(save(views, tmp_path / "in.pt", "cuda:1"))
    for name in ("strided", "across"):
        values = torch.arange(1, 7).view(views[name].shape)
        views[name].copy_(values)
        replace_values(checkpoint.root[name], values.numpy())
    write_checkpoint(checkpoint, tmp_path / "out.pt")
    assert_same(views, load(tmp_path / "out.pt", map_location="cpu"))
    assert read_checkpoint(tmp_path / "out.pt").root["flat"].device == "cuda:1"


@pytest.mark.parametrize(
    ("tensor", "match"),
    [
        (torch.zeros(1).expand(4), "share memory"),
        (torch.zeros(5), "cannot take"),
        (torch.zeros(4, device="meta"), "meta"),
    ],
)
def test_what_cannot_hold_the_values_is_refused(tmp_path, tensor, match):
    torch.save(tensor, tmp_path / "in.pt")
    with pytest.raises(SbnconvError, match=match):
        replace_values(read_checkpoint(tmp_path / "in.pt").root, np.ones(4))


def test_new_values_do_not_hide_damage_beside_them(tmp_path):
    flat = torch.full((64,), 7.0)
    path = save({"head": flat[:4], "flat": flat}, tmp_path / "in.pt")
    path.write_bytes(path.read_bytes().replace(flat.numpy().tobytes(), flat.numpy().tobytes()[:-1] + b"?"))
    with pytest.raises(SbnconvError, match="checksum"):
        replace_values(read_checkpoint(path).root["head"], np.ones(4))

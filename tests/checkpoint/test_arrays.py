"""Weights that are numpy arrays."""

import argparse
import pickle

import numpy as np
import pytest
import torch

from sbnconv._checkpoint import Tensor, foreign_layers, read_array, read_checkpoint, tensors_in
from sbnconv._layers import Contents
from sbnconv._model import load_model
from sbnconv._source import Source
from tests.checkpoint.files import saved_as, small_model
from tests.equality import assert_same
from tests.helpers import cli, cli_error, cli_json, load, save

ARRAYS = {key: value.numpy() for key, value in small_model().state_dict().items()}


def pickled(value, folder, protocol=2):
    (folder / "in.pkl").write_bytes(pickle.dumps(value, protocol))
    return folder / "in.pkl"


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_values_are_numpys(tmp_path, protocol):
    grid = np.random.default_rng(0).normal(size=(2, 3, 4)) * 9
    arrays = {f"{dtype}.weight": grid.astype(dtype) for dtype in ("f2", "f4", "f8", "i1", "i8", "?", "c8")}
    arrays |= {
        "fortran": np.asfortranarray(grid),
        "strided": grid[:, ::2],
        "empty": grid[:0],
        "one": np.array(2),
    }
    others = {"text": np.array(["a"]), "objects": np.array([None]), "big": grid.astype(">f4")}
    root = read_checkpoint(pickled(arrays | others, tmp_path, protocol)).root
    assert_same(arrays, {key: read_array(value) for key, value in root.items() if key in arrays})
    assert not any(isinstance(root[key], Tensor) for key in others)


def test_an_archive_of_arrays(tmp_path):
    arrays = {"a/weight": np.asfortranarray(np.arange(6.0).reshape(2, 3)), "b/weight": np.arange(3)}
    np.savez(tmp_path / "in.npz", **arrays, note="text")
    root = read_checkpoint(tmp_path / "in.npz").root
    assert root.keys() == arrays.keys()
    assert all(np.array_equal(read_array(root[key]), arrays[key]) for key in arrays)


@pytest.mark.slow
def test_detectron2s_weights_have_layers_and_load_into_a_model(tmp_path):
    path = pickled({"model": ARRAYS, "__author__": "someone"}, tmp_path)
    assert [layer.name for layer in Contents(path).layers] == ["model.1"]
    (tmp_path / "for_arrays.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))"
    )
    model = load_model(Source(path, f"{tmp_path / 'for_arrays.py'}:build")).module
    assert_same(dict(small_model().state_dict()), dict(model.state_dict()))


def test_they_are_written_back_as_arrays(tmp_path):
    paired = {f"module.{key}": ("name", value) for key, value in ARRAYS.items()}
    path = pickled({"model": paired, "again": [ARRAYS["0.bias"]]}, tmp_path)
    assert cli("convert", path, "--strip-prefix", "-o", tmp_path / "out.pt").exit_code == 0
    result = load(tmp_path / "out.pt")
    assert_same(ARRAYS, {key: array for key, (_, array) in result["model"].items()})
    assert result["again"][0] is result["model"]["0.bias"][1]
    assert "have no device" in cli_error("convert", path, "--device", "cuda")


def test_arrays_that_are_no_weights_stay_arrays(tmp_path):
    beside_torch = save({"model": small_model(), "class": {"weight": np.ones(3)}}, tmp_path / "in.pt")
    assert len(list(tensors_in(read_checkpoint(beside_torch).root))) == 7
    assert read_checkpoint(beside_torch).hidden_layers is None
    for value in ({"losses": np.ones(3), "rng": torch.ones(1)}, argparse.Namespace(weight=np.ones(3))):
        checkpoint = read_checkpoint(pickled(value, tmp_path))
        assert not checkpoint.arrays
        assert "numpy" in checkpoint.hidden_layers


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("bn", "bn.weight bn.bias bn._mean bn._variance"),
        ("batch_norm_0", "batch_norm_0.w_0 batch_norm_0.b_0 batch_norm_0.w_1 batch_norm_0.w_2"),
        ("res_conv1_bn", "res_conv1_bn_s res_conv1_bn_b res_conv1_bn_rm res_conv1_bn_riv"),
        ("bn", "bn/gamma:0 bn/beta:0 bn/moving_mean:0 bn/moving_variance:0"),
        ("bn", "bn_gamma bn_beta bn_moving_mean bn_moving_var"),
    ],
)
def test_other_frameworks_names(path, keys):
    roles = dict(zip(("weight", "bias", "running_mean", "running_var"), keys.split(), strict=True))
    assert foreign_layers({*keys.split(), "conv.weight"}) == {path: roles}


def test_paddles_layers_are_audited(tmp_path):
    arrays = pickle.loads(saved_as("paddle", tmp_path).read_bytes())
    arrays["bn._variance"][1] = -1
    report = cli_json("audit", pickled(arrays, tmp_path), status=1)
    assert [(layer["name"], layer["channels"]) for layer in report["layers"]] == [("bn", 4)]
    assert report["findings"][0]["rule"] == "negative-variance"


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    "tensor", [lambda a: Call(tuple, (("name", a),)), lambda a: Call(eval, ("data", {"data": a}))]
)
def test_paddles_weights_inside_a_training_checkpoint(tmp_path, tensor, protocol):
    arrays = pickle.loads(saved_as("paddle", tmp_path).read_bytes())
    arrays["bn._variance"][1] = -1
    path = pickled({"model": {key: tensor(a) for key, a in arrays.items()}, "epoch": 3}, tmp_path, protocol)
    assert cli_json("audit", path, status=1)["findings"][0]["where"] == ["model.bn._variance"]
    np.save(tmp_path / "x.npy", np.ones((4, 4), "f4"))
    assert "Paddle" in cli_error("recalibrate", path, "--data", tmp_path / "x.npy")


def test_names_that_only_look_like_a_layers():
    assert foreign_layers({*ARRAYS, "pixel_mean", "pixel_variance", "linear.w_0", "linear.w_2"}) == {}

import collections
import copy

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.convert.test_file import double, small
from tests.convert.test_live import sample
from tests.equality import assert_same
from tests.helpers import cli_error, cli_json, load, save


def stripped(tmp_path, state, *args):
    cli_json("convert", save(state, tmp_path / "in.pt"), "--strip-prefix", *args)
    return load(tmp_path / "in.sync.pt")


@pytest.mark.filterwarnings("ignore")
def test_stacked_prefixes_go_from_keys_and_metadata(tmp_path):
    model = sample()
    model.add_module("module", nn.BatchNorm1d(2))
    expected = copy.deepcopy(model.state_dict())
    model.head = torch.compile(model.head)
    wrapped = torch.compile(nn.DataParallel(nn.DataParallel(torch.compile(model))))
    assert_same({"state": expected}, stripped(tmp_path, {"state": wrapped.state_dict()}))


def test_a_real_child_named_module_survives(tmp_path):
    state = torch.optim.swa_utils.AveragedModel(sample()).state_dict()
    assert_same(state, stripped(tmp_path, state))


def test_key_picks_part_of_a_flat_state_dict(tmp_path):
    state = nn.ModuleDict({"a": nn.DataParallel(sample()), "b": sample()}).state_dict()
    expected = nn.ModuleDict({"a": sample(), "b": sample()}).state_dict()
    assert_same(expected, stripped(tmp_path, state, "--key", "a"))


def test_stripping_a_whole_model_removes_its_wrapper(tmp_path):
    assert_same(
        sample(),
        stripped(tmp_path, nn.DataParallel(sample()), "--to", "plain", "-o", tmp_path / "in.sync.pt"),
    )


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_a_collision_is_refused(tmp_path, prefix):
    state = collections.OrderedDict({"fc.weight": torch.ones(1), f"{prefix}fc.weight": torch.zeros(1)})
    assert "would collide" in cli_error("convert", save(state, tmp_path / "in.pt"), "--strip-prefix")


def test_safetensors_is_stripped_as_safetensors(tmp_path):
    safetensors.torch.save_file(nn.DataParallel(sample()).state_dict(), tmp_path / "in.safetensors")
    cli_json("convert", tmp_path / "in.safetensors", "--strip-prefix")
    model = sample()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "in.sync.safetensors"))
    assert_same(sample(), model)
    assert "record no device" in cli_error("convert", tmp_path / "in.safetensors", "--device", "cuda:0")


@pytest.mark.parametrize(
    "add",
    [
        lambda model: model.register_forward_hook(double),
        lambda model: model.register_buffer("n", torch.ones(1)),
    ],
)
def test_strip_prefix_does_not_lose_what_a_wrapper_adds(tmp_path, add):
    add(model := nn.DataParallel(small()))
    assert "would lose" in cli_error("convert", save(model, tmp_path / "in.pt"), "--strip-prefix")

"""Files from older releases of torch, and from other picklers. What torch loads, we read."""

import io
import pickle
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from sbnconv._checkpoint import move_tensors, read_array, read_checkpoint, tensors_in, write_checkpoint
from sbnconv._layers import Contents
from tests.checkpoint.files import OldPickler, saved_as, small_model, with_record
from tests.equality import assert_same
from tests.helpers import cli_error, load, save

pytestmark = pytest.mark.filterwarnings("ignore")


def rewritten(path):
    write_checkpoint(read_checkpoint(path), path.with_name("out.pt"))
    return path.with_name("out.pt")


def assert_has_small_models_layer(path):
    [layer] = Contents(path).layers
    for role in ("weight", "running_var"):
        assert np.array_equal(read_array(layer.tensors[role]), getattr(small_model()[1], role).detach())


def test_the_tar_format_of_torch_0_1(tmp_path):
    path = saved_as("torch-tar", tmp_path)
    assert_same(load(path).state_dict(), load(rewritten(path)).state_dict())
    assert_same(small_model().state_dict(), load(path).state_dict())
    path.write_bytes(path.read_bytes()[:1500])
    assert "truncated" in cli_error("audit", path)


class TensorPickler(OldPickler):
    """Pickles a tensor as torch 0.1.12 did."""

    def reducer_override(self, value):
        if value is torch.FloatTensor:
            return NotImplemented
        if type(value) is torch.Tensor and value.dtype == torch.float32:
            return torch.FloatTensor, (), (value.storage(), 0, tuple(value.shape), value.stride())
        return super().reducer_override(value)


@pytest.mark.parametrize("pickler", [OldPickler, TensorPickler])
def test_tensors_that_are_filled_in_by_their_state(tmp_path, pickler):
    module = types.SimpleNamespace(Pickler=pickler, dump=pickle.dump, __name__="old")
    model = small_model()
    model[0].bias.requires_grad_(False)
    path = save(model, tmp_path / "in.pt", pickle_module=module, _use_new_zipfile_serialization=False)
    assert_has_small_models_layer(path)
    for loaded in (load(path), load(rewritten(path))):
        assert_same(model.state_dict(), loaded.state_dict())
        assert [each.requires_grad for each in loaded.parameters()] == [True, False, True, True]
        assert {type(each) for each in loaded.parameters()} == {nn.Parameter}


def test_a_jagged_tensor(tmp_path):
    jagged = torch.nested.nested_tensor([torch.randn(1, 2), torch.randn(3, 2)], layout=torch.jagged)
    checkpoint = read_checkpoint(save({"t": jagged}, tmp_path / "in.pt", "cuda:0"))
    [(name, tensor)] = tensors_in(checkpoint.root)
    assert (name, tensor.form, tensor.device) == ("t", "nested", "cuda:0")
    move_tensors(checkpoint.root, "cpu")
    write_checkpoint(checkpoint, tmp_path / "out.pt")
    assert_same(jagged.unbind(), load(tmp_path / "out.pt")["t"].unbind())


class Member:
    def __init__(self, owner):
        self.owner = owner

    def __reduce__(self):
        return Member, (self.owner,), {"rank": 3}


def test_an_object_that_is_given_its_state_twice(tmp_path):
    owner = []
    owner.append(Member(owner))
    path = save(owner[0], tmp_path / "in.pt")
    assert read_checkpoint(path).unwritable is None
    copy = load(rewritten(path))
    assert (copy.rank, copy.owner[0] is copy) == (3, True)


class Grid:
    def __init__(self, *sizes):
        self.sizes = sizes

    def __reduce__(self):
        return Grid, torch.Size(self.sizes)


def test_arguments_in_a_subclass_of_tuple_are_no_damage(tmp_path):
    path = save({"grid": Grid(2, 3)}, tmp_path / "in.pt")
    assert load(path)["grid"].sizes == (2, 3)
    assert "unsupported: its pickle gives a call its arguments as a torch.Size" in cli_error("audit", path)


def test_a_zip_version_that_zipfile_refuses(tmp_path):
    with (
        zipfile.ZipFile(saved_as("torch-zip", tmp_path)) as source,
        zipfile.ZipFile(tmp_path / "in.pt", "w") as out,
    ):
        for name in source.namelist():
            out.writestr(name, source.read(name))
            out.getinfo(name).extract_version = 99
    with pytest.raises(NotImplementedError):
        zipfile.ZipFile(tmp_path / "in.pt")
    load(tmp_path / "in.pt")
    assert_has_small_models_layer(tmp_path / "in.pt")


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch does not compare the sizes")
def test_a_record_that_is_longer_than_its_storage_is_judged_as_torch_judges_it(tmp_path):
    path = with_record(save(torch.ones(3), tmp_path / "in.pt"), "data/0", lambda content: content + bytes(4))
    with pytest.raises(RuntimeError, match="size"):
        load(path)
    assert "16 bytes where 12 are expected" in cli_error("audit", path)


def test_an_unknown_reference_to_a_storage_is_unsupported(tmp_path):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("tensor", 1) if value == "here" else None

    content = io.BytesIO()
    Pickler(content, 2).dump(["here"])
    message = cli_error(
        "audit", with_record(save([], tmp_path / "in.pt"), "data.pkl", lambda _: content.getvalue())
    )
    assert "unsupported" in message
    assert "damaged" not in message


BY_VALUE = """
import sys, dill, cloudpickle

SCALE = 3

def helper(x):
    return x * SCALE

class Base:
    def run(self, x):
        return x + 1

class Net(Base):
    def first(self, x):
        return super().run(x)

    def run(self, x):
        return helper(super(Net, self).run(x)) + self.last()

    def last(self):
        return self.first(self.offset)

net = Net()
net.offset, net.nothing = 10, type(None)
for name, content in {
    "dill": dill.dumps(net, 2),
    "recursive": dill.dumps(net, 2, recurse=True),
    "cloudpickle": cloudpickle.dumps(net, 2),
}.items():
    open(f"{sys.argv[1]}/{name}", "wb").write(content)
"""


@pytest.mark.slow
def test_classes_that_were_saved_by_value_still_work(tmp_path):
    dill = pytest.importorskip("dill")
    pytest.importorskip("cloudpickle")
    subprocess.run([sys.executable, "-c", BY_VALUE, tmp_path], check=True)
    for name in ("dill", "recursive", "cloudpickle"):
        assert read_checkpoint(tmp_path / name).unwritable is None
        net = load(rewritten(tmp_path / name), pickle_module=dill)
        assert (net.first(1), net.last(), net.nothing) == (2, 11, type(None))
        if name != "dill":  # Without `recurse` it leaves the script's globals out.
            assert net.run(1) == 17

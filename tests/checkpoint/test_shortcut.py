"""The shortcut for plain tensors gives what the unpickler's own loop gives."""

import dataclasses
import random
import zipfile

import pytest
import torch

from sbnconv import SbnconvError
from sbnconv._checkpoint import Tensor, read_checkpoint, unpickle, write_checkpoint
from tests.checkpoint.files import mutated, with_record
from tests.equality import assert_same
from tests.helpers import load, save


def many_tensors():
    shapes = [(), (0,), (3,), (300,), (2, 3), (70_000,), (1, 2, 3), (2, 1, 2, 2), (1,) * 9]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes for dtype in (torch.float32, torch.int8)]
    views = [torch.randn(4, 5)[1:, ::2], torch.randn(3).expand(2, 3), torch.randn(2, requires_grad=True)]
    # The first fill the short part of the memo. The last refer to what the shortcut has put there.
    first = [torch.ones(1) for _ in range(40)]
    return [*first, *tensors, *views, torch.nn.Parameter(torch.randn(2)), tensors[4], tensors[4][1:]]


def described(path, monkeypatch, *, with_shortcut):
    monkeypatch.setattr(unpickle, "_BYTES_FOR_SHORTCUT", 0 if with_shortcut else 1 << 60)
    try:
        checkpoint = read_checkpoint(path)
    except SbnconvError:
        return None
    names = [field.name for field in dataclasses.fields(Tensor) if field.kw_only and field.name != "view"]
    return [
        (
            where,
            [getattr(tensor, name) for name in names],
            (view := tensor.view) and (view.offset, view.shape, view.stride, view.storage.data.crc),
        )
        for where, tensor in checkpoint.inventory.tensors
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_it_is_taken_and_changes_nothing(tmp_path, monkeypatch, device):
    path = save(
        many_tensors(), tmp_path / "in.pt", lambda _: device.encode().decode() if ":" in device else device
    )
    taken, tensor = [], unpickle._Shortcut.tensor
    monkeypatch.setattr(unpickle._Shortcut, "tensor", lambda *args: taken.append(tensor(*args)) or taken[-1])
    assert described(path, monkeypatch, with_shortcut=False) == described(
        path, monkeypatch, with_shortcut=True
    )
    assert len(list(filter(None, taken))) > 15
    write_checkpoint(read_checkpoint(path), tmp_path / "out.pt")
    assert_same(load(path, map_location="cpu"), load(tmp_path / "out.pt", map_location="cpu"))


@pytest.mark.slow
def test_they_agree_on_mutated_files(tmp_path, monkeypatch):
    path, rng = save(many_tensors()[:50], tmp_path / "in.pt"), random.Random(0)
    with zipfile.ZipFile(path) as archive:
        original = archive.read("in/data.pkl")
    results = []
    for _ in range(80):
        with_record(path, "data.pkl", lambda _: original[:-700] + mutated(original[-700:], rng))
        results.append(described(path, monkeypatch, with_shortcut=True))
        assert results[-1] == described(path, monkeypatch, with_shortcut=False)
    assert None in results
    assert any(results)

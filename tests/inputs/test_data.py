"""Every form of data gives the model the same samples and labels, or is refused."""

import tempfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sbnconv import SbnconvError
from sbnconv._errors import CannotRun
from sbnconv._question import Question, Unknown, asking
from tests.inputs.support import Echo, codes, conv, opened, proposals, rows

X = torch.arange(10.0 * 3 * 4 * 5).view(10, 3, 4, 5)
Y = torch.arange(10)

FILES = {
    "a.npy": lambda path: np.save(path, X.double().numpy()),
    "big-endian.npy": lambda path: np.save(path, X.numpy().astype(">f4")),
    "batches.npz": lambda path: np.savez(path, *X.split(2)),
    "uneven.npz": lambda path: np.savez(path, *X.split(7)),
    "a.pt": lambda path: torch.save(X.contiguous(memory_format=torch.channels_last), path),
    "labelled.npz": lambda path: np.savez(path, labels=Y.numpy().astype(">i4"), images=X.numpy()),
    "labelled-unnamed.npz": lambda path: np.savez_compressed(path, X.numpy(), Y.numpy()),
    "labelled-pair.pt": lambda path: torch.save((X, Y), path),
    "labelled-batches.pt": lambda path: torch.save([(X[:7], Y[:7]), (X[7:], Y[7:])], path),
    "labelled.safetensors": lambda path: safetensors.torch.save_file({"x": X, "y": Y}, path),
}
OBJECTS = {
    "tensor": lambda: X.clone().requires_grad_(),
    "array": X.numpy,
    "list of batches": lambda: list(X.split(5)),
    "tuple of batches": lambda: X.split(4),
    "detection": lambda: [(tuple(x), [{"boxes": Y}]) for x in X.split(4)],
    "labelled pair": lambda: (X, Y),
    "labelled loader": lambda: DataLoader(TensorDataset(X, Y), 3),
    "labelled dataset": lambda: TensorDataset(X, Y),
    "labelled dicts": lambda: ({"image": X[i], "label": i, "path": "a.png"} for i in Y.split(4)),
}


def assert_is_all_of_x(inputs, *, labelled):
    for _ in range(2):
        np.testing.assert_array_equal(rows(inputs), X.numpy(), strict=True)
    assert [len(batch["x"]) for batch in inputs.samples.batches(4)] == [4, 3, 3]
    for batch, labels in inputs.samples.labelled_batches(4):
        assert (labels is not None) == labelled
        if labelled:
            np.testing.assert_array_equal(batch["x"], X[torch.from_numpy(labels)])


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    FILES[name](tmp_path / name)
    assert_is_all_of_x(opened(Echo(), str(tmp_path / name)), labelled="labelled" in name)


@pytest.mark.parametrize("name", OBJECTS)
def test_objects(name):
    assert_is_all_of_x(opened(Echo(), OBJECTS[name]()), labelled="labelled" in name)


def test_a_callable_is_called_once_and_only_after_any_question(tmp_path):
    calls = tmp_path / "calls"
    code = f"def loader():\n    open({str(calls)!r}, 'a').write('x')\n    yield torch.ones(2, 3), 7"
    (tmp_path / "my_batches.py").write_text(f"import torch\n{code}")
    data = f"{tmp_path / 'my_batches.py'}:loader"
    with pytest.raises(Question), asking([Unknown("--model", "resnet18", "")]):
        opened(Echo(), data)
    assert rows(opened(Echo(), data)).tolist() == [[1, 1, 1]] * 2
    assert calls.read_text() == "x"


class Weighted(nn.Module):
    def forward(self, x, weights, labels=None):
        return x * weights[:, None, None, None]


def test_several_inputs_stay_together():
    for data in (DataLoader(TensorDataset(X, Y, -Y), 3), {"labels": -Y, "weights": Y, "x": X}):
        for batch, labels in opened(Weighted(), data).samples.labelled_batches(4):
            assert list(batch) == ["x", "weights"]
            np.testing.assert_array_equal(batch["x"], X[batch["weights"]])
            np.testing.assert_array_equal(labels, -batch["weights"])


class Optional(nn.Module):
    def forward(self, x, gain=1, *, mask=1):
        return x * gain * mask


def test_optional_inputs_come_by_name_or_by_flag():
    assert opened(Optional(), {"x": X, "mask": X > 9}).signature.names == ["x", "mask"]
    assert opened(Optional(), [(X, X)]).signature.names == ["x"]
    assert opened(Optional(), [(X, X)], inputs=["1x3x4x5"] * 2).signature.names == ["x", "gain"]


def test_samples_share_a_batch_only_if_their_shapes_agree():
    samples = opened(Echo(), [torch.ones(2, 3, 5), torch.ones(1, 3, 6), torch.ones(1, 3, 5)]).samples
    assert [batch["x"].shape for batch in samples.batches(4)] == [(3, 3, 5), (1, 3, 6)]


class Graph(nn.Module):
    def forward(self, x, edges):
        return x[edges[0]]


class Padded(nn.Module):
    def forward(self, x, lengths):
        return x * (torch.arange(int(lengths.max())) < lengths[:, None])


class TimeFirst(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (Graph(), (torch.ones(5, 3), torch.zeros(2, 7, dtype=torch.long))),
        (Padded(), (torch.ones(8, 12), torch.arange(5, 13))),
        (TimeFirst(), (torch.rand(9, 2, 3) + 1,)),
    ],
)
def test_batches_that_cannot_be_cut_stay_whole(model, batch):
    samples = opened(model, [batch] * 3).samples
    for found, number in ((samples, 3), (samples.subset(1), 1)):
        batches = list(found.batches(2))
        assert len(batches) == number
        for array, tensor in zip(batches[-1].values(), batch, strict=True):
            np.testing.assert_array_equal(array, tensor)


def test_an_array_that_runs_only_whole():
    [batch] = opened(Padded(), {"x": torch.ones(8, 12), "lengths": torch.arange(5, 13)}).samples.batches(2)
    assert batch["lengths"].tolist() == list(range(5, 13))


def test_a_limit_ends_an_endless_loader_and_spreads_over_an_array():
    endless = opened(Echo(), iter(lambda: [X[:3]], None), max_samples=7).samples
    assert (len(endless), endless.is_cut_short) == (7, True)
    chosen = rows(opened(Echo(), np.arange(1000.0)[:, None], max_samples=20))
    assert (len(chosen), chosen.max() > 500) == (20, True)


def test_only_a_large_loader_needs_the_temporary_folder(tmp_path, monkeypatch):
    model, loader = Echo(), [(X[:7], Y[:7]), (X[:0], Y[:0]), (X[7:], Y[7:])]
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "temp"))
    assert_is_all_of_x(opened(model, loader), labelled=True)
    monkeypatch.setattr("sbnconv._inputs.sources._SPOOL_IN_MEMORY", 2000)
    with pytest.raises(SbnconvError, match="TMPDIR"):
        opened(model, loader)
    folder.mkdir()
    assert_is_all_of_x(opened(model, loader), labelled=True)


def test_nonfinite_samples_are_left_out_with_their_labels():
    x = X.clone()
    x[2, 0, 0, 0], x[5, 1, 1, 1] = np.nan, np.inf
    inputs = opened(Echo(), (x, Y))
    labels = np.concatenate([each.labels for each in inputs.samples.labelled_batches(3)])
    assert sorted(labels) == [0, 1, 3, 4, 6, 7, 8, 9]
    np.testing.assert_array_equal(rows(inputs), X[sorted(labels)])
    assert (inputs.samples.used, codes(inputs)) == (8, ["left-out"])


def test_arrays_that_look_like_more_data_are_named():
    assert codes(opened(Echo(), {"x": X, "x_test": X, "y": Y})) == ["left-out"]
    assert codes(opened(Echo(), {"x": X, "ids": Y, "target": X})) == []


@pytest.mark.parametrize(
    "data",
    [
        *("absent.npy", __file__, f"{__file__}:absent", f"{__file__}:opened"),
        *({"a": X, "b": X}, np.array(["a"]), 3, [1, 2], [], [X[:0]], [X[:, :0]], X * np.nan),
        [[{"image": X[0]}, {"image": X[1]}]],
        (1 / 0 for _ in "a"),
        # Two batches, or inputs and targets? Two batches with labels, or one with extras?
        *((X, -X), X.split(5), (X, Y, X, Y)),
    ],
    ids=lambda data: type(data).__name__,
)
def test_unusable_data(data):
    with pytest.raises(SbnconvError):
        opened(Echo(), data)


def test_arrays_are_rearranged_only_if_the_model_refuses_them():
    grey = np.arange(2.0 * 8 * 8).reshape(2, 8, 8)
    for data in (grey, grey.astype(int), grey.astype(">i4"), grey.astype(np.uint16)):
        np.testing.assert_array_equal(rows(opened(conv(1), data)), grey[:, None].astype("f4"), strict=True)
    np.testing.assert_array_equal(rows(opened(conv(), X.permute(0, 2, 3, 1))), X)
    np.testing.assert_array_equal(rows(opened(Echo(), X.permute(0, 2, 3, 1))), X.permute(0, 2, 3, 1))
    with pytest.raises(CannotRun):
        opened(conv(7), X)


def test_a_flag_that_contradicts_the_arrays_is_refused():
    assert opened(conv(), X, inputs="3x4x5").signature.shapes_at() == {"input": (1, 3, 4, 5)}
    for flags in ({"inputs": "1x3x8x8"}, {"normalize": "imagenet"}):
        with pytest.raises(SbnconvError):
            opened(conv(), X, **flags)


def test_bytes_are_pixels_unless_the_model_takes_bytes():
    pixels = X.byte().permute(0, 2, 3, 1)
    assert list(proposals(opened(conv(), pixels).unknowns)) == ["--normalize"]
    scaled = opened(conv(), pixels, normalize="0..1")
    np.testing.assert_allclose(rows(scaled).sum(), X.byte().sum() / 255, rtol=1e-5)
    assert not scaled.unknowns
    assert rows(opened(Echo(), pixels, inputs="1x4x5x3:uint8")).dtype == np.uint8


class Unbatched(nn.Sequential):
    def forward(self, x):
        return super().forward(x[None])


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.view(4, 60)


def test_data_is_fitted_to_an_example_without_a_dynamic_batch():
    single = opened(Unbatched(conv()), X, example=(X[0],))
    assert [batch["x"].shape for batch in single.fitting_batches(3)] == [(3, 4, 5)] * 10
    fixed = opened(FixedBatch(), X, example=(X[:4],))
    assert [len(batch["x"]) for batch in fixed.fitting_batches(3)] == [4, 4, 2]
    with pytest.raises(SbnconvError):
        next(opened(conv(), X, example=(X[:, :, :2],)).fitting_batches(3))

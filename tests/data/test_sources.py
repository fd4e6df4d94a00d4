"""Every form of data gives the model the same samples."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sbnconv import SbnconvError
from sbnconv._data import DataOptions, ModelInputs, open_data
from sbnconv._run import open_model_data

X = torch.arange(10.0 * 3 * 4 * 4).view(10, 3, 4, 4)
Y = torch.arange(10)


def read(source, names=("x",), required=1, limit=None):
    samples = open_data(DataOptions.of(source), ModelInputs(names, required), limit=limit)
    return samples, list(samples.batches(4))


def in_order(batches, name="x"):
    rows = np.concatenate([batch[name] for batch in batches])
    return rows[np.argsort(rows.reshape(len(rows), -1)[:, 0])]


def conv(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 2, 3), nn.BatchNorm2d(2))


FILES = {
    "a.npy": lambda path: np.save(path, X.double().numpy()),
    "named.npz": lambda path: np.savez(path, labels=Y.numpy(), images=X.numpy()),
    "unnamed.npz": lambda path: np.savez_compressed(path, X.numpy(), Y.numpy()),
    "a.pt": lambda path: torch.save(X.contiguous(memory_format=torch.channels_last), path),
    "pair.pt": lambda path: torch.save((X, Y), path),
    "batches.pt": lambda path: torch.save([(X[:7], Y[:7]), (X[7:], Y[7:])], path),
    "a.safetensors": lambda path: safetensors.torch.save_file({"x": X, "y": Y}, path),
}
OBJECTS = {
    "tensor": lambda: X.clone().requires_grad_(),
    "array": X.numpy,
    "inputs and labels": lambda: (X, Y),
    "inputs and masks": lambda: (X, X[:, :1]),
    "list of batches": lambda: list(X.split(3)),
    "loader": lambda: DataLoader(TensorDataset(X, Y), 3),
    "dataset": lambda: TensorDataset(X, Y),
    "generator of dicts": lambda: ({"image": x, "label": Y, "path": "a.png"} for x in X.split(4)),
    "detection": lambda: [(tuple(x), [{"boxes": Y}]) for x in X.split(4)],
}


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    FILES[name](tmp_path / name)
    _, batches = read(str(tmp_path / name))
    assert [list(batch) for batch in batches] == [["x"]] * 3
    np.testing.assert_array_equal(in_order(batches), X.numpy(), strict=True)


@pytest.mark.parametrize("name", OBJECTS)
def test_objects_can_be_read_twice(name):
    samples, batches = read(OBJECTS[name]())
    np.testing.assert_array_equal(in_order(batches), X.numpy(), strict=True)
    np.testing.assert_array_equal(next(samples.batches(4))["x"], batches[0]["x"])


def test_a_callable_in_a_file(tmp_path):
    (tmp_path / "my_batches.py").write_text("import torch\ndef loader():\n    yield torch.ones(2, 3), 7")
    assert read(f"{tmp_path / 'my_batches.py'}:loader")[1][0]["x"].tolist() == [[1, 1, 1]] * 2


def test_several_inputs_stay_together_and_labels_go():
    for source in (DataLoader(TensorDataset(X, Y, -Y), 3), {"labels": -Y, "lengths": Y, "x": X}):
        for batch in read(source, ("x", "lengths", "labels"), 2)[1]:
            assert list(batch) == ["x", "lengths"]
            np.testing.assert_array_equal(batch["x"], X[batch["lengths"]])


def test_samples_share_a_batch_only_if_their_shapes_agree():
    _, batches = read([torch.ones(2, 3, 5), torch.ones(1, 3, 6), torch.ones(1, 3, 5)])
    assert [batch["x"].shape for batch in batches] == [(3, 3, 5), (1, 3, 6)]


def test_a_graph_stays_whole():
    graphs = [(torch.ones(5, 3), torch.zeros(2, 7, dtype=torch.long))] * 2
    _, batches = read(graphs, ("x", "edges"), 2)
    assert [(batch["x"].shape, batch["edges"].shape) for batch in batches] == [((5, 3), (2, 7))] * 2


def test_a_limit_ends_an_endless_loader_and_spreads_over_an_array():
    assert len(read(iter(lambda: [X[:3]], None), limit=7)[0]) == 7
    chosen = in_order(read(np.arange(1000.0)[:, None], limit=20)[1])
    assert (len(chosen), chosen.max() > 500) == (20, True)


def test_nonfinite_samples_are_left_out_and_counted_once():
    x = X.clone()
    x[2, 0, 0, 0], x[5, 1, 1, 1] = np.nan, np.inf
    samples, _ = read(x)
    np.testing.assert_array_equal(in_order(list(samples.batches(3))), X[[0, 1, 3, 4, 6, 7, 8, 9]])
    assert (samples.used, samples.notes()) == (8, ["Left out 2 samples with NaN or Inf."])


@pytest.mark.parametrize(
    ("source", "match"),
    [
        ("absent.npy", "does not exist"),
        (__file__, "what to call"),
        (f"{__file__}:absent", "nothing called absent"),
        (f"{__file__}:read", "without arguments"),
        ({"a": X, "b": X}, "has a, b, but the model takes x"),
        (np.array(["a"]), "not a tensor of numbers"),
        (3, "the data is a int"),
        ([[{"image": X[0]}, {"image": X[1]}]], "list of like dicts"),
        ([1, 2], "where a batch should be"),
        ((1 / 0 for _ in "a"), "ZeroDivisionError"),
    ],
)
def test_unusable_data(source, match):
    with pytest.raises(SbnconvError, match=match):
        read(source)


def test_arrays_are_rearranged_only_if_the_model_refuses_them():
    grey = np.arange(2.0 * 8 * 8).reshape(2, 8, 8)
    assert open_model_data(conv(1), DataOptions(grey)).first(2)["input"].shape == (2, 1, 8, 8)
    assert open_model_data(conv(1), DataOptions(grey.astype(int))).first()["input"].dtype == np.float32
    last = X.permute(0, 2, 3, 1)
    np.testing.assert_array_equal(
        in_order([open_model_data(conv(), DataOptions(last)).first(10)], "input"), X
    )
    with pytest.raises(SbnconvError, match=r"does not run on the data \(2x3x4x4 float32\)"):
        open_model_data(conv(5), DataOptions(X))


def test_two_like_tensors_are_two_batches_and_a_note_says_so():
    samples, _ = read((X, -X))
    assert len(samples) == 20
    assert "If the second holds labels" in samples.notes()[0]
    assert read([X[:7], X[7:]])[0].notes() == []
    assert len(read([torch.ones(2, 50), torch.ones(2, 60)])[0]) == 4


class Masked(nn.Module):
    def forward(self, x, *, mask=1):
        return x * mask


def test_a_dict_reaches_a_keyword_only_input():
    assert list(open_model_data(Masked(), DataOptions({"x": X, "mask": X > 9})).first()) == ["x", "mask"]
    assert list(open_model_data(Masked(), DataOptions([(X, X)])).first()) == ["x"]

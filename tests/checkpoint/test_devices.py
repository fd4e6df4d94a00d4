"""`--device` moves what torch can use on an accelerator, and nothing else."""

import copy

import pytest
import torch
from torch import nn

from sbnconv import SbnconvError
from sbnconv._checkpoint import move_tensors, parse_device, read_checkpoint, tensors_in, write_checkpoint
from tests.checkpoint.files import small_model
from tests.helpers import cli_json, load, save

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("text", "device"),
    [
        *((text, "cpu") for text in ("cpu", "CPU", " Cpu ", "cpu:0")),
        *((text, "cuda:0") for text in ("cuda", "CUDA", "gpu", "0", "cuda0", "ROCm")),
        *((text, "cuda:1") for text in ("cuda:1", "GPU:1", "gpu 1", "cuda:01", "1")),
        ("MPS", "mps:0"),
    ],
)
def test_devices_as_people_type_them(text, device):
    assert parse_device(text) == str(torch.device(device))


@pytest.mark.parametrize("text", ["", ":", "meta", "cuda:-1", "0,1", "cuda:x", "fast"])
def test_what_is_no_device(text):
    with pytest.raises(SbnconvError, match="is not a device"):
        parse_device(text)


def test_an_index_can_be_left_open():
    assert parse_device("GPU", default_index=None) == "cuda"


def on_cpu_after_moving(value, folder, device="cuda:1", saved_on="cpu"):
    checkpoint = read_checkpoint(save(value, folder / "in.pt", saved_on))
    left = move_tensors(checkpoint.root, device).left
    write_checkpoint(checkpoint, folder / "out.pt")
    devices = {name: tensor.device for name, tensor in tensors_in(read_checkpoint(folder / "out.pt").root)}
    assert devices == {name: "cpu" if name in left else device for name in devices}
    return left


def stepped(kind, **options):
    model = nn.Linear(2, 2, bias=False)
    optimizer = kind(model.parameters(), **options)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("saved_on", ["cpu", "cuda:0"])
def test_random_state_goes_to_the_cpu(tmp_path, saved_on):
    value = {
        "model": small_model().state_dict(),
        "torch": torch.get_rng_state(),
        "cuda_rng": [torch.zeros(16, dtype=torch.uint8)],
        "sampler": torch.Generator(),
        "mask": torch.zeros(16, dtype=torch.uint8),
    }
    left = on_cpu_after_moving(value, tmp_path, saved_on=saved_on)
    assert [name.partition(".")[0] for name in left] == ["torch", "cuda_rng", "sampler"]


def test_an_optimizer_is_placed_as_torch_places_it(tmp_path):
    for optimizer in (stepped(torch.optim.Adam), stepped(torch.optim.Adam, fused=True)):
        # The meta device stands in for an accelerator.
        elsewhere = torch.optim.Adam(nn.Linear(2, 2, bias=False, device="meta").parameters())
        elsewhere.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        expected = [f"state.0.{k}" for k, v in elsewhere.state_dict()["state"][0].items() if v.is_cpu]
        assert on_cpu_after_moving(optimizer.state_dict(), tmp_path) == expected
        assert len(on_cpu_after_moving(optimizer, tmp_path)) == len(expected)


def test_other_scalars_of_an_optimizer(tmp_path):
    state = stepped(torch.optim.NAdam, lr=torch.tensor(0.1)).state_dict()
    assert on_cpu_after_moving(state, tmp_path) == ["state.0.step", "state.0.mu_product", "param_groups.0.lr"]


def test_what_an_accelerator_cannot_hold(tmp_path):
    value = {
        "packed": nn.utils.rnn.pack_sequence([torch.ones(2)]),
        "quantized": torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8),
        "double": torch.ones(2).double(),
    }
    assert on_cpu_after_moving(value, tmp_path) == ["packed.1", "quantized"]
    assert on_cpu_after_moving(value, tmp_path, "mps:0") == ["packed.1", "quantized", "double"]


def test_the_sizes_of_a_nested_tensor_stay_on_the_cpu(tmp_path):
    assert on_cpu_after_moving(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), tmp_path) == []
    tags = []
    load(tmp_path / "out.pt", map_location=lambda storage, tag: tags.append(tag) or storage)
    assert tags == ["cuda:1", "cpu", "cpu", "cpu"]


def test_convert_says_what_it_left(tmp_path):
    path = save({"model": small_model().state_dict(), "rng": torch.get_rng_state()}, tmp_path / "in.pt")
    notes = cli_json("convert", path, "--device", "GPU", "-o", tmp_path / "out.pt")["notes"]
    assert "Left on the CPU, where torch needs them: rng." in notes
    assert cli_json("audit", tmp_path / "out.pt")["devices"] == {"cuda:0": 7, "cpu": 1}

"""Models pickled before torch 0.4.1, made by taking from today's what they lacked."""

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv._checkpoint import count_devices, read_checkpoint
from tests.helpers import cli_json, load, save

LATER = ("track_running_stats", "align_corners", "recompute_scale_factor", "divisor_override", "padding_mode")


def network():
    """Today's spelling of what the old defaults did."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        nn.AvgPool2d(3),
        nn.InstanceNorm2d(4),
        nn.Upsample(scale_factor=2),
        nn.UpsamplingBilinear2d(scale_factor=2),
    )


def old_network():
    model = network()
    for module in model:
        for name in LATER:
            vars(module).pop(name, None)
    del model[1]._buffers["num_batches_tracked"], model[6].mode
    return model


def assert_behaves_as_network(model):
    reference, images = network(), torch.randn(2, 3, 5, 5)
    for training in (True, False):
        assert torch.equal(model.train(training)(images), reference.train(training)(images))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("to", ["sync", "plain", "torch-sync", "same"])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_converted_file_runs_and_trains_as_it_did(tmp_path, to, zipped):
    path = save(old_network(), tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(AttributeError):
        load(path)(torch.randn(2, 3, 5, 5))
    report = cli_json("convert", path, "--to", to)
    assert "old-model" in report["note_codes"]
    assert_behaves_as_network(load(report["output"]["path"]))
    assert cli_json("convert", report["output"]["path"], "--to", to)["output"] is None


def test_so_does_a_live_model(tmp_path):
    assert_behaves_as_network(sbnconv.convert(load(save(old_network(), tmp_path / "in.pt"))))


def test_the_new_counter_is_on_its_layers_device(tmp_path):
    report = cli_json("convert", save(old_network(), tmp_path / "in.pt", "cuda:1"))
    assert count_devices(read_checkpoint(tmp_path / "in.sync.pt").root) == {
        "cuda:1": report["devices"]["cuda:1"] + 1
    }

"""What the tests of recognition share."""

import pytest
import torch
from sbnconv._architectures import recognise
from torch import nn

from sbnconv._layers import Contents
from sbnconv._load import load_model
from sbnconv._load_options import LoadOptions
from tests.helpers import save


def library_model(spec, **arguments):
    """Built by the library itself, with no help from sbnconv."""
    library, name = spec.split(":")
    if library == "timm":
        return pytest.importorskip("timm").create_model(name, **arguments).eval()
    return pytest.importorskip("torchvision").models.get_model(name, **arguments).eval()


def recognised(tmp_path, value):
    contents = Contents(save(value, tmp_path / "in.pt"))
    return recognise(contents, contents.weights)


def loaded(tmp_path, value, model=None, data=None, **options):
    return load_model(save(value, tmp_path / "in.pt"), LoadOptions(model, **options), data=data)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def calibrated(model, images):
    """With the statistics of these images, as if it had been trained on them."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.reset_running_stats()
            layer.momentum = None
    with torch.no_grad():
        model.train()(images)
    return model.eval()


def assert_computes_the_same(ours, theirs, shape=(2, 3, 32, 32)):
    images = torch.randn(shape)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(images), theirs.eval()(images))

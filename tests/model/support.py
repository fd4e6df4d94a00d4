"""What the tests of loading share."""

import pytest
import torch

from sbnconv._layers import Contents
from sbnconv._model import load_model
from sbnconv._model.recognition import recognise
from sbnconv._question import Question
from sbnconv._source import Source
from tests.helpers import save

SMALL = "timm:test_resnet"


def library_model(spec, **arguments):
    """Built by the library itself, with no help from sbnconv."""
    library, name = spec.split(":")
    if library == "timm":
        return pytest.importorskip("timm").create_model(name, **arguments).eval()
    return pytest.importorskip("torchvision").models.get_model(name, **arguments).eval()


def recognised(tmp_path, value):
    contents = Contents(save(value, tmp_path / "in.pt"))
    return recognise(contents, contents.weights)


def proposed(tmp_path, value, model=None, **options):
    """The model, whatever is still open about it."""
    return load_model(Source(save(value, tmp_path / "in.pt"), model, **options))


def loaded(tmp_path, value, model=None, **options):
    """The model, about which nothing may be open."""
    result = proposed(tmp_path, value, model, **options)
    assert result.unknowns == []
    return result


def unknowns(tmp_path, value, model=None, **options):
    try:
        return proposed(tmp_path, value, model, **options).unknowns
    except Question as question:
        return question.unknowns


def asked(tmp_path, value, model=None, **options):
    """Each proposal, by the option that is asked for."""
    return {each.option: each.proposal for each in unknowns(tmp_path, value, model, **options)}


def codes(model):
    return [note.code for note in model.notes]


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_computes_the_same(ours, theirs, shape=(2, 3, 32, 32)):
    images = torch.randn(shape)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(images), theirs.eval()(images))

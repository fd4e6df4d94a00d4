"""What a model is taken to take, when there is no data."""

import onnx
import pytest
import torch
from torch import nn

from sbnconv import SbnconvError
from sbnconv._inputs import flags_from_dynamic_axes, open_inputs, settle_sizes
from sbnconv._question import Question
from sbnconv._runtime.onnx_runner import OnnxRunner
from sbnconv._runtime.torch_runner import TorchRunner
from sbnconv._source import InputConfig, Source
from tests.inputs.support import codes, conv, opened, proposals


def written(signature):
    return [str(spec) for spec in signature.specs]


def settled(model, **options):
    return settle_sizes(opened(model, **options), TorchRunner(model))


class Pair(nn.Module):
    def forward(self, x, mask):
        return x * mask


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["mask=2x3:bool", "2x3"], ["x=2x3:float32", "mask=2x3:bool"]),
        (["a=2x3", "b=2x3"], ["a=2x3:float32", "b=2x3:float32"]),
        (["NxT", "NxT"], ["x=batchxT:float32", "mask=batchxT:float32"]),
        (["1x0", "1x1"], ["x=1x0:float32", "mask=1x1:float32"]),
    ],
)
def test_flags_reach_the_models_parameters(flags, expected):
    inputs = opened(Pair(), inputs=flags)
    assert written(inputs.signature) == expected
    assert list(TorchRunner(Pair()).run(inputs.example)) == ["output"]


def test_a_size_that_nobody_gave_stays_dynamic():
    dynamic = ["input=1x3xheightxwidth:float32"]
    assert written(settled(conv()).signature) == dynamic
    assert written(settled(conv(), config=InputConfig((1, 3, 40, 40))).signature) == dynamic
    saved = InputConfig((1, 3, 40, 40), is_saved=True)
    assert written(settled(conv(), config=saved).signature) == ["input=1x3x40x40:float32"]


def test_the_only_size_that_runs_is_fixed():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 3))
    assert written(settled(model).signature) == ["input=1x1x28x28:float32"]


@pytest.mark.parametrize("middle", [nn.MaxPool2d(2), nn.Conv2d(2, 2, 2, 2)])
def test_one_of_several_sizes_is_asked_for(middle):
    with pytest.raises(Question) as asked:
        settled(nn.Sequential(conv(), middle, nn.Flatten(), nn.Linear(2 * 16 * 16, 3)))
    assert proposals(asked.value.unknowns) == {"--input": "1x3x32x32"}


@pytest.mark.parametrize("model", [Pair(), nn.Sequential(conv(), nn.Flatten(), nn.Linear(2 * 31 * 17, 3))])
def test_a_shape_that_nothing_shows_is_asked_for(model):
    with pytest.raises(Question) as asked:
        opened(model)
    assert proposals(asked.value.unknowns) == {"--input": None}
    assert len(asked.value.unknowns) == (2 if isinstance(model, Pair) else 1)


def test_the_first_layer_gives_a_vector_or_tokens():
    vector = opened(nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2, track_running_stats=False)))
    assert (written(vector.signature), codes(vector)) == (["input=2x5:float32"], ["assumed-input"])
    assert written(opened(nn.Embedding(9, 2)).signature) == ["input=1xlength:int64"]


def test_dynamic_axes_are_flags_in_another_spelling():
    runner = TorchRunner(Pair(), ((torch.ones(2, 3), torch.ones(2, 1)), {}))
    flags = flags_from_dynamic_axes(
        {"x": {0: "N", -1: "T"}, "mask": {0: "N"}, "output": [0]}, runner, runner.example
    )
    signature = open_inputs(Source(None, inputs=flags), runner).signature
    assert written(signature) == ["x=batchxT:float32", "mask=batchx1:float32"]
    assert (signature.batch_name, signature.requested) == ("N", {"batch", "T"})
    assert signature.fixed("T").shapes_at({"batch": 5}) == {"x": (5, 3), "mask": (5, 1)}
    for wrong in ({"y": [0]}, {"x": [2]}, {"x": {0: "a", 1: "a"}}, {"x": {0: "two words"}}, ["x"]):
        with pytest.raises(SbnconvError):
            flags_from_dynamic_axes(wrong, runner, runner.example)


def test_like_axes_of_a_graph_change_together(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[n,3,h,w] x, float[?,1,?,w2] m) => (float[n,3,h,w] y) {y = Mul(x, m)}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    runner = OnnxRunner(tmp_path / "m.onnx")
    signature = open_inputs(Source.of("m.onnx"), runner).signature
    assert written(signature) == ["x=batchx3xhxw:float32", "m=batchx1xhxw:float32"]
    for wrong in ("1x4x8x8", "y=1x3x8x8", "1x3x8x8:int64", ["1x3x8x8"] * 3):
        with pytest.raises(SbnconvError):
            open_inputs(Source.of("m.onnx", inputs=wrong), runner)

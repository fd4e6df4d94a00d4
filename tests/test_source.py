"""Shapes, types, scalings and arguments as people write them."""

import pytest
import torch

from sbnconv import SbnconvError
from sbnconv._question import Unknown
from sbnconv._source import (
    IMAGENET,
    InputSpec,
    Normalization,
    Source,
    batch_axis_name,
    parse_input,
    parse_inputs,
)


@pytest.mark.parametrize(
    "text",
    [
        *("1x3x32", "1X3X32", "1*3*32", "1\u00d73\u00d732", "1,3,32", "1 3 32", " 1 x 3 x 32 ", "1x3,32"),
        *("[1, 3, 32]", "(1,3,32)", "(1, 3, 32,)", "torch.Size([1, 3, 32])", "[1x3x32]", "1 * 3 * 32"),
    ],
)
def test_spellings_of_a_shape(text):
    assert parse_input(text) == InputSpec((1, 3, 32))


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("Nx3xHxW", InputSpec(("N", 3, "H", "W"))),
        ("NX3XHXW", InputSpec(("N", 3, "H", "W"))),
        ("N x 3 x H", InputSpec(("N", 3, "H"))),
        ("batchx3xheight", InputSpec(("batch", 3, "height"))),
        ("audio = 1x40xT : FP16", InputSpec((1, 40, "T"), "audio", "float16")),
        ("ids=1,max_length:torch.long", InputSpec((1, "max_length"), "ids", "int64")),
        ("1*max_length", InputSpec((1, "max_length"))),
        ("1 max_length", InputSpec((1, "max_length"))),
        ("(None, 3, ?)", InputSpec(("batch", 3, "input_dim2"))),
        ("input:0=2x3:np.float32", InputSpec((2, 3), "input:0", "float32")),
        ("images:1x3x8:half", InputSpec((1, 3, 8), "images", "float16")),
        ("lengths=N:int64", InputSpec(("N",), "lengths", "int64")),
        ("gain=[]", InputSpec((), "gain")),
    ],
)
def test_names_open_axes_and_types(text, spec):
    assert parse_input(text) == spec
    assert parse_input(str(spec)) == spec


def test_unnamed_axes_share_only_the_batch():
    first, second = parse_inputs(["-1x3x-1x-1", "-1x3x-1"])
    assert first.shape[0] == second.shape[0] == "batch"
    assert len({*first.shape[2:], second.shape[2]}) == 3


@pytest.mark.parametrize(
    "text",
    ["", "x=", "1x", "1x0", "1xx3", "-2x3", "1.5x3", "3:float7", "3:", "cat.jpg", "1xmax_length", "[1,3"],
)
def test_what_is_no_shape(text):
    with pytest.raises(SbnconvError):
        parse_inputs(text)


@pytest.mark.parametrize(
    ("text", "batch"), [("BxNx3", "B"), ("1xNx3", None), ("T", None), ("framesx3xHxW", "frames")]
)
def test_which_axis_is_the_batch(text, batch):
    specs = parse_inputs([text])
    assert batch_axis_name(specs) == batch


@pytest.mark.parametrize("given", ["1x3", ["1x3"], (1, 3), [(1, 3)], torch.Size([1, 3])])
def test_a_python_caller_may_give_a_shape_as_it_is(given):
    assert Source.of("m.pt", inputs=given).inputs == (InputSpec((1, 3)),)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ImageNet", IMAGENET),
        ("[0.485, 0.456, 0.406] / (0.229, 0.224, 0.225)", IMAGENET),
        ("0.485 0.456 0.406/0.229 0.224 0.225", IMAGENET),
        (([0.485, 0.456, 0.406], (0.229, 0.224, 0.225)), IMAGENET),
        ("-1 .. 1", Normalization((0.5,), (0.5,))),
        ("127.5/127.5", Normalization((0.5,), (0.5,))),
        ("0/255", Normalization((0,), (1,))),
        ("510/51", Normalization((2,), (0.2,))),
    ],
)
def test_spellings_of_a_normalization(text, expected):
    for found in (Normalization.parse(text), Normalization.parse(str(expected))):
        assert (*found.mean, *found.std) == pytest.approx((*expected.mean, *expected.std))


@pytest.mark.parametrize("text", ["coco", "0.5", "0.5/0", "nan/1", "/", "0,5/0,5", "1/2/3"])
def test_what_is_no_normalization(text):
    with pytest.raises(SbnconvError):
        Normalization.parse(text)


def test_a_command_repeats_what_was_said_and_answered(tmp_path):
    arguments = ["size=0.5x", "depth = 3", "bias=false", "name='7'"]
    source = Source.of("-w.pt", model="net.py:Net", model_args=arguments, data=tmp_path, inputs="NxT")
    assert source.model_args == {"size": "0.5x", "depth": 3, "bias": False, "name": "7"}
    assert [path.name for path in source.files] == ["-w.pt", tmp_path.name, "net.py"]
    answers = [
        Unknown("--model-arg depth", "4", ""),
        Unknown("--input", "1x8", ""),
        Unknown("--key", None, ""),
    ]
    words = source.answered(answers).command("audit", "-v")
    assert words[:5] == ["sbnconv", "audit", "./-w.pt", "--model", "net.py:Net"]
    assert Source.of("w.pt", model_args=words[6:13:2]).model_args == {**source.model_args, "depth": 4}
    assert words[13:] == ["--data", str(tmp_path), "--input", "1x8", "-v"]

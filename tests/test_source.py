"""Shapes and types as people write them."""

import pytest

from sbnconv import SbnconvError
from sbnconv._source.specs import InputSpec, batch_axis_name, parse_input, parse_inputs, usual_sizes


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
    assert [name for name, size in usual_sizes(specs).items() if size == 1] == ([batch] if batch else [])

"""The batch is dynamic only where the graph is right at every size."""

import math

import onnxruntime
import pytest
import torch
from torch import nn

from sbnconv import SbnconvError, export_onnx
from tests.export.models import Custom, assert_matches, codes, images, interface, quick_export
from tests.helpers import cli_json

pytestmark = pytest.mark.slow

FIXED_BATCH = {
    "reshapes to one row": lambda y: y.reshape(1, 144),
    "loops over samples": lambda y: torch.stack([sample.sum() for sample in y]),
    "differs for one sample": lambda y: y if y.shape[0] > 1 else -y,
    "differs for large batches": lambda y: y if y.shape[0] < 16 else -y,
    "looks its size up as text": lambda y: y * {"7": 2}.get(str(y.shape[0]), 1),
}


@pytest.mark.parametrize("name", FIXED_BATCH)
def test_a_model_that_cannot_take_a_dynamic_batch(out, name):
    model = Custom(FIXED_BATCH[name])
    report = export_onnx(model, images(), out)
    assert codes(report) == ["fixed-batch"]
    assert report.verification.batch_sizes == [1]
    assert interface(out)[0] == {"x": [1, 3, 8, 8]}
    assert_matches(out, model, images())


@pytest.mark.parametrize("special", [lambda n: n % 8 == 0, lambda n: n == 100])
def test_another_path_at_a_rare_batch_size_fixes_the_batch(out, special):
    model = Custom(lambda y: 2 * y if special(y.shape[0]) else y)
    assert codes(export_onnx(model, images(), out)) == ["fixed-batch"]
    assert interface(out)[0] == {"x": [1, 3, 8, 8]}


def test_a_test_of_the_batch_size_that_changes_nothing_keeps_it_dynamic(out):
    model = Custom(lambda y: y.clone() if y.shape[0] == 7 else y)
    assert export_onnx(model, images(), out).verification.batch_sizes == [1, 3, 7]
    assert_matches(out, model, images(7))


@pytest.mark.parametrize("split", [lambda y: y.chunk(math.ceil(y.shape[0] / 512)), lambda y: y.split(600)])
def test_a_model_that_works_through_its_batch_in_parts(out, split):
    model = Custom(lambda y: torch.cat([part.tanh() for part in split(y)]))
    report = export_onnx(model, images(2), out)
    assert_matches(out, model, images(2 if "fixed-batch" in codes(report) else 700))


def test_a_model_that_takes_only_large_batches(out):
    model = Custom(lambda y: y.topk(6, dim=0).values)
    assert export_onnx(model, images(6), out).verification.batch_sizes == [6, 7]
    assert_matches(out, model, images(9))


class DoublesFullBatches(nn.Module):
    def forward(self, y):
        return 2 * y if y.shape[0] % 8 == 0 else y


def test_the_older_exporter_is_held_to_the_same_tests(out):
    assert codes(quick_export(Custom(DoublesFullBatches()), images(), out)) == ["fixed-batch"]
    assert interface(out)[0] == {"x": [1, 3, 8, 8]}


def as_a_saved_program(model, size, out):
    program = torch.export.export(model, (images(2),), dynamic_shapes=({0: size},))
    torch.export.save(program, out.with_suffix(".pt2"))
    return cli_json("export", out.with_suffix(".pt2"), "-o", out, "--trust")


def test_a_program_that_refuses_some_sizes_gets_a_fixed_batch(out):
    model = Custom(DoublesFullBatches())
    result = as_a_saved_program(model, torch.export.Dim.AUTO, out)
    assert (result["note_codes"], "=8" in result["notes"][0]) == (["fixed-batch"], True)
    assert interface(out)[0] == {"x": [2, 3, 8, 8]}
    assert_matches(out, model, images(2))


def assert_refuses(path, x):
    with pytest.raises(Exception, match="size_limits"):
        onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})


def test_the_file_refuses_sizes_outside_a_programs_declared_range(out):
    model = Custom(lambda y: y if y.shape[0] <= 32 and y.shape[3] >= 5 else -y)
    shapes = {0: torch.export.Dim("size", max=32), 3: torch.export.Dim("width", min=7, max=2000)}
    program = torch.export.export(model, (images(2),), dynamic_shapes=(shapes,))
    export_onnx(program, images(2), out, dynamic_axes={"x": {3: "width"}})
    assert interface(out)[0] == {"x": ["batch", 3, 8, "width"]}
    assert_matches(out, model, torch.randn(1, 3, 8, 2000))
    assert_matches(out, model, torch.randn(32, 3, 8, 7))
    for shape in [(33, 3, 8, 8), (1, 3, 8, 6), (1, 3, 8, 2001)]:
        assert_refuses(out, torch.randn(shape))


def test_a_saved_program_s_range_reaches_the_file(out):
    model = Custom(nn.ReLU())
    assert as_a_saved_program(model, torch.export.Dim("size", max=4096), out)["notes"] == []
    assert_matches(out, model, images(4096))
    assert_refuses(out, images(4097))


def test_a_program_without_example_inputs_is_held_to_its_conditions_too(out):
    program = torch.export.export(
        Custom(DoublesFullBatches()), (images(2),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    program.example_inputs = None
    [note] = export_onnx(program, images(2), out).notes
    assert (note.code, "=8" in note) == ("fixed-batch", True)
    assert program.example_inputs is None


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch does not say when it withholds them")
def test_conditions_that_torch_withholds_are_not_taken_to_hold(out, monkeypatch):
    monkeypatch.setattr(torch.export._unlift, "_ok_to_generate_guards_fn", lambda: False)
    assert as_a_saved_program(Custom(nn.ReLU()), torch.export.Dim.AUTO, out)["note_codes"] == ["fixed-batch"]
    assert interface(out)[0] == {"x": [2, 3, 8, 8]}


def test_conditions_that_torch_has_renamed_fail_the_export(out, monkeypatch):
    program = torch.export.export(
        Custom(DoublesFullBatches()), (images(2),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    unlift = torch.export.ExportedProgram.module
    monkeypatch.setattr(torch.export.ExportedProgram, "module", lambda self: unlift(self, check_guards=False))
    with pytest.raises(SbnconvError, match="has no _guards_fn"):
        export_onnx(program, images(2), out)
    assert not out.exists()

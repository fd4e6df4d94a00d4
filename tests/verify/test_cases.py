"""Which inputs the check compares on."""

from dataclasses import replace

import numpy as np
import pytest

from sbnconv import SbnconvError
from sbnconv._errors import CannotRun
from sbnconv._verify import FixedAxis, OutputsChanged, case_at, make_cases, most_informative
from tests.verify.runners import Function, codes, inputs_of, verdict


def sizes_tried(accepts, side=64):
    def model(x):
        assert accepts(*x.shape[2:]), "not this size"
        return x.repeat(32, 1)  # So large that no further cases are cheap.

    inputs = inputs_of("Nx3xHxW", data=np.ones((1, 3, side, side), "f4"))
    cases = make_cases(Function(model), inputs)
    return {(case.sizes["H"], case.sizes["W"]) for case in cases}


def test_dynamic_axes_get_three_sizes_with_odd_and_oblong_ones():
    others = sizes_tried(lambda height, width: True) - {(64, 64)}
    assert len(others) == 2
    assert all(height % 2 and width % 2 and height != width for height, width in others)


@pytest.mark.parametrize(("stride", "side"), [(8, 64), (32, 64), (32, 32), (14, 56)])
def test_the_sizes_are_as_awkward_as_the_model_allows(stride, side):
    sizes = sizes_tried(lambda height, width: height % stride == width % stride == 0, side)
    assert len(sizes) == 3
    assert any(height // stride % 2 for height, _ in sizes - {(side, side)}) or side == stride


@pytest.mark.parametrize(
    "accepts", [lambda h, w: h == w, lambda h, w: max(h, w) <= 64, lambda h, w: min(h, w) >= 64]
)
def test_three_sizes_are_found_within_the_model_s_limits(accepts):
    assert len(sizes_tried(accepts)) == 3


def test_an_axis_that_has_only_one_size_is_named():
    with pytest.raises(FixedAxis) as caught:
        sizes_tried(lambda height, width: width == 64)
    assert caught.value.axis == "W"


def test_a_size_that_is_singled_out_is_added_unless_the_model_refuses_it():
    cases = make_cases(Function(lambda x: x[..., 5]), inputs_of("Nx3x16xW"))
    assert case_at(cases, {"batch": 1, "W": 100}).inputs["x"].shape == (1, 3, 16, 100)
    for width in (3, 10**9):
        with pytest.raises(CannotRun):
            case_at(cases, {"batch": 1, "W": width})


def test_a_size_that_was_frozen_is_a_mismatch():
    result = verdict(lambda x: x / x.shape[3], lambda x: x / 224, "Nx1x2xW")
    assert result.case.sizes["W"] != 224


def test_outputs_that_come_and_go_are_refused():
    with pytest.raises(OutputsChanged):
        make_cases(Function(tuple), inputs_of("Nx4"))


def test_the_caller_s_example_is_compared():
    example = np.full((2, 4), 7.25, "f4")
    result = verdict(lambda x: 2 * x, lambda x: 2 * x + (x == 7.25), inputs_of("2x4", example=example))
    assert result.case.inputs["x"] is example


def test_an_example_that_gives_nan_is_left_out_with_a_note():
    result = verdict(np.log, np.log, inputs_of("1x2", example=np.array([[-1, 2]], "f4")))
    assert (result.problem, codes(result)) == (None, ["example-not-compared"])


def numbered(count, shape=(3, 4, 4)):
    return (1000 + np.arange(count, dtype="f4")).reshape(-1, *[1] * len(shape)) * np.ones(shape, "f4")


@pytest.mark.parametrize("rows", ["N", 1, 4])
def test_every_sample_of_small_data_is_compared_whatever_the_batch(rows):
    data = numbered(21)
    inputs = inputs_of(f"{rows}x3x4x4", data=iter([data[:18], data[18:]]))
    assert verdict(np.negative, np.negative, inputs).verification.real_samples == 21
    assert 1020 in verdict(np.negative, lambda x: (x == 1020) - x, inputs).case.inputs["x"]


def test_large_data_is_run_only_as_far_as_is_needed():
    inputs = inputs_of("1x3x224x224", data=numbered(48, (3, 224, 224)))
    rare = next(batch for index, batch in enumerate(inputs.samples.batches(1)) if index == 40)["x"].max()
    cases = make_cases(Function(lambda x: x[..., 0]), inputs)
    assert sum(case.real_samples for case in cases) == 16
    runner = Function(lambda x: x[:1, 0, 0, :5][x[:1, 0, 0, :5] == rare])
    assert most_informative(make_cases(runner, inputs)).inputs["x"].max() == rare
    assert runner.calls < 48


def test_data_that_fits_no_call_is_refused():
    inputs = replace(inputs_of("Nx3x16x16"), samples=inputs_of(data=numbered(2)).samples)
    with pytest.raises(SbnconvError, match="1x3x4x4"):
        make_cases(Function(np.negative), inputs)


def test_a_huge_fixed_batch_gets_varied_samples():
    cases = make_cases(Function(lambda x: x[:, :2]), inputs_of("200000x4"))
    assert [len(np.unique(case.inputs["x"][:, 0])) > 190_000 for case in cases] == [True, True]


def values_of(model, name, tables=(), **shapes):
    inputs = inputs_of(*shapes.values(), names=list(shapes))
    return [case.inputs[name] for case in make_cases(Function(model, tables=tables), inputs)]


@pytest.mark.parametrize("shape", ["Nx40x100", "Nx100x40", "Nx512x20"])
def test_lengths_end_inside_the_sequence_whichever_axis_that_is(shape):
    time = 20 if "20" in shape else 100
    lengths = values_of(lambda x, n: x.sum((1, 2)) * n, "n", x=shape, n="N:int64")
    assert all((each[:-1] >= each[1:]).all() for each in lengths)
    lengths = np.concatenate(lengths)
    assert lengths.min() >= 10
    assert (lengths < time).any()


def test_lengths_suit_a_model_that_pads_to_the_longest():
    def model(x, lengths):
        return x * (np.arange(lengths.max()) < lengths[:, None, None])

    lengths = values_of(model, "lengths", x="Nx80x50", lengths="N:int64")
    assert {each.max() for each in lengths} == {50}
    assert min(each.min() for each in lengths) < 50


def test_each_input_of_ids_spans_its_own_table():
    words, kinds = np.arange(5000.0), np.arange(2.0)
    inputs = dict.fromkeys(["ids", "kinds", "attention_mask"], "Nx30:int64")

    def values(index):
        return values_of(
            lambda a, b, mask: (words[a] + kinds[b]) * mask, list(inputs)[index], (5000, 2), **inputs
        )

    assert len(np.unique(np.concatenate(values(0)))) > 100
    assert set(np.concatenate(values(1)).ravel()) == {0, 1}
    assert all(mask[:, 0].all() and not mask[:, -1].any() for mask in values(2))


def test_a_class_for_each_sample_is_not_taken_for_a_length():
    table = np.arange(10.0)
    classes = values_of(lambda z, y: z + table[y, None], "y", (10,), z="Nx100", y="N:int64")
    assert len(np.unique(np.concatenate(classes))) > 4


def test_a_class_spans_its_table_beside_lengths_whose_placeholder_does_not_run():
    def model(x, speaker, lengths):
        return x * (np.arange(lengths.max()) < lengths[:, None]).reshape(x.shape) + table[speaker, None]

    table = np.arange(10.0)
    speakers = values_of(model, "speaker", (10,), x="Nx50", speaker="N:int64", lengths="N:int64")
    assert len(np.unique(np.concatenate(speakers))) > 4


def test_a_masked_image_is_no_mask():
    images = values_of(np.negative, "masked_image", masked_image="Nx3x8x8")
    assert len(np.unique(images[0])) > 100

"""Which inputs the check compares on."""

import numpy as np
import pytest

from sbnconv import SbnconvError
from sbnconv._data import BATCH, Examples, placeholder
from sbnconv._verify import FixedAxis, make_cases, most_informative, with_sizes
from tests.verify.runners import Function, image, verdict

OPEN = {0: BATCH, 2: "H", 3: "W"}


def sizes_tried(accepts, side=64):
    def model(x):
        assert accepts(*x.shape[2:]), "not this size"
        return x + 1

    cases = make_cases(Function(model), image(axes=OPEN, shape=(1, 3, side, side)))
    return {(case.sizes["H"], case.sizes["W"]) for case in cases}


def test_open_axes_get_three_sizes_with_odd_and_oblong_ones():
    others = sizes_tried(lambda height, width: True) - {(64, 64)}
    assert len(others) == 2
    assert all(height % 2 and width % 2 and height != width for height, width in others)


@pytest.mark.slow
@pytest.mark.parametrize(("stride", "side"), [(8, 64), (32, 64), (32, 32), (14, 56)])
def test_the_sizes_are_as_awkward_as_the_model_allows(stride, side):
    sizes = sizes_tried(lambda height, width: height % stride == width % stride == 0, side)
    assert len(sizes) == 3
    assert any(height // stride % 2 for height, _ in sizes - {(side, side)}) or side == stride


@pytest.mark.slow
@pytest.mark.parametrize(
    "accepts", [lambda h, w: h == w, lambda h, w: max(h, w) <= 64, lambda h, w: min(h, w) >= 64]
)
def test_three_sizes_are_found_within_the_model_s_limits(accepts):
    assert len(sizes_tried(accepts)) == 3


def test_an_axis_that_has_only_one_size_is_named():
    with pytest.raises(FixedAxis, match="not this size") as caught:
        sizes_tried(lambda height, width: width == 64)
    assert caught.value.axis == "W"


def test_a_size_that_is_singled_out_is_added_unless_the_model_refuses_it():
    runner, examples = Function(lambda x: x[..., 5]), image(axes=OPEN)
    cases = make_cases(runner, examples)
    [added] = with_sizes(cases, [{"W": 3}, {"W": 100}, {"W": 16}], runner, examples)[len(cases) :]
    assert added.inputs[0].shape == (1, 3, 16, 100)


def test_a_size_that_was_frozen_is_a_mismatch():
    result = verdict(lambda x: x / x.shape[3], lambda x: x / 16, image(axes=OPEN))
    assert "and W=" in result.problem


def test_the_caller_s_example_is_compared():
    example = np.full((2, 4), 7.25, "f4")
    examples = Examples([example], is_given=True)
    result = verdict(lambda x: 2 * x, lambda x: 2 * x + (x == 7.25), examples)
    assert result.problem.endswith("on the example inputs")


def test_an_example_that_gives_nan_is_left_out_with_a_note():
    result = verdict(np.log, np.log, Examples([np.array([[-1, 2]], "f4")], is_given=True))
    assert result.problem is None
    assert result.notes == ["The example inputs were not compared: the model's answer is not finite."]


def numbered(count, shape=(3, 16, 16)):
    return (1000 + np.arange(count, dtype="f4")).reshape(-1, *[1] * len(shape)) * np.ones(shape, "f4")


@pytest.mark.slow
@pytest.mark.parametrize("axes", [{}, {0: BATCH}])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_every_sample_of_small_data_is_compared_whatever_the_batch(axes, batch_size):
    data = numbered(21)
    examples = image(axes=axes, shape=(batch_size, 3, 16, 16), data=[[data[:18]], [data[18:]]])
    assert verdict(np.negative, np.negative, examples).verification.real_samples == 21
    assert "21 of the data" in verdict(np.negative, lambda x: (x == 1020) - x, examples).problem


def test_large_data_is_read_only_as_far_as_is_needed():
    read = []

    def batches():
        for index in range(1000):
            read.append(index)
            yield [np.full((1, 3, 224, 224), 1000 + index, "f4")]

    def rare(x):
        return x[:1, 0, 0, :5][x[:1, 0, 0, :5] == 1040]

    make_cases(Function(lambda x: x[..., 0]), image(shape=(1, 3, 224, 224), data=batches()))
    assert len(read) == 16
    cases = make_cases(Function(rare), image(axes={}, shape=(1, 3, 224, 224), data=batches()))
    assert most_informative(cases).origin == "sample 41 of the data"
    assert len(read) == 16 + 41


def test_data_that_fits_no_call_is_refused():
    with pytest.raises(SbnconvError, match=r"data has the shapes \[\(2, 3, 8, 8\)\]"):
        make_cases(Function(np.negative), image(data=[[numbered(2, (3, 8, 8))]]))


def values_of(model, index, tables=(), axes=None, **inputs):
    arrays = [placeholder(*each) for each in inputs.values()]
    examples = Examples(arrays, axes or [{0: BATCH}] * len(arrays), names=list(inputs))
    return [case.inputs[index] for case in make_cases(Function(model, tables), examples)]


@pytest.mark.parametrize("shape", [(1, 40, 100), (1, 100, 40), (1, 512, 20)])
def test_lengths_end_inside_the_sequence_whichever_axis_that_is(shape):
    time = 20 if 20 in shape else 100
    lengths = values_of(lambda x, n: x.sum((1, 2)) * n, 1, x=(shape, "f4"), n=((1,), "i8"))
    assert all((each[:-1] >= each[1:]).all() for each in lengths)
    lengths = np.concatenate(lengths)
    assert lengths.min() >= 10
    assert (lengths < time).any()


def test_lengths_suit_a_model_that_pads_to_the_longest():
    def model(x, lengths):
        return x * (np.arange(lengths.max()) < lengths[:, None, None])

    lengths = values_of(model, 1, x=((1, 80, 50), "f4"), lengths=((1,), "i8"))
    assert {each.max() for each in lengths} == {50}
    assert min(each.min() for each in lengths) < 50


def test_each_input_of_ids_spans_its_own_table():
    words, kinds = np.arange(5000.0), np.arange(2.0)
    inputs = {"ids": ((1, 30), "i8"), "kinds": ((1, 30), "i8"), "attention_mask": ((1, 30), "i8")}

    def values(index):
        return values_of(lambda a, b, mask: (words[a] + kinds[b]) * mask, index, (5000, 2), **inputs)

    assert len(np.unique(np.concatenate(values(0)))) > 100
    assert set(np.concatenate(values(1)).ravel()) == {0, 1}
    assert all(mask[:, 0].all() and not mask[:, -1].any() for mask in values(2))


def test_a_class_for_each_sample_is_not_taken_for_a_length():
    table = np.arange(10.0)
    classes = values_of(lambda z, y: z + table[y, None], 1, (10,), z=((1, 100), "f4"), y=((1,), "i8"))
    assert len(np.unique(np.concatenate(classes))) > 4


def test_even_the_longest_of_a_fixed_batch_is_sometimes_short():
    inputs = {"x": ((4, 8, 50), "f4"), "lengths": ((4,), "i8")}
    lengths = values_of(lambda x, lengths: x[..., : lengths.max()], 1, axes=[{}, {}], **inputs)
    assert {each.max() == 50 for each in lengths} == {False, True}


def test_a_masked_image_is_no_mask():
    images = values_of(np.negative, 0, masked_image=((1, 3, 8, 8), "f4"))
    assert len(np.unique(images[0])) > 100

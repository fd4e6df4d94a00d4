"""The tolerance follows each part of an output, and the verdict says what went unseen."""

import numpy as np
import pytest

from tests.verify.runners import IMAGE, codes, inputs_of, sigmoid, verdict


def boxes_and_scores(layout, fault=0.0):
    def model(x):
        y = x.reshape(len(x), 6, -1)
        table = np.concatenate([640 * sigmoid(y[:, :4]), sigmoid(y[:, 4:] + x.dtype.type(fault))], 1)
        return layout(table)

    return model


LAYOUTS = {
    "channels first": lambda table: table,
    "a row for each box": lambda table: table.transpose(0, 2, 1),
    "flat": lambda table: table.reshape(len(table), -1),
    "one box": lambda table: table[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("dtype", "fault"), [("f4", 2e-4), ("f2", 0.1)])
def test_scores_do_not_hide_behind_boxes(layout, dtype, fault):
    sound = boxes_and_scores(layout)
    assert (
        verdict(sound, lambda x: sound(x.astype("f8")).astype(dtype), f"{IMAGE}:{np.dtype(dtype)}").problem
        is None
    )
    result = verdict(sound, boxes_and_scores(layout, fault), f"{IMAGE}:{np.dtype(dtype)}")
    assert result.problem
    assert result.verification.tolerance < result.verification.max_error < fault


@pytest.mark.parametrize("seed", range(4))
def test_channels_that_a_relu_all_but_cuts_off_raise_no_alarm(seed):
    random = np.random.default_rng(seed)
    weight = (random.normal(size=(768, 500)) * np.exp(random.normal(size=500)) / 28).astype("f4")

    def features(noise):
        return lambda x: np.maximum(x.reshape(len(x), -1) @ (weight * noise) - 1, 0).astype("f2")

    rounding = 1 + random.uniform(-1, 1, weight.shape).astype("f4") * 2**-12
    assert verdict(features(1), features(rounding), f"{IMAGE}:float16").problem is None


def test_a_half_graph_of_a_single_model_gets_half_s_tolerance_and_no_more():
    def rounded(scale):
        return lambda x: np.tanh(x.astype("f2")) * np.float16(scale)

    assert verdict(np.tanh, rounded(1)).problem
    assert verdict(np.tanh, rounded(1), becomes_half=True).problem is None
    assert verdict(np.tanh, rounded(1.01), becomes_half=True).problem


def detector(arrange=lambda order: order, threshold=0.0, label_shift=0):
    """Its scores come in equal pairs, whose order is for the runtime to choose."""

    def model(x):
        rows = x[0].reshape(-1, 6)[:40]
        scores = np.repeat(sigmoid(rows[:20, 4]), 2)
        order = arrange(np.argsort(-scores, kind="stable"))
        order = order[scores[order] > threshold]
        return 100 * rows[order, :4], scores[order], np.roll(order % 7, label_shift)

    return model


def swap_pairs(order):
    return order.reshape(-1, 2)[:, ::-1].ravel()


def as_one_table(model):
    return lambda x: np.column_stack(model(x)).astype("f4")[None]


def for_each_class(model):
    return lambda x: tuple(np.stack([y, y])[None] for y in model(x))


def twice(model):
    return lambda x: (*model(x), *model(x[:, ::-1]))


@pytest.mark.parametrize("form", [lambda model: model, as_one_table, for_each_class, twice])
def test_rows_may_swap_only_where_their_scores_tie(form):
    def compared(other):
        return verdict(form(detector()), form(other), "1x3x16x16")

    swapped = compared(detector(swap_pairs))
    assert (swapped.problem, swapped.notes) == (None, [])
    assert compared(detector(lambda order: order[::-1])).problem
    assert compared(detector(lambda order: order[[2, 3, 0, 1, *range(4, 40)]])).problem
    assert compared(detector(label_shift=1)).problem
    assert compared(detector(lambda order: order[:-1])).problem


@pytest.mark.parametrize(("lost", "passes"), [(1, True), (8, False)])
def test_a_row_at_the_threshold_may_come_or_go(lost, passes):
    sample = np.linspace(0.1, 0.9, 32, dtype="f4")[None]
    threshold = np.nextafter(sample[0, 10], 0)

    def model(x):
        return np.sort(x[x > threshold])[::-1]

    def graph(x):
        return model(x)[:-lost] if np.array_equal(x, sample) else model(x)

    result = verdict(model, graph, inputs_of("1x32", data=sample))
    assert (result.problem is None) == passes


BLIND = {
    "empty": lambda x: x[x > 1e9],
    "the same": lambda x: np.tanh(abs(x) + 50),
    "is weak": lambda x: np.sin(x * 1e7),
}


@pytest.mark.parametrize("state", BLIND)
def test_an_output_that_shows_nothing_is_listed(state):
    def model(x):
        return 2 * x, BLIND[state](x)

    result = verdict(model, lambda x: tuple(y.astype("f4") for y in model(x.astype("f8"))))
    assert (result.problem, result.verification.unchecked) == (None, ["out1"])
    assert codes(result) == ["weak-check" if state == "is weak" else "unchecked-output"]


def test_a_bias_that_no_input_moves_is_listed():
    def model(x):
        return np.arange(10, dtype="f4") + 1e-9 * x.reshape(len(x), -1)[:, :10]

    assert verdict(model, model).verification.unchecked == ["out0"]


def test_the_labels_of_a_detector_with_one_class_are_checked():
    def model(x):
        boxes, scores, labels = detector()(x)
        return boxes, scores, np.ones_like(labels)

    assert verdict(model, model, "1x3x16x16").verification.unchecked == []


SHY = {
    "finds only what is bright": lambda x: x[:1].mean((2, 3))[x[:1].mean((2, 3)) > 1.5],
    "saturates": lambda x: np.tanh(3000 * x.mean(1) ** 2 + 3000 * x.var(1)),
    "takes pixels": lambda x: np.maximum(x - 100, 0),
}


@pytest.mark.parametrize("model", SHY.values(), ids=SHY)
def test_other_inputs_are_tried_until_an_output_shows(model):
    inputs = "1x3x64x64"
    assert verdict(model, model, inputs).verification.unchecked == []
    assert verdict(model, lambda x: model(x * np.float32(1.01)), inputs).problem


def test_a_few_wrong_labels_are_a_mismatch():
    def wrong(x):
        labels = x.argmax(1)
        labels[:, 0, :2] += 1
        return labels

    assert verdict(lambda x: x.argmax(1), wrong).problem


def test_scores_that_are_all_zero_do_not_hide_behind_boxes_either():
    def model(score):
        return lambda x: np.concatenate([640 * sigmoid(x), np.full_like(x[:, :1], score)], 1)

    assert verdict(model(0), model(0), f"{IMAGE}:float16").problem is None
    assert verdict(model(0), model(0.1), f"{IMAGE}:float16").problem


ODD_OUTPUTS = {
    "a scalar": lambda x: x.sum(),
    "a whole scalar": lambda x: np.int64(1000 * x.max()),
    "booleans": lambda x: x > 0,
    "text": lambda x: np.where(x[:, 0, 0] > 0, "yes", "no").astype(object),
    "a text for each sample": lambda x: np.where(x[:, 0, 0, 0] > 0, "yes", "no").astype(object),
    "doubles": lambda x: x.astype("f8") ** 3,
}


@pytest.mark.parametrize("model", ODD_OUTPUTS.values(), ids=ODD_OUTPUTS)
def test_outputs_of_any_type_and_shape(model):
    result = verdict(model, model)
    assert (result.problem, result.verification.unchecked) == (None, [])
    assert verdict(model, lambda x: model(x + 0.5)).problem


def test_scalar_and_empty_inputs():
    inputs = inputs_of("[]", "[]:int64", "2x0", names="abc")

    def model(gain, steps, nothing):
        return gain * steps + nothing.sum()

    assert verdict(model, model, inputs).problem is None
    assert verdict(model, lambda *inputs: model(*inputs) * 1.001, inputs).problem


def test_a_detector_that_finds_nothing_in_some_cases():
    def model(x):
        return x.reshape(-1, 4)[: 5 * (len(x) > 1)]

    assert verdict(model, model).verification.unchecked == []


def test_a_branch_that_rounding_flips_is_a_tie_and_sets_no_tolerance():
    sample = np.linspace(0.1, 0.9, 32, dtype="f4")[None]

    def model(x):
        return x * (-1 if 0 < abs(x - sample).max() < 1e-3 else 1)

    def graph(x):
        return x * (-1 if abs(x - sample).max() < 1e-3 else 1)

    result = verdict(model, graph, inputs_of("1x32", data=sample))
    assert (result.problem, result.verification.tolerance < 1e-4) == (None, True)
    assert codes(result) == ["ties"]
    assert " 32 " in result.notes[0]

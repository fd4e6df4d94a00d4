"""Folds that their type cannot bear are declined, and the tests' own comparison sees a small fault."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from sbnconv._fold import folding
from sbnconv._fold.affine import Affine
from tests.fold.graphs import Graph, assert_all_folded, fold, fold_unchecked

HALF = ir.DataType.FLOAT16


def test_nothing_downstream_hides_a_fault_from_these_tests(monkeypatch):
    g = Graph(4, 6, 6)
    model = g.model(g.relu(g.op("Sub", g.op("Tanh", g.bn(g.conv(g.x, 4, 4), 4)), g.constant(5))))
    assert_all_folded(model)
    honest, off = folding._affine_of_site, Affine.of(np.array([1, 1.001, 1, 1])[:, None, None], 0, 4)
    monkeypatch.setattr(folding, "_affine_of_site", lambda *arguments: honest(*arguments).then(off))
    with pytest.raises(AssertionError):
        fold(model)


def test_float32_bears_large_numbers_that_cancel():
    g = Graph(2048)
    y = g.op("MatMul", g.bn(g.x, 2048, mean=300, gamma=1, var=1), g.constant(np.full((2048, 8), 1 / 45)))
    assert_all_folded(g.model(y))


@pytest.mark.parametrize("spread", [1e-2, 1, 1e2])
def test_faint_and_dead_channels_fold_in_float16(spread):
    g = Graph(4, 6, 6, dtype=np.float16)
    y = g.bn(g.conv(g.x, 4, 4, bias=False), 4, gamma=[30, 0.1, 1e-6, 0], mean=0, var=spread**2)
    assert_all_folded(g.model(y), tolerance=1e-2)


def far_from_zero(dtype):
    g = Graph(16, dtype=dtype)
    return g.model(g.linear(g.bn(g.x, 16, "bn", mean=256), 16, 8))


def faint_weights_on_a_large_input(dtype):
    g = Graph(16, dtype=dtype)
    y = g.op("MatMul", g.x, g.weight(16, 4))
    return g.model(
        g.op("BatchNormalization", y, *map(g.constant, ([1, 1, 1, 2e-4], [0] * 4, [0] * 4, [6e4] * 4)))
    )


@pytest.mark.parametrize("model", [far_from_zero, faint_weights_on_a_large_input])
def test_a_fold_that_loses_accuracy_in_float16_is_declined(model):
    assert fold_unchecked(model(np.float32)).kept == {}
    for folded in (fold(model(np.float16), tolerance=0), fold_unchecked(model(np.float32), precision=HALF)):
        [reason] = folded.kept.values()
        assert "lose accuracy in float16" in reason
    assert fold_unchecked(model(np.float16), precision=ir.DataType.FLOAT).kept == {}


def test_weights_that_would_overflow_the_precision_asked_for():
    g = Graph(4, 5, 5)
    model = g.model(g.bn(g.conv(g.x, 4, 4), 4, "bn", gamma=6e4, var=0))
    assert "overflow float16" in fold_unchecked(model, precision=HALF).kept["bn"]


@pytest.mark.parametrize("kind", ["backwards", "forwards", "merge"])
def test_no_weight_becomes_subnormal(kind):
    g = Graph(4, 5, 5)
    faint = np.array([1e-20, 1e-20, 1, 1])
    weight = g.constant(g.random.normal(size=(4, 4, 1, 1)) * faint[:, None, None, None])
    y = g.op("Conv", g.bn(g.x, 4, gamma=faint) if kind == "forwards" else g.x, weight, g.constant(faint))
    if kind == "merge":
        y = g.op("Add", g.op("Mul", y, g.constant(faint[:, None, None])), g.bn(g.x, 4))
    for each in assert_all_folded(
        g.model(g.bn(y, 4, gamma=faint) if kind == "backwards" else y)
    ).model.graph.initializer:
        sizes = abs(numpy_helper.to_array(each))
        assert sizes[sizes > 0].min() >= np.finfo(np.float32).smallest_normal


def test_subnormal_weights_that_matter_keep_the_layer():
    g = Graph(4)
    y = g.op("MatMul", g.x, g.constant(np.ones((4, 2))))
    y = g.op("BatchNormalization", y, *map(g.constant, ([1e-21, 1e-18], [0, 0], [0, 0], [1e36, 1e36])))
    assert "lose accuracy in float32" in next(iter(fold_unchecked(g.model(y)).kept.values()))

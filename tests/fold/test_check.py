"""Each fold is checked where it is made: for faults, and for what its type cannot bear."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from sbnconv._fold import branches, fold_model, folding, rewrite, weights
from sbnconv._fold.affine import Affine
from sbnconv._fold.check import probes
from sbnconv._fold.rules import FORWARD
from tests.fold.graphs import Graph, assert_all_folded, fold, fold_unchecked
from tests.fold.test_propagation import PASSES, between
from tests.helpers import cli_json

HALF = ir.DataType.FLOAT16


def plant(monkeypatch, fault):
    honest = folding._affine_of_site
    monkeypatch.setattr(folding, "_affine_of_site", lambda *arguments: fault(honest(*arguments)))


def one_channel_off(affine):
    scale = affine.scale.copy()
    scale.flat[1] *= 1.0003
    return Affine(scale, affine.shift)


def assert_fault(model, step):
    result = fold_model(ir.from_proto(model))
    assert not result.fault.error <= result.fault.tolerance
    assert step in str(result.steps[-1])


@pytest.mark.slow
@pytest.mark.parametrize("forwards", [False, True])
@pytest.mark.parametrize("name", PASSES)
def test_a_small_fault_is_found_past_every_operator(monkeypatch, name, forwards):
    plant(monkeypatch, one_channel_off)
    assert_fault(between(PASSES[name], forwards), "folding bn")


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("spread", [1e-2, 1, 1e2])
def test_a_faint_channel_is_judged_by_itself_at_any_scale_of_the_input(monkeypatch, dtype, spread):
    g = Graph(4, "H", "W", dtype=dtype)
    y = g.conv(g.x, 4, 4, bias=False)
    model = g.model(g.bn(y, 4, "bn", gamma=[30, 0.1, 30, 30], mean=0, var=spread**2, epsilon=1e-9))
    assert fold_unchecked(model).kept == {}
    plant(monkeypatch, one_channel_off)
    assert_fault(model, "folding bn")


def test_the_layer_is_probed_with_the_spread_that_its_statistics_describe(monkeypatch):
    seen = []
    honest = probes.Distribution.draw
    monkeypatch.setattr(probes.Distribution, "draw", lambda *a: seen.append(honest(*a)) or seen[-1])
    g = Graph(64, 8, 8)
    fold_unchecked(g.model(g.bn(g.conv(g.x, 64, 64), 64, var=900)))
    assert 20 < next(iter(seen[-1].arrays.values())).std() < 45  # These weights keep the spread.
    g = Graph(2, 8, 8)
    fold_unchecked(g.model(g.conv(g.bn(g.x, 2, mean=[100, -7], var=[25, 0.01]), 2, 2)))
    [x] = seen[-1].arrays.values()
    np.testing.assert_allclose(x.mean((0, 2, 3)), [100, -7], rtol=0.05)
    np.testing.assert_allclose(x.std((0, 2, 3)), [5, 0.14], rtol=0.4)


def test_a_rule_that_overlooks_padding(monkeypatch):
    honest = FORWARD["Conv"]

    def careless(context):
        pads = context.node.attributes.pop("pads")
        remainder = honest(context)
        context.node.attributes["pads"] = pads
        return remainder

    monkeypatch.setitem(FORWARD, "Conv", careless)
    g = Graph(4, 64, 64)
    assert_fault(g.model(g.same_conv(g.bn(g.x, 4, "bn"), 4, 4, name="conv")), "folding bn into conv")


def test_a_fault_in_writing_the_graph(monkeypatch):
    honest = weights.WeightStore.store
    monkeypatch.setattr(
        weights.WeightStore, "store", lambda self, slot, exact, array: honest(self, slot, exact, array[::-1])
    )
    g = Graph(4)
    assert_fault(g.model(g.bn(g.linear(g.x, 4, 4), 4, "bn")), "folding bn")


@pytest.mark.parametrize("fault", ["kernel", "lost term"])
def test_a_wrong_merge(monkeypatch, fault):
    add_kernel, insert_sum = branches._add_kernel, rewrite.Rewrite._insert_sum
    if fault == "kernel":
        monkeypatch.setattr(branches, "_add_kernel", lambda to, w, *rest: add_kernel(to, w[..., ::-1], *rest))
    else:
        monkeypatch.setattr(
            rewrite.Rewrite, "_insert_sum", lambda self, terms, y: insert_sum(self, terms[:1], y)
        )
    g = Graph(4, "H", "W")
    assert_fault(g.model(g.op("Sum", g.same_conv(g.x, 4, 4), g.x, g.relu(g.x))), "merging parallel branches")


def test_nothing_downstream_hides_a_fault(monkeypatch, tmp_path):
    g = Graph(4, 6, 6)
    y = g.op("Sub", g.op("Tanh", g.bn(g.conv(g.x, 4, 4, name="conv"), 4, "bn")), g.constant(5))
    onnx.save(g.model(g.op("Add", g.relu(y), g.conv(g.x, 4, 4))), tmp_path / "m.onnx")
    plant(monkeypatch, one_channel_off)
    result = cli_json("export", tmp_path / "m.onnx", status=1)
    assert "The cause is folding bn into conv" in result["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_no_false_alarm_where_large_numbers_cancel():
    g = Graph(2048)
    y = g.op("MatMul", g.bn(g.x, 2048, mean=300, gamma=1, var=1), g.constant(np.full((2048, 8), 1 / 45)))
    assert fold_unchecked(g.model(y)).kept == {}
    g = Graph(2, 200, 200)
    y = g.with_axes("ReduceMean", g.conv(g.x, 2, 4, (1, 1)), [2, 3])
    assert fold_unchecked(g.model(g.bn(y, 4, gamma=[0, 1e-6, 1, 1]))).kept == {}


def test_open_sizes_that_the_graph_computes_with():
    g = Graph(4, "H", "W")
    size = g.op("Shape", g.x)
    y = g.op("Resize", g.conv(g.x, 4, 4, strides=[2, 2]), "", "", size, mode="linear")
    y = g.op("Slice", y, g.ints([0]), g.op("Shape", g.x, start=3), g.ints([3]))
    assert_all_folded(g.model(g.bn(g.op("Concat", y, g.same_conv(g.x, 4, 4), axis=1), 8)))


def test_nodes_that_do_not_run_alone_are_still_folded_and_said_to_be_unchecked(tmp_path):
    g = Graph(4, "H", "W")
    up = g.op(
        "ConvTranspose",
        g.op("MaxPool", g.x, kernel_shape=[1, 1], strides=[7, 7]),
        g.weight(4, 4, 7, 7),
        strides=[7, 7],
    )
    onnx.save(
        g.model(g.bn(g.op("Concat", up, g.conv(g.x, 4, 4, (1, 1)), axis=1), 8, "bn")), tmp_path / "m.onnx"
    )
    result = fold_model(ir.from_proto(onnx.load(tmp_path / "m.onnx")))
    assert (result.fault, [step.layer for step in result.unchecked]) == (None, ["bn"])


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

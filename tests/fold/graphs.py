"""Builds small ONNX graphs with a dynamic batch, and checks a fold of them in onnxruntime."""

import copy
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from sbnconv._export.layer_reports import fold_notes, layer_reports
from sbnconv._fold import fold_model


class Graph:
    """Methods take and give the names of values."""

    def __init__(self, *shape, opset=20, dtype=np.float32, seed=0, prefix=""):
        self.opset, self.dtype, self.prefix = opset, np.dtype(dtype), prefix
        self.random = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs = [], [], []
        self.x = self.input("x", "N", *shape) if shape else None

    def input(self, name, *shape, dtype=None):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, array, name=None, dtype=None):
        name = name or f"{self.prefix}c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array, dtype or self.dtype), name))
        return name

    def ints(self, values):
        return self.constant(values, dtype=np.int64)

    def weight(self, *shape, name=None):
        return self.constant(self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:])), name)

    def op(self, kind, *inputs, outputs=1, name=None, **attributes):
        names = [f"{self.prefix}v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def with_axes(self, kind, x, axes, **attributes):
        """For operators whose `axes` became an input at some opset."""
        if self.opset >= (18 if kind.startswith("Reduce") else 13):
            return self.op(kind, x, self.ints(axes), **attributes)
        return self.op(kind, x, axes=axes, **attributes)

    def bn(self, x, channels, name=None, *, gamma=None, mean=None, var=None, positive=False, **attributes):
        name = name or f"{self.prefix}bn{len(self.nodes)}"
        signs = 1 if positive else np.resize([-1, 1, 1], channels)
        parameters = {
            "weight": self.random.uniform(0.5, 1.5, channels) * signs if gamma is None else gamma,
            "bias": self.random.normal(size=channels),
            "running_mean": self.random.normal(size=channels) if mean is None else mean,
            "running_var": self.random.uniform(0.5, 2, channels) if var is None else var,
        }
        names = [
            self.constant(np.broadcast_to(each, channels), f"{name}.{role}")
            for role, each in parameters.items()
        ]
        return self.op("BatchNormalization", x, *names, **{"epsilon": 0.01} | attributes)

    def conv(self, x, inputs, outputs, kernel=(3, 3), name=None, *, bias=True, group=1, **attributes):
        weight = self.weight(outputs, inputs // group, *kernel, name=name and f"{name}.weight")
        return self.op("Conv", x, weight, *[self.weight(outputs)][:bias], group=group, **attributes)

    def same_conv(self, x, inputs, outputs, kernel=(3, 3), name=None, **attributes):
        return self.conv(
            x, inputs, outputs, kernel, name, pads=[size // 2 for size in kernel] * 2, **attributes
        )

    def linear(self, x, inputs, outputs, name=None):
        weight = self.weight(outputs, inputs, name=name and f"{name}.weight")
        return self.op("Gemm", x, weight, self.weight(outputs), transB=1)

    def relu(self, x):
        return self.op("Relu", x)

    def reshape(self, x, *sizes, times=1):
        """To `(times * batch, *sizes)`, computed from the input's shape as exporters do."""
        batch = self.op("Gather", self.op("Shape", self.x), self.ints(0))
        first = self.with_axes("Unsqueeze", self.op("Mul", batch, self.ints(times)), [0])
        return self.op("Reshape", x, self.op("Concat", first, self.ints(sizes), axis=0))

    def graph(self, *outputs):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        described = [helper.make_tensor_value_info(name, kind, None) for name in outputs]
        return helper.make_graph(self.nodes, f"{self.prefix}graph", self.inputs, described, self.initializers)

    def model(self, *outputs):
        return helper.make_model(
            self.graph(*outputs), opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9
        )


def run(model, batch_size=2, free_size=7, **given):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    random = np.random.default_rng(batch_size)
    feed = {
        each.name: random.normal(
            size=[
                batch_size if dim == "N" else dim if isinstance(dim, int) else free_size for dim in each.shape
            ]
        ).astype(np.float16 if "float16" in each.type else np.float32)
        for each in session.get_inputs()
    }
    return session.run(None, feed | given)


@dataclass
class Folded:
    model: onnx.ModelProto
    verdicts: dict
    notes: list

    @property
    def kept(self):
        return {name: use.reason for name, use in self.verdicts.items() if use.action == "kept"}

    def count(self, kind):
        return sum(node.op_type == kind for node in ir.from_proto(self.model).graph.all_nodes())


def fold_unchecked(model, **options):
    graph = ir.from_proto(model)
    result = fold_model(graph, **options)
    verdicts = {layer.name: layer for layer in layer_reports(result.uses, [], set())}
    return Folded(ir.to_proto(graph), verdicts, fold_notes(result))


def activations(model):
    """No fold passes these, so they bound each one. They also hide faults from the outputs."""
    return {node.output[0]: node for node in model.graph.node if node.op_type in ("Relu", "Tanh", "Sigmoid")}


def with_inputs_of(names, model):
    model, nodes = copy.deepcopy(model), activations(model)
    for name in names:
        model.graph.node.append(helper.make_node("Identity", nodes[name].input, [f"before {name}"]))
        model.graph.output.add(name=f"before {name}")
    return model


def fold(model, tolerance=2e-5, **given):
    """Folds, and checks that the outputs, and what each activation receives, stay the same."""
    folded = fold_unchecked(model)
    assert [each.name for each in folded.model.graph.output] == [each.name for each in model.graph.output]
    onnx.shape_inference.infer_shapes(folded.model, check_type=True, strict_mode=True)
    ends = sorted(activations(model).keys() & activations(folded.model).keys())
    before, after = (with_inputs_of(ends, each) for each in (model, folded.model))
    for size in (1, 3):
        for wanted, actual in zip(run(before, size, **given), run(after, size, **given), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            assert abs(actual - wanted).max() <= tolerance * max(1, abs(wanted).max())
    return folded


def assert_all_folded(model, **options):
    folded = fold(model, **options)
    assert folded.verdicts
    assert folded.kept == {}
    assert folded.count("BatchNormalization") == 0
    return folded


def assert_kept(model, because, **options):
    folded = fold(model, **options)
    [reason] = folded.kept.values()
    assert because in reason
    assert folded.count("BatchNormalization") == 1
    return folded

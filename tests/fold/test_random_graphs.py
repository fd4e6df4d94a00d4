"""Random graphs, full of traps: whatever the pass does, the outputs stay and the verdicts are true."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sbnconv._onnx import convert_precision
from tests.fold.graphs import Graph, fold


@dataclass
class Tensor:
    name: str
    shape: tuple  # without the batch


class Grower:
    """Each `add_` method extends the graph from a tensor, or returns None if that one does not suit."""

    def __init__(self, seed, opset):
        self.random = np.random.default_rng(seed)
        # Equal sizes on different axes let a fold along the wrong axis run, and so show as wrong numbers.
        shape = self.pick([(4, 4, 4), (4, 4, 4), (4, 4), (4,), (2, 4, 2), (1, 4, 4)])
        self.g = Graph(*shape, opset=opset, seed=seed)
        self.tensors = [Tensor(self.g.x, shape)]
        self.weights = {}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def grow(self, steps):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        moves += [self.add_batchnorm] * 5 + [self.add_conv] * 2
        while len(self.tensors) <= steps:
            source = self.tensors[-1] if self.random.random() < 0.85 else self.pick(self.tensors)
            if (made := self.pick(moves)(source.name, source.shape)) is not None:
                self.tensors.append(Tensor(made[0], tuple(made[1])))
        used = {name for node in self.g.nodes for name in node.input}
        ends = [
            each.name for each in self.tensors[1:] if each.name not in used or self.random.random() < 0.04
        ]
        return self.g.model(*ends)

    def weight(self, *shape):
        if shape not in self.weights or self.random.random() < 0.7:
            self.weights[shape] = self.g.weight(*shape)
        return self.weights[shape]

    def group(self, *channels):
        return self.pick([each for each in (1, 2, 4) if math.gcd(*channels) % each == 0])

    def add_batchnorm(self, x, shape):
        gamma = self.pick([None, None, None, np.arange(shape[0]) % 3])
        return self.g.bn(x, shape[0], gamma=gamma, positive=self.pick([False, True])), shape

    def add_conv(self, x, shape, outputs=None, same=False):
        if not 2 <= len(shape) <= 4:
            return None
        outputs, spatial_dims = outputs or self.pick([1, 2, 4, 4]), len(shape) - 1
        kernel = [self.pick([1, 3] if same or size >= 3 else [1]) for size in shape[1:]]
        pads = [size // 2 for size in kernel] if same or self.pick([False, True]) else [0] * spatial_dims
        group = self.group(shape[0], outputs)
        weights = [self.weight(outputs, shape[0] // group, *kernel), self.weight(outputs)][
            : self.pick([1, 2])
        ]
        sizes = [size + 2 * pad - k + 1 for size, pad, k in zip(shape[1:], pads, kernel, strict=True)]
        return self.g.op("Conv", x, *weights, group=group, pads=pads * 2), (outputs, *sizes)

    def add_conv_transpose(self, x, shape):
        if len(shape) not in (2, 3):
            return None
        group = self.group(shape[0], 4)
        weight = self.weight(shape[0], 4 // group, *[2] * (len(shape) - 1))
        return self.g.op("ConvTranspose", x, weight, group=group), (4, *(size + 1 for size in shape[1:]))

    def add_linear(self, x, shape):
        if len(shape) == 1 and self.pick([False, True]):
            flip = self.pick([0, 1])
            weight = self.weight(*(shape[0], 4)[:: -1 if flip else 1])
            factors = {"alpha": self.pick([1.0, -0.5]), "beta": self.pick([1.0, 0.0, 2.0])}
            return self.g.op("Gemm", x, weight, self.weight(self.pick([1, 4])), transB=flip, **factors), (4,)
        return self.g.op("MatMul", x, self.weight(shape[-1], 4)), (*shape[:-1], 4)

    def add_pool(self, x, shape):
        if len(shape) not in (2, 3) or min(shape[1:]) < 2:
            return None
        spatial_dims, pad = len(shape) - 1, self.pick([0, 1])
        kind, counts = self.pick(
            [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
        )
        y = self.g.op(
            kind, x, kernel_shape=[2] * spatial_dims, pads=[pad] * spatial_dims + [0] * spatial_dims, **counts
        )
        return y, (shape[0], *(size + pad - 1 for size in shape[1:]))

    def add_reduction(self, x, shape):
        axis, keep = self.pick(range(len(shape))), self.pick([0, 1]) or len(shape) == 1
        kind = self.pick(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin"])
        y = self.g.with_axes(kind, x, [axis + 1], keepdims=int(keep))
        return y, (*shape[:axis], *[1][:keep], *shape[axis + 1 :])

    def add_transpose(self, x, shape):
        order = self.random.permutation(len(shape))
        return self.g.op("Transpose", x, perm=[0, *map(int, order + 1)]), [shape[axis] for axis in order]

    def add_reshape(self, x, shape):
        left, sizes = math.prod(shape), []
        for _ in range(self.pick([0, 1, 2, 2, 3])):
            sizes.append(self.pick([size for size in range(1, 9) if left % size == 0]))
            left //= sizes[-1]
        return self.g.reshape(x, *sizes, self.pick([left, -1])), (*sizes, left)

    def add_batchnorm_over_tokens(self, x, shape):
        rows = self.g.reshape(x, shape[-1], times=math.prod(shape[:-1]))
        return self.g.reshape(self.g.bn(rows, shape[-1]), *shape), shape

    def add_arithmetic(self, x, shape):
        sizes = [self.pick([1, 1, size]) for size in shape][self.pick(range(len(shape))) :]
        constant = self.g.constant(self.random.uniform(0.5, 2, sizes) * self.random.choice([-1, 1], sizes))
        kind = self.pick(["Add", "Sub", "Mul", "Div"])
        return self.g.op(kind, *[x, constant][:: 1 if kind == "Div" else self.pick([1, -1])]), shape

    def add_sum(self, x, shape):
        def fits(other):
            return len(other) == len(shape) and all(o in (1, s) for o, s in zip(other, shape, strict=True))

        other = self.pick([each for each in self.tensors if fits(each.shape)])
        return self.g.op(self.pick(["Add", "Sub"]), *[x, other.name][:: self.pick([1, -1])]), shape

    def add_branches(self, x, shape):
        if len(shape) not in (2, 3):
            return None
        total = None
        for _ in range(self.pick([2, 3, 4])):
            y = x if self.random.random() < 0.3 else self.add_conv(x, shape, shape[0], same=True)[0]
            y = self.pick([self.add_batchnorm, self.add_batchnorm, self.add_arithmetic, lambda *same: same])(
                y, shape
            )[0]
            total = y if total is None else self.g.op(self.pick(["Add", "Add", "Sub"]), total, y)
        return total, shape

    def add_concat(self, x, shape):
        if math.prod(shape) > 200:
            return None
        axis = self.pick([0, 0, len(shape) - 1])
        other = self.pick([each for each in self.tensors if each.shape == shape])
        y = self.g.op("Concat", *[x, other.name][:: self.pick([1, -1])], axis=axis + 1)
        return y, (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])

    def add_split(self, x, shape):
        axis = self.pick(range(len(shape)))
        if shape[axis] % 2:
            return None
        parts = {"num_outputs": 2} if self.g.opset >= 18 else {}
        first, second = self.g.op("Split", x, axis=axis + 1, outputs=2, **parts)
        half = (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])
        self.tensors.append(Tensor(self.add_batchnorm(first, half)[0], half))
        return second, half

    def add_activation(self, x, shape):
        return self.g.op(self.pick(["Relu", "Tanh"]), x), shape


def check(seed, opset, steps):
    folded = fold(Grower(seed, opset).grow(steps), tolerance=1e-4)
    left = [reason for reason in folded.kept.values() if "not in the graph" not in reason]
    assert (
        folded.count("BatchNormalization")
        <= len(left)
        <= folded.count("BatchNormalization") + folded.count("Mul")
    )
    assert all(use.reason for use in folded.verdicts.values())
    return folded


@pytest.mark.slow
@settings(max_examples=500)
@given(st.integers(0, 2**32), st.sampled_from([9, 13, 20]), st.integers(2, 14))
def test_outputs_never_change(seed, opset, steps):
    check(seed, opset, steps)


@pytest.mark.slow
def test_the_graphs_hold_both_folds_and_traps():
    results = [check(seed, 20, 10) for seed in range(60)]
    actions = [use.action for folded in results for use in folded.verdicts.values()]
    assert min(actions.count("folded"), actions.count("kept")) > len(actions) / 5
    assert any(folded.notes for folded in results)


@pytest.mark.slow
def test_folds_in_float16():
    actions = []
    for seed in range(60):
        model = ir.from_proto(Grower(seed, 13).grow(10))
        convert_precision(model, ir.DataType.FLOAT16)
        actions += [use.action for use in fold(ir.to_proto(model), 2e-2).verdicts.values()]
    assert actions.count("folded") > len(actions) / 5

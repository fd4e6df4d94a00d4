"""Inputs for a region: small, and scaled so that the layer sees what its running statistics describe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sbnconv._data import Array
from sbnconv._errors import CannotRun
from sbnconv._fold.affine import along
from sbnconv._fold.check.arguments import ANY_SIZE, size_of
from sbnconv._fold.check.region import Probe, Region, Run
from sbnconv._onnx import WEIGHTED, attribute, constant_tensor, dims_of, operand, operator

# A region of only these computes the same at any height and width, so a few positions are enough.
_TAKE_ANY_SIZE = frozenset(
    {*WEIGHTED, "BatchNormalization", "InstanceNormalization", "Add", "Sub", "Sum", "Mul", "Div", "Cast"}
    | {
        "Identity",
        "Transpose",
        "DepthToSpace",
        "AveragePool",
        "MaxPool",
        "GlobalAveragePool",
        "GlobalMaxPool",
    }
)
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_ROWS = {2: 16, 3: 4}  # by the number of axes; with more, one row has positions enough
_MOST_NUMBERS = 2**26
_MOST_MULTIPLICATIONS = 2**28
_MEDIAN_OF_A_NORMAL_SIZE = 0.6745
_ALL_BUT_DEAD = 1 / 16  # as a share of the median scale

Shapes = dict[ir.Value, tuple[int, ...]]


@dataclass(frozen=True)
class Distribution:
    """Normal noise for each input of a region. `means` and `spreads` broadcast against `shapes`."""

    shapes: Shapes
    sizes: dict[str, int]
    means: dict[ir.Value, Array]
    spreads: dict[ir.Value, Array]

    def draw(self, seed: int, strength: float = 1.0) -> Probe:
        random = np.random.default_rng(seed)
        arrays = {}
        for value, shape in self.shapes.items():
            noise = random.standard_normal(shape, np.float32) * strength
            arrays[value] = np.asarray(
                self.means.get(value, 0) + self.spreads.get(value, 1) * noise, np.float32
            )
        return Probe(arrays, self.sizes)


def distributions(region: Region, layer: tuple[ir.Node, ...]) -> Iterator[Distribution]:
    """At each set of shapes that may fit, cheapest first. `layer` has the nodes of the one being folded."""
    for shapes, sizes in _shapes_to_try(region):
        if sum(map(math.prod, shapes.values())) > _MOST_NUMBERS:
            continue
        distribution = Distribution(shapes, sizes, {}, {})
        try:
            _fit(distribution, region, layer)
        except (CannotRun, ValueError):  # numpy also objects when shapes do not fit.
            continue
        yield distribution


def _fit(distribution: Distribution, region: Region, layer: tuple[ir.Node, ...]) -> None:
    """An input that a BatchNorm reads takes its statistics. The others share one fitted scale."""
    for node in region.nodes:
        statistics = _statistics(node)
        if statistics is not None and (value := operand(node, 0)) in region.inputs:
            ndim = len(distribution.shapes[value])
            distribution.means[value], distribution.spreads[value] = (along(v, 1, ndim) for v in statistics)
    others = [value for value in region.inputs if value not in distribution.spreads]
    statistics = _statistics(layer[0]) if layer else None
    # Without statistics, go by the result, which a layer makes about 1 in size.
    [result] = region.rewrite.bypasses
    measured = result if statistics is None else operand(layer[0], 0)
    if not others or measured in region.inputs:
        return
    at_rest, moved = (Run(region, distribution.draw(0, each)).results([measured])[0] for each in (0, 1))
    change = np.abs(moved - at_rest)
    if statistics is not None:
        change = change / along(statistics[1], 1, change.ndim)
    change = change[np.isfinite(change) & (change > 0)]
    if change.size and not distribution.spreads:
        distribution.spreads.update(dict.fromkeys(others, _MEDIAN_OF_A_NORMAL_SIZE / np.median(change)))
    if statistics is None and layer:
        _centre_frozen_layer(distribution, region, layer, at_rest)


def _centre_frozen_layer(
    distribution: Distribution, region: Region, layer: tuple[ir.Node, ...], at_zero: Array
) -> None:
    """Its input has the mean that it maps to zero."""
    for value in layer[0].inputs:
        if value in region.inputs and distribution.shapes[value] == at_zero.shape:
            ones = Probe({value: np.ones_like(at_zero)}, distribution.sizes)
            scale = Run(region, ones).results(layer[-1].outputs[:1])[0] - at_zero
            is_alive = np.abs(scale) > _ALL_BUT_DEAD * np.median(np.abs(scale))
            distribution.means[value] = np.where(is_alive, -at_zero / scale, 0)


def _statistics(node: ir.Node) -> tuple[Array, Array] | None:
    """A BatchNorm's running mean and standard deviation."""
    if operator(node) != "BatchNormalization":
        return None
    mean, variance = (constant_tensor(node.inputs[index]) for index in (3, 4))
    if mean is None or variance is None:
        return None
    deviation = np.sqrt(np.asarray(variance.numpy(), np.float64) + attribute(node, "epsilon", 1e-5))
    return np.asarray(mean.numpy(), np.float64), deviation


def _shapes_to_try(region: Region) -> Iterator[tuple[Shapes, dict[str, int]]]:
    side = _side(region)
    tried: list[Shapes] = []
    # Some graphs take only a batch of 1. At a size of 1, strided and unstrided branches fit each other.
    for batch, open_size in ((2, side), (1, side), (2, 1), (1, 4 * side)):
        sizes = {ANY_SIZE: open_size}
        shapes = {value: _shape(value, region, batch, sizes) for value in region.inputs}
        if not tried and _takes_any_size(region):
            tried.append({value: _shrunk(shape, side, region) for value, shape in shapes.items()})
            yield tried[0], sizes
        if shapes not in tried or open_size != side:
            tried.append(shapes)
            yield shapes, sizes


def _shape(value: ir.Value, region: Region, batch: int, sizes: dict[str, int]) -> tuple[int, ...]:
    """The value's shape, with sizes chosen for its open axes and noted in `sizes`."""
    axis_of_features, features, ndim = _features(value, region)
    dims = dims_of(value)
    if dims is None:  # as in the body of a loop
        return (batch, features or 1, *[sizes[ANY_SIZE]] * (ndim - 2))
    for axis, dim in enumerate(dims):
        size = batch if axis == 0 else sizes[ANY_SIZE]
        if features is not None and axis == axis_of_features % len(dims):
            size = features // dim.factor if len(dim.symbols) == 1 else size
        for symbol in dim.symbols:
            sizes.setdefault(symbol, size)
    return tuple(size_of(dim, sizes) or 1 for dim in dims)


def _features(value: ir.Value, region: Region) -> tuple[int, int | None, int]:
    """The axis and number of the features that the weights expect of `value`, and its number of axes."""
    for node, index in value.uses():
        weight = constant_tensor(node.inputs[1]) if node in region.nodes and len(node.inputs) > 1 else None
        if weight is None or index != 0:
            continue
        shape = weight.shape.numpy()
        match operator(node):
            case "Conv":
                return 1, shape[1] * attribute(node, "group", 1), len(shape)
            case "ConvTranspose":
                return 1, shape[0], len(shape)
            case "BatchNormalization":
                return 1, shape[0], 2
            case "Gemm" | "MatMul" if not attribute(node, "transA", 0):
                return -1, shape[attribute(node, "transB", 0)], 2
    return 1, None, 2


def _takes_any_size(region: Region) -> bool:
    return all(
        operator(node) in _TAKE_ANY_SIZE or (operator(node) == "Concat" and attribute(node, "axis") == 1)
        for node in region.nodes
    )


def _shrunk(shape: tuple[int, ...], side: int, region: Region) -> tuple[int, ...]:
    if len(shape) < 2 or (len(shape) > 2 and not any(operator(n) in _CONVOLUTIONS for n in region.nodes)):
        return shape
    return (_ROWS.get(len(shape), 1), shape[1], *(min(size, side) for size in shape[2:]))


def _side(region: Region) -> int:
    """A size at which every window has three positions and, if that is cheap, every weight is used."""
    side = 3
    for node in region.nodes:
        weight = constant_tensor(node.inputs[1]) if operator(node) in _CONVOLUTIONS else None
        kernel = attribute(node, "kernel_shape", ()) if weight is None else weight.shape.numpy()[2:]
        if not kernel:
            continue
        ndim = len(kernel)
        dilations, pads = attribute(node, "dilations", [1] * ndim), attribute(node, "pads", [0] * 2 * ndim)
        stride = max(attribute(node, "strides", [1]))
        least = max((kernel[a] - 1) * dilations[a] + 1 - pads[a] - pads[a + ndim] for a in range(ndim))
        affordable = (_MOST_MULTIPLICATIONS / max(1 if weight is None else weight.size, 1)) ** (1 / ndim)
        side = max(side, max(least, 1) + 2 * stride, min(max(pads) + stride, int(affordable)))
    return side

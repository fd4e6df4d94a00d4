"""Merges parallel branches on one input into one convolution, as in RepVGG.

Every branch is a convolution: the identity is a depthwise 1 x 1, and a BatchNorm scales its weights.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold, along
from sbnconv._fold.maps import affine_of
from sbnconv._fold.rewrite import Rewrite, WeightStore
from sbnconv._onnx import (
    Array,
    attribute,
    constant_tensor,
    data_index,
    has_one_reader,
    input_of,
    is_constant,
    operand,
    operator,
    replace,
)

_MAX_DEPTH = 32


@dataclass(frozen=True)
class _Window:
    """Where a convolution reads along one axis."""

    taps: range  # offsets from `stride * output position`
    stride: int
    slack: int  # padding less the kernel's reach; with the stride it sets the output's size


@dataclass(frozen=True)
class _Term:
    """`affine(conv(source))`, or `affine(source)` without a convolution."""

    source: ir.Value
    conv: ir.Node | None
    affine: Affine
    # What is computed on the way. Once the term is merged, at most the shapes of these are needed.
    steps: tuple[ir.Value, ...]


@dataclass(frozen=True)
class Merge:
    """`rewrite` leaves the convolution `host` in place of several branches."""

    rewrite: Rewrite
    host: ir.Node
    steps: list[ir.Value]

    def take_over_shapes(self) -> bool:
        """Give the host's result to Shape nodes that would keep a merged branch running.

        Call after the commit. Returns whether a node may now come before the host that it reads.
        """
        rewired = False
        for value in self.steps:
            node = value.producer()
            if node is not None and node is not self.host and node.graph is self.host.graph:
                replace(value, self.host.outputs[0])
                rewired = True
        return rewired


def plan_merge(root: ir.Node, weights: WeightStore) -> Merge | None:
    """Plan to merge part of the sum that `root` computes, into the largest kernel that can take it."""
    result = root.outputs[0]
    if operator(root) not in ("Add", "Sub", "Sum") or result.shape is None or len(result.shape) < 3:
        return None
    summands, sums = ([result], [root]) if operator(root) == "Sub" else _summands(root)
    identity = Affine.of(1.0, 0.0, len(result.shape))
    branches: dict[ir.Value, dict[int, list[_Term]]] = defaultdict(dict)
    for position, summand in enumerate(summands):
        terms = _terms(summand, identity, Rewrite(weights), is_root=summand is result)
        if len({term.source for term in terms}) == 1:
            branches[terms[0].source][position] = terms
    for parallel in branches.values():
        convs = [term.conv for terms in parallel.values() for term in terms if term.conv is not None]
        for host in sorted(convs, key=_weight_shape, reverse=True):
            merged = {at: terms for at, terms in parallel.items() if all(_fits(term, host) for term in terms)}
            terms = [term for branch in merged.values() for term in branch]
            if len(terms) < 2 or all(term.conv is not host for term in terms):
                continue
            steps = [value for term in terms for value in term.steps]
            rewrite = Rewrite(weights, nodes=[*sums, *filter(None, (value.producer() for value in steps))])
            try:
                _write_sum(terms, host, rewrite)
                rewrite.round()
            except CannotFold:
                continue
            others = [summand for position, summand in enumerate(summands) if position not in merged]
            rewrite.bypasses[result] = [host.outputs[0], *others]
            return Merge(rewrite, host, steps)
    return None


def _summands(root: ir.Node) -> tuple[list[ir.Value], list[ir.Node]]:
    """Return what is added up, and the nodes that add it."""
    found, sums, pending = [], [root], list(filter(None, root.inputs))
    while pending:
        value = pending.pop()
        producer = value.producer()
        if producer is not None and _is_sum(producer) and has_one_reader(value):
            sums.append(producer)
            pending += filter(None, producer.inputs)
        else:
            found.append(value)
    return found[::-1], sums


def _is_sum(node: ir.Node) -> bool:
    """Recognise a sum. The Add of a scale and shift is none: a frozen BatchNorm must merge whole."""
    if operator(node) not in ("Add", "Sum"):
        return False
    index = data_index(node)
    before = None if index is None else operand(node, index).producer()
    return before is None or operator(before) not in ("Mul", "Div") or data_index(before) is None


def _terms(
    value: ir.Value,
    after: Affine,
    rewrite: Rewrite,
    later: tuple[ir.Value, ...] = (),
    *,
    is_root: bool = False,
) -> list[_Term]:
    """Write `after(value)` as a sum of terms, looking through nodes whose result nothing else needs."""
    node = value.producer()
    itself = [_Term(value, None, after, later)]
    if node is None or len(later) > _MAX_DEPTH or not (is_root or has_one_reader(value)):
        return itself
    steps = (*later, value)
    if operator(node) == "Conv":
        fixed = is_constant(node.inputs[1]) and (input_of(node, 2) is None or is_constant(node.inputs[2]))
        usable = fixed and len(_weight_shape(node)) == after.ndim and _windows(node) is not None
        return [_Term(operand(node, 0), node, after, steps)] if usable else itself
    if (index := data_index(node)) is not None:
        source = operand(node, index)
        try:
            step = affine_of(node, after.ndim, rewrite)
            combined = step.then(after)
        except (CannotFold, ValueError):
            return itself
        same_ndim = source.shape is not None and len(source.shape) == step.ndim == after.ndim
        return _terms(source, combined, rewrite, steps) if same_ndim and step.axes <= {1} else itself
    if operator(node) in ("Add", "Sub"):
        second = Affine.of(after.scale if operator(node) == "Add" else -after.scale, 0.0, after.ndim)
        return [
            *_terms(operand(node, 0), after, rewrite, steps),
            *_terms(operand(node, 1), second, rewrite, steps),
        ]
    return itself


def _weight_shape(conv: ir.Node) -> tuple[int, ...]:
    tensor = constant_tensor(conv.inputs[1])
    assert tensor is not None
    return tuple(tensor.shape.numpy())


def _windows(conv: ir.Node) -> list[_Window] | None:
    kernel = _weight_shape(conv)[2:]
    spatial_dims = len(kernel)
    strides, dilations = (attribute(conv, name, [1] * spatial_dims) for name in ("strides", "dilations"))
    reaches = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    padding = attribute(conv, "auto_pad", "NOTSET")
    if not padding.startswith("SAME"):
        pads = attribute(conv, "pads", [0] * 2 * spatial_dims)
    elif any(stride > (1 if reach else 2) for stride, reach in zip(strides, reaches, strict=True)):
        return None  # The padding then depends on the input's size, and may be negative.
    else:
        less, more = [reach // 2 for reach in reaches], [reach - reach // 2 for reach in reaches]
        pads = less + more if padding == "SAME_UPPER" else more + less
    return [
        _Window(range(-before, reach - before + 1, dilation), stride, before + after - reach)
        for before, after, reach, dilation, stride in zip(
            pads[:spatial_dims], pads[spatial_dims:], reaches, dilations, strides, strict=True
        )
    ]


def _layout(term: _Term, host: ir.Node) -> tuple[int, int, list[_Window]]:
    """Return the term's output channels, groups and windows."""
    if term.conv is not None:
        return _weight_shape(term.conv)[0], attribute(term.conv, "group", 1), _windows(term.conv) or []
    _, inputs_per_group, *kernel = _weight_shape(host)
    channels = inputs_per_group * attribute(host, "group", 1)
    return channels, channels, [_Window(range(1), 1, 0)] * len(kernel)


def _fits(term: _Term, host: ir.Node) -> bool:
    """Say whether the host already reads everything that the term does, so that merging adds no work."""
    channels, groups, windows = _layout(term, host)
    return (
        channels == _weight_shape(host)[0]
        and term.affine.scale.size in (1, channels)
        and groups % attribute(host, "group", 1) == 0
        and all(
            (own.stride, own.slack) == (hosts.stride, hosts.slack)
            and all(tap in hosts.taps for tap in own.taps)
            for own, hosts in zip(windows, _windows(host) or [], strict=True)
        )
    )


def _write_sum(terms: list[_Term], host: ir.Node, rewrite: Rewrite) -> None:
    total, total_bias = np.zeros(_weight_shape(host)), np.zeros(_weight_shape(host)[0])
    for term in terms:
        channels, groups, windows = _layout(term, host)
        scale, shift = term.affine.vectors(1, channels)
        if term.conv is None:
            weight, bias = np.ones((channels,) + (1,) * (total.ndim - 1)), np.zeros(())
        else:
            weight, bias = rewrite.read(term.conv, 1), rewrite.read_bias(term.conv)
        _add_kernel(total, weight * along(scale, 0, weight.ndim), groups, windows, host)
        total_bias += bias * scale + shift
    rewrite.write(host, 1, total)
    rewrite.write(host, 2, total_bias)


def _add_kernel(total: Array, weight: Array, groups: int, windows: list[_Window], host: ir.Node) -> None:
    outputs, inputs = weight.shape[:2]
    # Finer groups lie along the diagonal of the host's.
    first_inputs = np.arange(outputs) // (outputs // groups) * inputs % total.shape[1]
    rows, columns = np.arange(outputs)[:, None], first_inputs[:, None] + np.arange(inputs)
    positions = []
    for own, hosts in zip(windows, _windows(host) or [], strict=True):
        taps = [hosts.taps.index(tap) for tap in own.taps]
        positions.append(slice(taps[0], taps[-1] + 1, taps[1] - taps[0] if len(taps) > 1 else 1))
    total[(rows, columns, *positions)] += weight

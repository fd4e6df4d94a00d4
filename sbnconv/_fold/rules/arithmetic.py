"""Sums of tensors, and arithmetic with a constant."""

import onnx_ir as ir

from sbnconv._fold.affine import Affine, Declined
from sbnconv._fold.maps import affine_of
from sbnconv._fold.rules.registry import Arrival, Onward, backward, carries, forward
from sbnconv._onnx import attribute, data_index, is_constant, operand, operator, static_size


@backward("Add", "Sub", "Sum")
def _back_through_sum(at: Arrival) -> Onward:
    """Every term takes the scale, and one takes the shift: a constant, if there is one."""
    node, affine = at.node, at.affine
    shifted = next((index for index, term in enumerate(node.inputs) if is_constant(term)), 0)
    sign = -1 if operator(node) == "Sub" and shifted == 1 else 1
    return [
        (
            index,
            _before_broadcast(
                affine.with_shift(sign * affine.shift if index == shifted else 0.0), node, index
            ),
        )
        for index in range(len(node.inputs))
    ]


@backward("Mul", "Div")
def _back_through_scaling(at: Arrival) -> Onward:
    node, affine = at.node, at.affine
    index = data_index(node)
    if index is None:
        raise Declined(f"{node.op_type} by another tensor is in the way")
    if operator(node) == "Mul" and not affine.shift.any():
        at.plan.write(node, 1 - index, affine(at.plan.read(node, 1 - index)))
        return at.absorbed()
    factor = affine_of(node, affine.rank, at.plan).scale
    if not factor.all():
        raise Declined("a multiplication by zero is in the way")
    return [(index, _before_broadcast(affine.with_shift(affine.shift / factor), node, index))]


def _before_broadcast(affine: Affine, node: ir.Node, index: int) -> Affine:
    """The map for one operand, which may have fewer axes than the result. A constant can simply grow."""
    value = operand(node, index)
    if is_constant(value):
        rank = affine.rank - min(affine.axes, default=affine.rank)
    elif value.shape is None:
        raise Declined(f"the shapes at the {node.op_type} are not known")
    else:
        rank = len(value.shape)
        for axis in (axis - affine.rank for axis in affine.axes):
            if -axis > rank or static_size(value, axis) != affine.scale.shape[axis]:
                raise Declined(f"the {node.op_type} may spread one number over several channels")
    return affine.rearranged(lambda array: array.reshape(array.shape[affine.rank - rank :]))


@forward("Add", "Sub", "Mul", "Div")
def _on_through_arithmetic(at: Arrival) -> Onward:
    if data_index(at.node) != at.port:
        raise Declined(f"{at.node.op_type} with another tensor is in the way")
    step = affine_of(at.node, at.affine.rank, at.plan)
    # step(affine(x)) = scale * step(x) + this
    shift = step(at.affine.shift) - at.affine.scale * step.shift
    return [(0, at.affine.with_shift(shift))]


@carries("Cast")
def _through_cast(at: Arrival) -> Affine:
    source, result = operand(at.node, 0).dtype, ir.DataType(attribute(at.node, "to"))
    if source is None or not all(
        kind.is_floating_point() and kind.bitwidth >= 16 for kind in (source, result)
    ):
        raise Declined("a Cast that rounds coarsely is in the way")
    if not at.backwards and source != result and result.bitwidth <= source.bitwidth:
        raise Declined("values would be cast to a narrower type before they are normalised")
    return at.affine

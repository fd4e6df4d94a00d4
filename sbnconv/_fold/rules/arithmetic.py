"""Sums of tensors, and arithmetic with a constant."""

import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.maps import affine_of
from sbnconv._fold.rules.registry import Remainder, RuleContext, backward, carries, forward
from sbnconv._onnx import attribute, data_index, is_constant, operand, operator, static_size


@backward("Add", "Sub", "Sum")
def _back_through_sum(context: RuleContext) -> Remainder:
    """Every term takes the scale, and one takes the shift: a constant, if there is one."""
    node, affine = context.node, context.affine
    shifted = next((index for index, term in enumerate(node.inputs) if is_constant(term)), 0)
    sign = -1 if operator(node) == "Sub" and shifted == 1 else 1
    remainder = []
    for index in range(len(node.inputs)):
        shift = sign * affine.shift if index == shifted else 0.0
        remainder.append((index, _before_broadcast(affine.with_shift(shift), node, index)))
    return remainder


@backward("Mul", "Div")
def _back_through_scaling(context: RuleContext) -> Remainder:
    node, affine = context.node, context.affine
    index = data_index(node)
    if index is None:
        raise CannotFold(f"{node.op_type} by another tensor is in the way")
    if operator(node) == "Mul" and not affine.shift.any():
        context.rewrite.write(node, 1 - index, affine(context.rewrite.read(node, 1 - index)))
        return context.absorbed()
    factor = affine_of(node, affine.ndim, context.rewrite).scale
    if not factor.all():
        raise CannotFold("a multiplication by zero is in the way")
    return [(index, _before_broadcast(affine.with_shift(affine.shift / factor), node, index))]


def _before_broadcast(affine: Affine, node: ir.Node, index: int) -> Affine:
    """The map for one operand, which may have fewer axes than the result. A constant can simply grow."""
    value = operand(node, index)
    if is_constant(value):
        ndim = affine.ndim - min(affine.axes, default=affine.ndim)
    elif value.shape is None:
        raise CannotFold(f"the shapes at the {node.op_type} are not known")
    else:
        ndim = len(value.shape)
        for axis in (axis - affine.ndim for axis in affine.axes):
            if -axis > ndim or static_size(value, axis) != affine.scale.shape[axis]:
                raise CannotFold(f"the {node.op_type} may spread one number over several channels")
    return affine.rearranged(lambda array: array.reshape(array.shape[affine.ndim - ndim :]))


@forward("Add", "Sub", "Mul", "Div")
def _on_through_arithmetic(context: RuleContext) -> Remainder:
    node, affine = context.node, context.affine
    if data_index(node) != context.port:
        raise CannotFold(f"{node.op_type} with another tensor is in the way")
    step = affine_of(node, affine.ndim, context.rewrite)
    # step(affine(x)) = scale * step(x) + this
    shift = step(affine.shift) - affine.scale * step.shift
    return [(0, affine.with_shift(shift))]


@carries("Cast")
def _through_cast(context: RuleContext) -> Affine:
    source, result = operand(context.node, 0).dtype, ir.DataType(attribute(context.node, "to"))
    if source is None or not all(
        kind.is_floating_point() and kind.bitwidth >= 16 for kind in (source, result)
    ):
        raise CannotFold("a Cast that rounds coarsely is in the way")
    if not context.backwards and source != result and result.bitwidth <= source.bitwidth:
        raise CannotFold("values would be cast to a narrower type before they are normalised")
    return context.affine

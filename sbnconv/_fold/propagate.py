"""Carries an affine map through the graph, operator by operator, until weights have absorbed all of it."""

import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.rewrite import Rewrite
from sbnconv._fold.rules.registry import BACKWARD, FORWARD, RuleContext
from sbnconv._onnx import has_one_reader, is_constant, operand, operator, readers


def propagate_backwards(node: ir.Node, index: int, affine: Affine, rewrite: Rewrite) -> None:
    """Plan for that input of `node` to arrive with `affine` already applied."""
    pending = [(node, index, affine)]
    while pending:
        reader, index, affine = pending.pop()
        value = operand(reader, index)
        if is_constant(value):
            rewrite.write(reader, index, affine(rewrite.read(reader, index)))
            continue
        producer = value.producer()
        if producer is None:
            raise CannotFold("there are no weights between it and the input")
        rule = BACKWARD.get(operator(producer))
        if rule is None:
            raise CannotFold(f"{operator(producer)} is in the way")
        if not has_one_reader(value):
            raise CannotFold(f"the result of the {operator(producer)} is also used elsewhere")
        rewrite.nodes.append(producer)
        context = RuleContext(producer, list(producer.outputs).index(value), affine, rewrite, backwards=True)
        pending += [(producer, port, remainder) for port, remainder in rule(context)]


def propagate_forwards(value: ir.Value, affine: Affine, rewrite: Rewrite) -> None:
    """Plan for everything that reads `value` to apply `affine` to it first."""
    pending = [(value, affine)]
    while pending:
        value, affine = pending.pop()
        if value.is_graph_output():
            raise CannotFold("there are no weights between it and an output")
        for reader, index in readers(value):
            rule = FORWARD.get(operator(reader))
            if rule is None:
                raise CannotFold(f"{operator(reader)} is in the way")
            rewrite.nodes.append(reader)
            context = RuleContext(reader, index, affine, rewrite, backwards=False)
            pending += [(reader.outputs[port], remainder) for port, remainder in rule(context)]
    if rewrite.quantized:
        raise CannotFold("quantized weights have no scale for each input channel")

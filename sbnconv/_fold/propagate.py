"""Carries an affine map through the graph, operator by operator, until weights have absorbed all of it.

What each operator does with the map is one decorated function, in `absorbing` or `passing`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.rewrite import Rewrite
from sbnconv._onnx import has_one_reader, is_constant, is_used, operand, operator, readers


@dataclass(frozen=True)
class RuleContext:
    """A map has reached `node`: at output number `port` going backwards, at that input going forwards."""

    node: ir.Node
    port: int
    affine: Affine
    rewrite: Rewrite
    backwards: bool

    @property
    def ends(self) -> tuple[ir.Value, ir.Value]:
        """Where the map comes from and goes to, at an operator with one tensor in and one out."""
        source, result = operand(self.node, 0), self.node.outputs[0]
        return (result, source) if self.backwards else (source, result)

    def absorbed(self) -> "Remainder":
        """End a rule that has written the whole map into the node's weights."""
        self.rewrite.absorbers.append(self.node)
        return []


# What is left of the map, at each port on the far side of the node.
Remainder = list[tuple[int, Affine]]
FoldRule = Callable[[RuleContext], Remainder]
Carrier = Callable[[RuleContext], Affine]

BACKWARD: dict[str, FoldRule] = {}
FORWARD: dict[str, FoldRule] = {}


def backward(*operators: str) -> Callable[[FoldRule], FoldRule]:
    return _register(BACKWARD, operators)


def forward(*operators: str) -> Callable[[FoldRule], FoldRule]:
    return _register(FORWARD, operators)


def carries(*operators: str) -> Callable[[Carrier], Carrier]:
    """Register a rule that passes a map either way, between the first input and the first output."""

    def decorate(carrier: Carrier) -> Carrier:
        def rule(context: RuleContext) -> Remainder:
            if context.port != 0 or any(map(is_used, context.node.outputs[1:])):
                raise CannotFold(f"{context.node.op_type} does more with it than pass it on")
            return [(0, carrier(context))]

        backward(*operators)(forward(*operators)(rule))
        return carrier

    return decorate


def _register(table: dict[str, FoldRule], operators: tuple[str, ...]) -> Callable[[FoldRule], FoldRule]:
    def decorate(rule: FoldRule) -> FoldRule:
        table.update(dict.fromkeys(operators, rule))
        return rule

    return decorate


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
            others = (f", by {operator(other)}" for other, _ in readers(value) if other is not reader)
            raise CannotFold(
                f"the result of the {operator(producer)} is also used elsewhere{next(others, '')}"
            )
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

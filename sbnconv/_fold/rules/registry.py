"""How a rule is written and found."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from sbnconv._fold.affine import Affine, CannotFold
from sbnconv._fold.rewrite import Rewrite
from sbnconv._onnx import is_used, operand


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
        """The rule's answer when it has written the whole map into the node's weights."""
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
    """For an operator that lets a map pass either way, between its first input and its first output."""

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

"""How a rule is written and found."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from sbnconv._fold.affine import Affine, Declined
from sbnconv._fold.plan import Plan
from sbnconv._onnx import is_used, operand


@dataclass(frozen=True)
class Arrival:
    """A map has reached `node`: at output number `port` going backwards, at that input going forwards."""

    node: ir.Node
    port: int
    affine: Affine
    plan: Plan
    backwards: bool

    @property
    def ends(self) -> tuple[ir.Value, ir.Value]:
        """Where the map comes from and goes to, at an operator with one tensor in and one out."""
        source, result = operand(self.node, 0), self.node.outputs[0]
        return (result, source) if self.backwards else (source, result)

    def absorbed(self) -> "Onward":
        """The rule's answer when it has written the whole map into the node's weights."""
        self.plan.absorbers.append(self.node)
        return []


# What is left of the map, at each port on the far side of the node.
Onward = list[tuple[int, Affine]]
Rule = Callable[[Arrival], Onward]
Carrier = Callable[[Arrival], Affine]

BACKWARD: dict[str, Rule] = {}
FORWARD: dict[str, Rule] = {}


def backward(*operators: str) -> Callable[[Rule], Rule]:
    return _register(BACKWARD, operators)


def forward(*operators: str) -> Callable[[Rule], Rule]:
    return _register(FORWARD, operators)


def carries(*operators: str) -> Callable[[Carrier], Carrier]:
    """For an operator that lets a map pass either way, between its first input and its first output."""

    def decorate(carrier: Carrier) -> Carrier:
        def rule(at: Arrival) -> Onward:
            if at.port != 0 or any(map(is_used, at.node.outputs[1:])):
                raise Declined(f"{at.node.op_type} does more with it than pass it on")
            return [(0, carrier(at))]

        backward(*operators)(forward(*operators)(rule))
        return carrier

    return decorate


def _register(table: dict[str, Rule], operators: tuple[str, ...]) -> Callable[[Rule], Rule]:
    def decorate(rule: Rule) -> Rule:
        table.update(dict.fromkeys(operators, rule))
        return rule

    return decorate

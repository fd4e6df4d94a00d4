"""What each operator does with an affine map that reaches it. A new rule is one decorated function."""

from sbnconv._fold._rules import arithmetic, layout, pooling, weights  # noqa: F401  (they register rules)
from sbnconv._fold._rules.registry import BACKWARD, FORWARD, Arrival

__all__ = ["BACKWARD", "FORWARD", "Arrival"]

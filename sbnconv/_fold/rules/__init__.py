"""What each operator does with an affine map that reaches it. A new rule is one decorated function."""

from sbnconv._fold.rules import arithmetic, layout, pooling, weighted  # noqa: F401  (they register rules)
from sbnconv._fold.rules.registry import BACKWARD, FORWARD, RuleContext

__all__ = ["BACKWARD", "FORWARD", "RuleContext"]

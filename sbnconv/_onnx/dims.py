"""Exact arithmetic on tensor sizes that are products, such as `196*batch`."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

UNKNOWN = "sbnconv_unknown_"

_unknown_numbers = itertools.count()


@dataclass(frozen=True)
class Dim:
    factor: int
    symbols: tuple[str, ...] = ()

    @classmethod
    def unknown(cls) -> "Dim":
        """A size that equals no other."""
        return cls(1, (f"{UNKNOWN}{next(_unknown_numbers)}",))

    @classmethod
    def of(cls, dim: int | ir.SymbolicDim) -> "Dim":
        if isinstance(dim, int):
            return cls(dim)
        if dim.value is None:
            return cls.unknown()
        if not re.fullmatch(r"\w+(\*\w+)*", dim.value):
            return cls(1, (f"({dim.value})",))
        return product(
            cls(int(part)) if part.isdecimal() else cls(1, (part,)) for part in dim.value.split("*")
        )

    @property
    def static(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: "Dim") -> "Dim":
        return Dim(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def over(self, divisor: "Dim") -> "Dim | None":
        """The quotient, if it is whole whatever the symbols stand for."""
        mine, theirs = Counter(self.symbols), Counter(divisor.symbols)
        if divisor.factor <= 0 or self.factor % divisor.factor or theirs - mine:
            return None
        return Dim(self.factor // divisor.factor, tuple(sorted((mine - theirs).elements())))

    def static_over(self, divisor: "Dim") -> int | None:
        quotient = self.over(divisor)
        return None if quotient is None else quotient.static

    def to_dim(self) -> int | str:
        if not self.symbols:
            return self.factor
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))


def product(sizes: Iterable[Dim]) -> Dim:
    result = Dim(1)
    for size in sizes:
        result *= size
    return result


def dims_of(value: ir.Value) -> list[Dim] | None:
    return None if value.shape is None else [Dim.of(dim) for dim in value.shape]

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
class Size:
    factor: int
    symbols: tuple[str, ...] = ()

    @classmethod
    def unknown(cls) -> "Size":
        """A size that equals no other."""
        return cls(1, (f"{UNKNOWN}{next(_unknown_numbers)}",))

    @classmethod
    def of(cls, dim: int | ir.SymbolicDim) -> "Size":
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

    def __mul__(self, other: "Size") -> "Size":
        return Size(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def over(self, divisor: "Size") -> "Size | None":
        """The quotient, if it is whole whatever the symbols stand for."""
        mine, theirs = Counter(self.symbols), Counter(divisor.symbols)
        if divisor.factor <= 0 or self.factor % divisor.factor or theirs - mine:
            return None
        return Size(self.factor // divisor.factor, tuple(sorted((mine - theirs).elements())))

    def static_over(self, divisor: "Size") -> int | None:
        quotient = self.over(divisor)
        return None if quotient is None else quotient.static

    def to_dim(self) -> int | str:
        if not self.symbols:
            return self.factor
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))


def product(sizes: Iterable[Size]) -> Size:
    result = Size(1)
    for size in sizes:
        result *= size
    return result


def sizes_of(value: ir.Value) -> list[Size] | None:
    return None if value.shape is None else [Size.of(dim) for dim in value.shape]

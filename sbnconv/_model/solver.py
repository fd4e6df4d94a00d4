"""Works out a constructor's numbers from the weights, by varying each and seeing which shapes follow.

Only numbers are varied. A flag or a string can make a constructor do anything, so those are asked for.
"""

import ast
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from torch.nn import Module

from sbnconv._model.constructor import Arguments, BuildFailed, Constructor, syntax_of
from sbnconv._model.model import Mismatch
from sbnconv._model.recognition.keys import Shape
from sbnconv._model.weights import FileWeights, shapes_in

# A model with a smaller share of the file's keys is one of its parts, or has nothing to do with it.
MIN_OVERLAP = 0.3
# For a number without a default. Groups and heads usually divide it.
_FIRST_GUESS = 16
_MAX_ROUNDS = 8

CLASSES = re.compile(r"^(n_?|nb_|num_?|out_)(class|label|categor|cls)|^(classes|nc|class_num)$")
# The two numbers that fine-tuning changes. Under these names even None or 0 is a number, and no flag.
_USUAL = re.compile(
    rf"{CLASSES.pattern}|^(num_|n_)?((in|input)_?(ch|chans?|planes|dim)|(in_|input_)?channels?)$"
)
# These are known not to show in shapes, even where the model cannot be built to see.
_HIDDEN = re.compile(r"seed|stride|dilat|pad|gpu|drop|activ|(^|_)(eps|rate|mode|type|act|is|use|with)(_|$)")
# A number for one of these could be taken for an open file.
_FILES = re.compile(r"path|file|dir$|folder|name|url|ckpt|checkpoint|weights|cfg|config|^(f|fp|fd|src)$")
# Changing one of these could fetch, load or move something.
ENVIRONMENT = re.compile(
    r"pretrain|download|weights|progress|load|resume|cuda|gpu|device|distributed|compile|verbose"
)

# One axis of one tensor. The key "" stands for the number of tensors.
Axis = tuple[str, int]


@dataclass(frozen=True)
class Trial:
    """A set of arguments, the shapes that it gives, and the file's. A lazy tensor's shape is None."""

    arguments: Arguments
    shapes: Mapping[str, Shape | None]
    wanted: Mapping[str, Shape]

    @property
    def distance(self) -> tuple[int, int]:
        """How many keys, and how many lengths, differ from the file's."""
        mismatch = Mismatch.between(self.wanted, self.shapes)
        lengths = sum(a != b for shapes in mismatch.misshapen.values() for a, b in zip_longest(*shapes))
        return len(mismatch.missing) + len(mismatch.unexpected), lengths

    @property
    def overlap(self) -> float:
        """The share of the file's keys that the model has."""
        return len(self.shapes.keys() & self.wanted.keys()) / max(len(self.wanted), 1)


class _Placeholder(int):
    """Stands in for a required argument. It is false, as that may be a flag, and errors quote its name."""

    __str__ = int.__repr__

    def __bool__(self) -> bool:
        return _USUAL.search(type(self).__name__[1:-1]) is not None

    def __repr__(self) -> str:
        return type(self).__name__


class Solver:
    """Searches the numbers of one constructor, by calling it a few times for each.

    Args:
        constructor: What to call.
        weights: The shapes to reach.
        arguments: Those to begin with.
        module: The model that they give, or None if they give none.

    Attributes:
        first: The shapes of that model.
        rivals: Numbers that `solve` found to explain the same shapes, each with the value that does.
    """

    def __init__(
        self, constructor: Constructor, weights: FileWeights, arguments: Arguments, module: Module | None
    ) -> None:
        self._constructor, self._weights = constructor, weights
        self._affected: dict[str, set[Axis]] = {}
        self.first = self._trial(arguments, module)
        self.rivals: dict[str, object] = {}

    def unseen(self, names: Collection[str]) -> list[str]:
        """List those of `names` that no shape shows, or that show only together, as in a product."""
        axes = {name: self._axes(name) for name in names}
        return [name for name, own in axes.items() if not own or list(axes.values()).count(own) > 1]

    def solve(self, pinned: Collection[str]) -> Trial:
        """Vary all numbers but the `pinned`, and give those that come nearest to the file's shapes."""
        best, defaults = self.first, self._constructor.defaults
        names = [k for k, v in {**defaults, **best.arguments}.items() if _is_number(k, v) and k not in pinned]
        for _ in range(_MAX_ROUNDS):
            better = self._improve(best, names) if any(best.distance) else None
            if better is None:
                break
            best = better
        arguments = {
            name: int(value) if isinstance(value, _Placeholder) else value
            for name, value in best.arguments.items()
            if name in self.first.arguments or not is_same(value, defaults[name])
        }
        return Trial(arguments, best.shapes, best.wanted)

    def unsolved(self, best: Trial) -> list[str]:
        """List the numbers for which many of the lengths that follow them are still wrong."""
        ours, wanted = _lengths(best.shapes), _lengths(best.wanted)
        wrong = {axis for axis, length in ours.items() if axis[0] and wanted.get(axis, length) != length}
        return [name for name, axes in self._affected.items() if axes and 2 * len(axes & wrong) >= len(axes)]

    def _improve(self, current: Trial, names: list[str]) -> Trial | None:
        """Make the best change of one argument, if any is an improvement."""
        better: dict[str, Trial] = {}
        for name in sorted(names, key=lambda name: not _USUAL.search(name)):
            trials = (self._with(current, name, value) for value in self._proposals(current, name))
            trial = min(filter(None, trials), key=lambda each: each.distance, default=current)
            if trial.distance < current.distance:
                if self._constructor.is_library:  # Its classes and channels cannot stand in for each other.
                    return trial
                better[name] = trial
        best = min(better.values(), key=lambda each: each.distance, default=None)
        alike = {
            name: each.arguments[name] for name, each in better.items() if best and each.shapes == best.shapes
        }
        self.rivals |= alike if len(alike) > 1 else {}
        return best

    def _proposals(self, current: Trial, name: str) -> Iterator[object]:
        """Yield the values that would give most of the lengths that follow this number."""
        if current.distance[0] and CLASSES.search(name):
            yield 0  # no classifier
        value, lengths = self._probe(current, name)
        self._affected[name], wanted = set(lengths), _lengths(current.wanted)
        votes: Counter[float] = Counter()
        for axis in lengths.keys() & wanted.keys():
            votes.update(_solutions(value, *lengths[axis], wanted[axis]))
        yield from sorted(votes, key=lambda each: (-votes[each], each))[:3]

    def _axes(self, name: str) -> set[Axis]:
        is_number = _is_number(name, self.first.arguments.get(name, self._constructor.defaults.get(name)))
        return set(self._probe(self.first, name)[1]) if is_number else set()

    def _probe(self, current: Trial, name: str) -> tuple[float, dict[Axis, tuple[int, int]]]:
        """Double a number. Give its value, and each length that changes, before and after."""
        value = current.arguments.get(name, self._constructor.defaults.get(name))
        low: Trial | None = current
        if not (isinstance(value, int | float) and value > 0):
            value, low = _FIRST_GUESS, self._with(current, name, _FIRST_GUESS)
        high = self._with(current, name, 2 * value)
        lows, highs = (_lengths(each.shapes) if each else {} for each in (low, high))
        return value, {
            axis: (n, highs[axis]) for axis, n in lows.items() if n and highs.get(axis, 0) not in (0, n)
        }

    def _with(self, current: Trial, name: str, value: object) -> Trial | None:
        if isinstance(current.arguments.get(name), _Placeholder) and isinstance(value, int):
            value = stand_in_for(name, value)
        arguments = {**current.arguments, name: value}
        try:
            return self._trial(arguments, self._constructor.build(arguments, blank=True))
        except BuildFailed:
            return None

    def _trial(self, arguments: Arguments, module: Module | None) -> Trial:
        shapes = {} if module is None else shapes_in(module)
        return Trial(arguments, shapes, self._weights.shapes_for(shapes))


def is_same(value: object, other: object) -> bool:
    """Compare two arguments. A list equals the tuple that JSON made it from."""
    if isinstance(value, list | tuple) and isinstance(other, list | tuple):
        return len(value) == len(other) and all(map(is_same, value, other))
    return value is other or (isinstance(value, str | int | float | dict) and (value == other) is True)


def stand_in_for(name: str, value: int = _FIRST_GUESS) -> object:
    """Make a stand-in for a required argument, so that the model can be built for its shapes."""
    return None if _FILES.search(name) else type(f"<{name}>", (_Placeholder,), {})(value)


def non_numbers(constructor: Constructor, required: list[str], failure: str) -> list[str]:
    """Pick the `required` arguments to ask for, when placeholders have failed. The others may yet show."""
    uses = []  # as a flag, a container, a key or a callable
    for node in ast.walk(syntax_of(constructor.call)):
        uses += [getattr(node, each, None) for each in ("test", "iter", "func", "slice")]
        if isinstance(node, ast.Subscript | ast.Attribute | ast.Starred):
            uses.append(node.value)
        elif isinstance(node, ast.Compare) and "'" in ast.unparse(node):
            uses.append(node.left)
    used = {node.id for node in uses if isinstance(node, ast.Name) and not _USUAL.search(node.id)}
    names = [name for name in required if name in used or f"<{name}>" in failure or _FILES.search(name)]
    if not names:
        return [name for name in required if not _USUAL.search(name)] or required
    return [name for name in required if name in names or _HIDDEN.search(name)]


def _is_number(name: str, value: object) -> bool:
    """Whether an argument may be varied. A zero or None may be a flag that is off."""
    if isinstance(value, bool) or not isinstance(value, int | float | None) or ENVIRONMENT.search(name):
        return False
    return value not in (0, None) or _USUAL.search(name) is not None


def _lengths(shapes: Mapping[str, Shape | None]) -> dict[Axis, int]:
    lengths = {(key, axis): size for key, shape in shapes.items() for axis, size in enumerate(shape or ())}
    return lengths | {("", 0): len(shapes)}


def _solutions(value: float, low: int, high: int, wanted: int) -> set[float]:
    """Find a value that may give the length `wanted`, which is `low` at `value` and `high` at twice that."""
    found = value + value * (wanted - low) / (high - low)
    # An image's size enters a flattened length squared, and a reduction divides.
    power = round(math.log2(high / low))
    if power not in (0, 1) and wanted:
        found = value * (wanted / low) ** (1 / power)
    if isinstance(value, float):
        return {round(found, 2)} if found > 0 else set()
    return {round(found)} if found > 0 and abs(found - round(found)) < 1e-6 else set()

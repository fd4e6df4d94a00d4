"""Works out a constructor's numbers from the weights, by varying each and seeing which shapes follow.

Only numbers are varied. A flag or a string can make a constructor do anything, so those are asked for.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest

import torch

from sbnconv._model.constructor import REQUIRED, Arguments, BuildFailed, Constructor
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
        pairs = (
            zip_longest(shape, self.wanted.get(key, shape)) for key, shape in self.shapes.items() if shape
        )
        return len(self.shapes.keys() ^ self.wanted.keys()), sum(a != b for each in pairs for a, b in each)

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
    """Searches the numbers of one constructor. Making it builds the model once.

    Args:
        constructor: If that first model does not fit, it is called a few times for each of its numbers.
        weights: The shapes to reach.
        given: The arguments to begin with.
        pinned: The names of those that must stay.

    Attributes:
        module: The first model, with placeholders for the `required` arguments.
        first: Its shapes. Both are None if it could not be built, and `failure` says why.
        rivals: Numbers that `solve` found to explain the same shapes, each with the value that does.
    """

    def __init__(
        self, constructor: Constructor, weights: FileWeights, given: Arguments, pinned: Collection[str]
    ) -> None:
        self.constructor, self.given, self.defaults = constructor, given, constructor.defaults
        self._weights, self._pinned = weights, pinned
        self.required = [name for name in constructor.required if name not in given]
        self.rivals: dict[str, object] = {}
        self.module: torch.nn.Module | None = None
        self.first: Trial | None = None
        self.failure = ""
        self._affected: dict[str, set[Axis]] = {}
        arguments = {**given, **{name: _placeholder(name, _FIRST_GUESS) for name in self.required}}
        try:
            self.module = constructor.build(arguments, blank=bool(self.required))
        except BuildFailed as error:
            self.failure = str(error)
        else:
            self.defaults = constructor.defaults_for(self.module)
            self.first = self._trial(arguments, self.module)

    def unseen(self, names: Collection[str]) -> list[str]:
        """List those of `names` that no shape shows, or that show only together, as in a product."""
        axes = {name: self._axes(name) for name in names}
        return [name for name, own in axes.items() if not own or list(axes.values()).count(own) > 1]

    def blamed(self) -> list[str]:
        """List the required arguments to ask for, if nothing could be built. The others may yet show."""
        no_numbers = {name for name in self.constructor.non_numbers() if not _USUAL.search(name)}
        names = [k for k in self.required if k in no_numbers or f"<{k}>" in self.failure or _FILES.search(k)]
        if not names:
            return [name for name in self.required if not _USUAL.search(name)] or self.required
        return [name for name in self.required if name in names or _HIDDEN.search(name)]

    def solve(self, hidden: Collection[str]) -> Trial:
        """Vary all numbers but the `hidden`, and give those that come nearest to the file's shapes."""
        assert self.first is not None
        best = self.first
        values = {**self.defaults, **best.arguments}
        names = [k for k, v in values.items() if _is_number(k, v) and k not in (*self._pinned, *hidden)]
        for _ in range(_MAX_ROUNDS):
            better = self._improve(best, names) if any(best.distance) else None
            if better is None:
                break
            best = better
        arguments = {
            name: int(value) if isinstance(value, _Placeholder) else value
            for name, value in best.arguments.items()
            if name in self.given or not is_same(value, self.defaults.get(name, REQUIRED))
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
                if self.constructor.is_library:  # Its classes and channels cannot stand in for each other.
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
        assert self.first is not None
        is_number = _is_number(name, self.first.arguments.get(name, self.defaults.get(name)))
        return set(self._probe(self.first, name)[1]) if is_number else set()

    def _probe(self, current: Trial, name: str) -> tuple[float, dict[Axis, tuple[int, int]]]:
        """Double a number. Give its value, and each length that changes, before and after."""
        value = current.arguments.get(name, self.defaults.get(name))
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
            value = _placeholder(name, value)
        arguments = {**current.arguments, name: value}
        with suppress(BuildFailed):
            return self._trial(arguments, self.constructor.build(arguments, blank=True))
        return None

    def _trial(self, arguments: Arguments, module: torch.nn.Module) -> Trial:
        shapes = shapes_in(module)
        return Trial(arguments, shapes, self._weights.shapes_for(shapes))


def is_same(value: object, other: object) -> bool:
    """Compare two arguments. A list equals the tuple that JSON made it from."""
    if isinstance(value, list | tuple) and isinstance(other, list | tuple):
        return len(value) == len(other) and all(map(is_same, value, other))
    return value is other or (isinstance(value, str | int | float | dict) and (value == other) is True)


def _placeholder(name: str, value: int) -> object:
    return None if _FILES.search(name) else type(f"<{name}>", (_Placeholder,), {})(value)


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

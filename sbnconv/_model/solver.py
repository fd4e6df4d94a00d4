"""Works out a constructor's numbers from the weights, by varying each and seeing which shapes follow.

Only numbers are varied. A flag or a string can make a constructor do anything, so those are asked for.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, Self

import torch

from sbnconv._model.constructor import REQUIRED, Arguments, BuildFailed, Constructor
from sbnconv._model.mismatch import Mismatch
from sbnconv._model.recognition.keys import Shape
from sbnconv._model.weights import FileWeights, shapes_in

logger = logging.getLogger(__name__)

# A model with a smaller share of the file's keys is one of its parts, or has nothing to do with it.
MIN_OVERLAP = 0.3
# For a number without a default. Groups and heads usually divide it.
_FIRST_GUESS = 16
_MAX_ROUNDS = 8

CLASSES = re.compile(r"class|label|categor|^nc$|n_?cls")
_CHANNELS = re.compile(
    r"^(num_|n_)?(in|input)_?(ch|chan|chans|channels?|planes|dim|features)$|^(n_|num_)?channels$"
)
_SIZES = re.compile(rf"{CLASSES.pattern}|chan|planes|dim|feat|size|width|depth|hidden|units|^n(um)?_|_num$")
# These are known not to show in shapes, even where the model cannot be built to see.
_HIDDEN = re.compile(
    r"seed|stride|dilat|pad|gpu|drop|activ|(^|_)(eps|rate|mode|type|act|is|use|with|has)(_|$)"
)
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
    """A set of arguments, the shapes that it gives, and the file's."""

    arguments: Arguments
    shapes: Mapping[str, Shape | None]
    wanted: Mapping[str, Shape]

    @cached_property
    def mismatch(self) -> Mismatch:
        return Mismatch.between(self.wanted, self.shapes)

    @property
    def distance(self) -> tuple[int, int]:
        """How many keys, and how many lengths, differ from the file's."""
        pairs = (pair for shapes in self.mismatch.misshapen.values() for pair in zip_longest(*shapes))
        return len(self.shapes.keys() ^ self.wanted.keys()), sum(ours != theirs for ours, theirs in pairs)

    @property
    def overlap(self) -> float:
        """The share of the file's keys that the model has."""
        return len(self.shapes.keys() & self.wanted.keys()) / max(len(self.wanted), 1)


class _Placeholder:
    """Stands in for a required argument, and notices if the constructor uses it as anything but a number.

    It goes along with such use where it can, so that the model's keys can be seen without its config.
    """

    is_number = False
    is_true = False

    def __bool__(self) -> bool:
        return self.is_true

    def __getitem__(self, key: object) -> "_Number":
        self.is_number = False
        if isinstance(key, int) and key > 3:  # ends a loop
            raise IndexError(key)
        return _Number(_FIRST_GUESS, is_true=False)

    def __getattr__(self, name: str) -> "_Number":
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __call__(self, *_: object, **__: object) -> "_Number":
        return self["()"]

    def __len__(self) -> int:
        self.is_number = False
        return 4

    def __eq__(self, other: object) -> Any:
        self.is_number &= not isinstance(other, str)
        return super().__eq__(other)

    def __hash__(self) -> int:
        return super().__hash__()


class _Number(_Placeholder, int):
    """`is_true` is off for what may be a flag."""

    def __new__(cls, value: int, is_true: bool = False) -> Self:
        number = super().__new__(cls, value)
        number.is_number, number.is_true = True, is_true
        return number


class Solver:
    """Searches the numbers of one constructor. Making it builds the model once.

    Args:
        constructor: If that first model does not fit, it is called a few times for each of its numbers.
        weights: The shapes to reach.
        given: The arguments to begin with.
        pinned: The names of those that must stay.

    Attributes:
        module: The first model, if no argument was lacking for it.
        first: Its shapes, with placeholders for what was lacking. None if it could not be built.
        failure: Why it could not.
        rivals: Numbers that `solve` found to explain the same shapes, each with the value that does.
    """

    def __init__(
        self, constructor: Constructor, weights: FileWeights, given: Arguments, pinned: Collection[str]
    ) -> None:
        self.constructor, self.given, self._pinned = constructor, given, pinned
        self.defaults = constructor.defaults
        self._weights = weights
        self.required = [k for k, value in self.defaults.items() if value is REQUIRED and k not in given]
        self.rivals: dict[str, object] = {}
        self._placeholders = {name: _placeholder(name, _FIRST_GUESS) for name in self.required}
        self._affected: dict[str, set[Axis]] = {}
        self.module: torch.nn.Module | None = None
        self.first: Trial | None = None
        self.failure: BuildFailed | None = None
        arguments = {**given, **self._placeholders}
        try:
            module = constructor.build(arguments, blank=bool(self._placeholders))
        except BuildFailed as error:
            self.failure = error
            return
        self.module = None if self._placeholders else module
        self.kind = type(module)
        self.defaults = constructor.defaults_for(module)
        self.first = self._trial(arguments, module)

    @cached_property
    def hidden(self) -> list[str]:
        """The required arguments that no shape shows."""
        required = self._placeholders
        if self.first is not None:
            return [name for name in required if not self.shows(name)]
        cause = self.failure and self.failure.__cause__
        keys = cause.args if isinstance(cause, KeyError) else ()
        blamed = [
            name for name, each in required.items() if not each.is_number or any(k is each for k in keys)
        ]
        # The others may well show, once the model can be built.
        if blamed:
            return [name for name in required if name in blamed or _HIDDEN.search(name)]
        return [name for name in required if not _SIZES.search(name)] or list(required)

    def solve(self) -> Trial:
        """Find the arguments that come nearest to the file's shapes."""
        assert self.first is not None
        best, names = self.first, self._numbers()
        for _ in range(_MAX_ROUNDS):
            better = self._improve(best, names) if any(best.distance) else None
            if better is None:
                break
            best = better
        logger.debug("For %s the weights give %s", self.constructor.spec, dict(best.arguments))
        arguments = {
            name: int(value) if isinstance(value, _Number) else value
            for name, value in best.arguments.items()
            if name in self.given or not is_same(value, self.defaults.get(name, REQUIRED))
        }
        return Trial(arguments, best.shapes, best.wanted)

    def unsolved(self, best: Trial) -> list[str]:
        """List the numbers for which many of the lengths that follow them are still wrong."""
        ours, wanted = _lengths(best.shapes), _lengths(best.wanted)
        wrong = {axis for axis, length in ours.items() if axis[0] and wanted.get(axis, length) != length}
        return [name for name, axes in self._affected.items() if axes and 2 * len(axes & wrong) >= len(axes)]

    def _numbers(self) -> list[str]:
        """List what may be varied, with classes and input channels first."""
        assert self.first is not None
        names = []
        for name, value in {**self.defaults, **self.first.arguments}.items():
            # A zero may be a flag that is off.
            is_number = type(value) in (int, float) and value != 0
            is_unset = (value is None or type(value) is int) and _is_usual(name)
            is_free = name not in self._pinned and name not in self.hidden and not ENVIRONMENT.search(name)
            if is_free and (is_number or is_unset or name in self._placeholders):
                names.append(name)
        return sorted(names, key=lambda name: not _is_usual(name))

    def _improve(self, current: Trial, names: list[str]) -> Trial | None:
        """Make the best change of one argument, if any is an improvement."""
        better: dict[str, Trial] = {}
        for name in names:
            trials = (self._with(current, name, value) for value in self._proposals(current, name))
            trial = min(filter(None, trials), key=lambda each: each.distance, default=None)
            if trial is None or trial.distance >= current.distance:
                continue
            if self.constructor.is_library:  # Its classes and channels cannot stand in for each other.
                return trial
            better[name] = trial
        if not better:
            return None
        best = min(better.values(), key=lambda each: each.distance)
        rivals = {
            name: trial.arguments[name] for name, trial in better.items() if trial.shapes == best.shapes
        }
        if len(rivals) > 1:
            self.rivals |= rivals
        return best

    def _proposals(self, current: Trial, name: str) -> Iterator[object]:
        value = current.arguments.get(name, self.defaults.get(name))
        if current.distance[0] and CLASSES.search(name):
            yield 0  # no classifier
        low: Trial | None = current
        if not (isinstance(value, int | float) and value > 0):
            value = _FIRST_GUESS
            low = self._with(current, name, value)
        high = self._with(current, name, 2 * value)
        if low is None or high is None:
            return
        lows, highs, wanted = (_lengths(shapes) for shapes in (low.shapes, high.shapes, low.wanted))
        self._affected[name] = {axis for axis in lows.keys() & highs.keys() if lows[axis] != highs[axis]}
        votes: Counter[float] = Counter()
        for axis in self._affected[name] & wanted.keys():
            if lows[axis] and highs[axis]:
                votes.update(_solutions(value, lows[axis], highs[axis], wanted[axis]))
        ranked = sorted(votes, key=lambda each: (-votes[each], each))
        yield from (each for each in ranked[:3] if each != value or low is not current)

    def shows(self, name: str) -> bool:
        """Whether an argument is a number that shows in the shapes. Finding out builds the model again."""
        assert self.first is not None
        value = self.first.arguments.get(name, self.defaults.get(name))
        if isinstance(value, _Number) and value.is_number:
            other: object = _placeholder(name, 2 * value)
        elif type(value) in (int, float) and value:
            other = 2 * value  # type: ignore[operator]
        else:
            return value is None and _is_usual(name)
        doubled = None if ENVIRONMENT.search(name) else self._with(self.first, name, other)
        return doubled is not None and doubled.shapes != self.first.shapes

    def _with(self, current: Trial, name: str, value: object) -> Trial | None:
        arguments = {**current.arguments, name: value}
        try:
            return self._trial(arguments, self.constructor.build(arguments, blank=True))
        except BuildFailed as error:
            logger.debug("%s", error)
            return None

    def _trial(self, arguments: Arguments, module: torch.nn.Module) -> Trial:
        shapes = shapes_in(module)
        return Trial(arguments, shapes, self._weights.shapes_for(shapes))


def is_same(value: object, other: object) -> bool:
    """Compare two arguments. A list equals the tuple that JSON made it from."""
    if isinstance(value, list | tuple) and isinstance(other, list | tuple):
        return len(value) == len(other) and all(map(is_same, value, other))
    return value is other or (isinstance(value, str | int | float | dict) and (value == other) is True)


def _placeholder(name: str, value: int) -> _Placeholder:
    return _Placeholder() if _FILES.search(name) else _Number(value, is_true=bool(_SIZES.search(name)))


def _is_usual(name: str) -> bool:
    """Whether it is named like one of the two things that fine-tuning changes."""
    return bool(CLASSES.search(name) or _CHANNELS.search(name))


def _lengths(shapes: Mapping[str, Shape | None]) -> dict[Axis, int]:
    lengths = {(key, axis): size for key, shape in shapes.items() for axis, size in enumerate(shape or ())}
    return lengths | {("", 0): len(shapes)}


def _solutions(value: float, low: int, high: int, wanted: int) -> set[float]:
    """Find values that may give the length `wanted`, which is `low` at `value` and `high` at twice that."""
    found = {value + value * (wanted - low) / (high - low)}
    # An image's size enters a flattened length squared, and a reduction divides.
    power = round(math.log2(high / low))
    if power not in (0, 1) and wanted:
        found = {value * (wanted / low) ** (1 / power)}
    if isinstance(value, float):
        return {round(each, 2) for each in found if each > 0}
    return {round(each) for each in found if each > 0 and abs(each - round(each)) < 1e-6}

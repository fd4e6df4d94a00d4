"""Works out a constructor's arguments from the weights, by changing each and seeing which shapes follow."""

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from sbnconv._architectures import Shape, is_batch_counter
from sbnconv._errors import SbnconvError
from sbnconv._load.constructor import REQUIRED, Arguments, Constructor, parameters_of, shapes_in
from sbnconv._load.state_dict import FileWeights

logger = logging.getLogger(__name__)

# For a number without a default. Groups and heads usually divide it.
_FIRST_GUESS = 16
_MOST_ROUNDS = 8
_CLASSES = re.compile(r"class|label|categor|^nc$|n_?cls")
_CHANNELS = re.compile(
    r"^(num_|n_)?(in|input)_?(ch|chan|chans|channels?|planes|dim|features)$|^(n_|num_)?channels$"
)
# A number for one of these could be taken for an open file.
_NO_NUMBER = re.compile(r"path|file|dir$|folder|name|url|ckpt|checkpoint|weights|cfg|config|^(f|fp|fd|src)$")
# Changing one of these would fetch, load or move something.
_NEVER_CHANGED = re.compile(
    r"pretrain|download|weights|progress|load|resume|cuda|gpu|device|distributed|compile"
)

# A length of one axis of one tensor. The key "" stands for the number of tensors.
Lengths = dict[tuple[str, int], int]


@dataclass(frozen=True)
class Trial:
    """A set of arguments, the shapes that it gives, and how many keys and lengths differ from the file's."""

    arguments: Arguments
    shapes: Mapping[str, Shape | None]
    wanted: Mapping[str, Shape]
    wrong_keys: int
    wrong_lengths: int

    @property
    def distance(self) -> tuple[int, int]:
        return self.wrong_keys, self.wrong_lengths

    @property
    def overlap(self) -> float:
        """The share of the file's keys that the model has."""
        return len(self.shapes.keys() & self.wanted.keys()) / max(len(self.wanted), 1)


class Solver:
    """Searches the arguments of one constructor.

    Args:
        constructor: It is called a few times for each of its numbers and flags.
        weights: The shapes to reach.
        start: The arguments to begin with.
        pinned: The names of those that must stay.
    """

    def __init__(
        self, constructor: Constructor, weights: FileWeights, start: Arguments, pinned: Collection[str]
    ) -> None:
        self._constructor = constructor
        self._weights = weights
        self._pinned = pinned
        self._defaults = dict(constructor.defaults)
        self._guessed = constructor.required(start)
        self.first: Trial | None = None
        if not any(map(_NO_NUMBER.search, self._guessed)):
            self.first = self._try({**start, **dict.fromkeys(self._guessed, _FIRST_GUESS)})

    def solve(self) -> Arguments | None:
        """The arguments that come nearest. None if a required one is not decided by any shape."""
        best = self.first
        if best is None:
            return None
        names = self._adjustable(best.arguments)
        if any(not self._has_effect(best, name) for name in self._guessed):
            return None
        for _ in range(_MOST_ROUNDS):
            better = self._improve(best, names) if any(best.distance) else None
            if better is None:
                break
            best = better
        logger.debug("For %s the weights give %s", self._constructor.spec, dict(best.arguments))
        return {name: value for name, value in best.arguments.items() if not self._is_default(name, value)}

    def _is_default(self, name: str, value: object) -> bool:
        default = self._defaults.get(name, REQUIRED)
        return name not in self._pinned and isinstance(default, int | float) and (value == default) is True

    def _adjustable(self, arguments: Arguments) -> list[str]:
        """The numbers and flags, with classes and input channels first."""
        names = []
        for name, value in {**self._defaults, **arguments}.items():
            is_usual = _is_usual(name)
            is_number = isinstance(value, int | float) or (value is None and is_usual)
            if is_number and name not in self._pinned and not _NEVER_CHANGED.search(name):
                names.append((not is_usual, name))
        return [name for _, name in sorted(names, key=lambda each: each[0])]

    def _improve(self, current: Trial, names: list[str]) -> Trial | None:
        """The best change of one argument, if any is an improvement."""
        better: dict[str, Trial] = {}
        for name in names:
            trials = (self._with(current, name, value) for value in self._proposals(current, name))
            trial = min(filter(None, trials), key=lambda each: each.distance, default=None)
            if trial is None or trial.distance >= current.distance:
                continue
            if _is_usual(name):
                return trial
            better[name] = trial
        if not better:
            return None
        best = min(better.values(), key=lambda each: each.distance)
        rivals = {
            name: trial.arguments[name] for name, trial in better.items() if trial.shapes == best.shapes
        }
        if len(rivals) > 1:
            choices = " or ".join(f"--model-arg {name}={value}" for name, value in rivals.items())
            raise SbnconvError(
                f"the weights fit {self._constructor.spec} in more than one way, which may compute different "
                f"things. Pass {choices}."
            )
        return best

    def _proposals(self, current: Trial, name: str) -> Iterator[object]:
        value = current.arguments.get(name, self._defaults.get(name))
        if isinstance(value, bool):
            yield not value
            return
        if current.wrong_keys and _CLASSES.search(name):
            yield 0  # no classifier
        low: Trial | None = current
        if not (isinstance(value, int | float) and value > 0):
            value = _FIRST_GUESS
            low = self._with(current, name, value)
        high = self._with(current, name, 2 * value)
        if low is None or high is None:
            return
        lows, highs, wanted = (_lengths(shapes) for shapes in (low.shapes, high.shapes, low.wanted))
        votes: Counter[float] = Counter()
        for place in lows.keys() & highs.keys() & wanted.keys():
            if lows[place] != highs[place] and lows[place] and highs[place]:
                votes.update(_solutions(value, lows[place], highs[place], wanted[place]))
        ranked = sorted(votes, key=lambda each: (-votes[each], each))
        yield from (each for each in ranked[:3] if each != value or low is not current)

    def _has_effect(self, current: Trial, name: str) -> bool:
        doubled = self._with(current, name, 2 * _FIRST_GUESS)
        return doubled is not None and doubled.shapes != current.shapes

    def _with(self, current: Trial, name: str, value: object) -> Trial | None:
        return self._try({**current.arguments, name: value})

    def _try(self, arguments: Arguments) -> Trial | None:
        model = self._constructor.sketch(arguments)
        if model is None:
            return None
        if self._constructor.takes_more and not self._constructor.is_library:
            # As in `def small(**kwargs): return Net(width=8, **kwargs)`.
            inner, _ = parameters_of(type(model))
            self._defaults = {k: v for k, v in inner.items() if v is not REQUIRED} | self._defaults
        shapes = {key: shape for key, shape in shapes_in(model).items() if not is_batch_counter(key)}
        wanted = self._weights.shapes_for(shapes)
        wrong_lengths = 0
        for key in shapes.keys() & wanted.keys():
            if (shape := shapes[key]) is not None:
                wrong_lengths += sum(ours != theirs for ours, theirs in zip_longest(shape, wanted[key]))
        return Trial(arguments, shapes, wanted, len(shapes.keys() ^ wanted.keys()), wrong_lengths)


def _is_usual(name: str) -> bool:
    """Whether it is named like one of the two things that fine-tuning changes."""
    return bool(_CLASSES.search(name) or _CHANNELS.search(name))


def _lengths(shapes: Mapping[str, Shape | None]) -> Lengths:
    lengths = {(key, axis): size for key, shape in shapes.items() for axis, size in enumerate(shape or ())}
    return lengths | {("", 0): len(shapes)}


def _solutions(value: float, low: int, high: int, wanted: int) -> set[float]:
    """Values that may give the length `wanted`, which is `low` at `value` and `high` at twice that."""
    found = {value + value * (wanted - low) / (high - low)}
    # An image's size enters a flattened length squared, and a reduction divides.
    power = round(math.log2(high / low))
    if power not in (0, 1) and wanted:
        found = {value * (wanted / low) ** (1 / power)}
    if isinstance(value, float):
        return {round(each, 2) for each in found if each > 0}
    return {round(each) for each in found if each > 0 and abs(each - round(each)) < 1e-6}

"""Makes up inputs that a model accepts, at the scale that it was trained on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from sbnconv._data import (
    BATCH,
    Array,
    Arrays,
    Examples,
    LayerFit,
    Scale,
    Sizes,
    fit_scale,
    natural_like,
    noise,
)
from sbnconv._errors import CannotRun
from sbnconv._verify.case import Case, has_nan
from sbnconv._verify.runner import Runner
from sbnconv._verify.whole_numbers import Draw, Padding, Slot, guesses

_logger = logging.getLogger(__name__)

Pattern = Callable[[Sequence[int], np.random.Generator], Array]

_MOST_SCALED_INPUTS = 4
_SAMPLES_FOR_SCALING = 32  # of a flat input. One image or signal has enough positions.


@dataclass(frozen=True)
class Recipe:
    """How to fill the ordinary float inputs.

    Attributes:
        pattern: Gives values of mean 0 and spread 1. None leaves the example's own.
        gain: Multiplies them.
        shift: Is added to them.
        span: They are then fitted into this range, if there is one, or else to the first BatchNorm.
    """

    name: str
    pattern: Pattern | None
    gain: float = 1.0
    shift: float = 0.0
    span: tuple[float, float] | None = None


SHAPES = Recipe("made-up shapes", natural_like)
NOISE = Recipe("made-up noise", noise)
_POSITIVE = Recipe("made-up noise from 0 to 1", noise, span=(0.05, 0.95))
_UNCHANGED = Recipe("the example's values", None)
_HIGH_CONTRAST = Recipe("made-up shapes of high contrast", natural_like, gain=2)
# Within the range of real inputs.
VARIED_RECIPES = 3 * (
    _HIGH_CONTRAST,
    SHAPES,
    Recipe("made-up noise of high contrast", noise, gain=2),
    Recipe("made-up shapes of low contrast", natural_like, gain=0.5),
)
# For outputs that show nothing. Detectors need contrast, and a saturated output needs less of it.
OTHER_RECIPES = (
    _HIGH_CONTRAST,
    Recipe("faint made-up shapes", natural_like, gain=1 / 8),
    Recipe("bright made-up shapes", natural_like, shift=2),
    Recipe("dark made-up shapes", natural_like, shift=-2),
    Recipe("made-up shapes from 0 to 1", natural_like, span=(0, 1)),
    Recipe("loud made-up noise", noise, gain=4),
    Recipe("made-up shapes of extreme contrast", natural_like, gain=8),
    Recipe("very faint made-up noise", noise, gain=1 / 256),
    Recipe("made-up shapes from 0 to 255", natural_like, span=(0, 255)),
)


class CaseMaker:
    """Learns from its first case what the model accepts, and keeps to that."""

    def __init__(self, original: Runner, examples: Examples) -> None:
        self._original = original
        self._examples = examples
        table_sizes = cache(original.table_sizes)
        found = {index: guesses(examples, index, table_sizes) for index in range(len(examples.arrays))}
        self._guesses = {index: draws for index, draws in found.items() if draws}
        self._floats = [index for index in found if index not in self._guesses]
        self._draws = {index: draws[0] for index, draws in self._guesses.items()}
        self._scales: dict[Pattern, dict[int, Scale]] = {}
        self._tame: list[Recipe] | None = None  # what is left to try where a recipe gives NaN
        self._only_tame = False

    def make(self, sizes: Sizes, recipe: Recipe, seed: int) -> Case:
        """A case by this recipe, or a tamer one if the model has no answer to it. Raises `CannotRun`."""
        if self._tame is None:
            return self._first(sizes, recipe, seed)
        recipes = self._tame if self._only_tame else [recipe, *self._tame]
        for each in recipes:
            case = self.make_exactly(sizes, each, seed)
            if not has_nan(case.expected):
                break
        return case

    def make_exactly(self, sizes: Sizes, recipe: Recipe, seed: int) -> Case:
        """A case by this recipe, whose outputs may hold NaN. Raises `CannotRun`."""
        # Where the longest always filled the axis, a graph that froze `lengths.max()` would pass.
        paddings = [Padding.ALL, Padding.ALL_BUT_ONE] if recipe.pattern is noise else [Padding.ALL_BUT_ONE]
        for padding in paddings if self._draws else ():
            if case := self._try(sizes, recipe, seed, padding):
                return case
        return self._run(sizes, recipe, seed, Padding.NONE)

    def _first(self, sizes: Sizes, recipe: Recipe, seed: int) -> Case:
        recipes = [recipe, _POSITIVE, _UNCHANGED] if self._floats else [recipe]
        outcome: Case | CannotRun | None = None
        for position, each in enumerate(recipes):
            try:
                outcome = self._choose_draws(sizes, each, seed)
            except CannotRun as error:
                outcome = outcome if isinstance(outcome, Case) else error
                continue
            if not has_nan(outcome.expected):
                self._tame, self._only_tame = recipes[max(position, 1) :], position > 0
                break
        if isinstance(outcome, Case):
            return outcome
        raise outcome or CannotRun("no input could be made")

    def _choose_draws(self, sizes: Sizes, recipe: Recipe, seed: int) -> Case:
        """Settles on the most telling guess that the model accepts, for each input of whole numbers."""
        if not self._guesses:
            return self._run(sizes, recipe, seed, Padding.NONE)

        def attempt(draws: dict[int, Draw]) -> Case | None:
            self._draws = draws
            return self._try(sizes, recipe, seed, Padding.ALL_BUT_ONE) or self._try(
                sizes, recipe, seed, Padding.NONE
            )

        best = {index: draws[0] for index, draws in self._guesses.items()}
        if case := attempt(best):
            return case
        # The example's own values are the safest, unless they are placeholders for lengths.
        safest = {index: draws[-1] for index, draws in self._guesses.items()}
        starts = [{**safest, index: draw} for index, draws in self._guesses.items() for draw in draws[:-2]]
        for chosen in (safest, *starts):
            if case := attempt(chosen):
                break
        else:
            self._draws = safest
            return self._run(sizes, recipe, seed, Padding.NONE)
        for index, draws in self._guesses.items():
            for draw in draws[: draws.index(chosen[index])]:
                if better := attempt({**chosen, index: draw}):
                    case, chosen = better, self._draws
                    break
        self._draws = chosen
        return case

    def _try(self, sizes: Sizes, recipe: Recipe, seed: int, padding: Padding) -> Case | None:
        try:
            case = self._run(sizes, recipe, seed, padding)
        except CannotRun as error:
            _logger.debug("The model refuses a guess at its whole-number inputs: %s", error)
            return None
        return None if has_nan(case.expected) else case

    def _run(self, sizes: Sizes, recipe: Recipe, seed: int, padding: Padding) -> Case:
        inputs = self._inputs(sizes, recipe, seed, padding)
        [expected] = self._original.run([inputs])
        again = partial(self.make, recipe=recipe, seed=seed)
        return Case(inputs, expected, self._examples.sizes_of(inputs), recipe.name, at=again)

    def _inputs(self, sizes: Sizes, recipe: Recipe, seed: int, padding: Padding) -> Arrays:
        if recipe.pattern is None:
            inputs = self._examples.at(sizes)
            return self._cast(self._with_whole_numbers(inputs, np.random.default_rng(seed), padding))
        inputs = self._patterns(sizes, recipe.pattern, seed, padding)
        for index in self._floats:
            values = recipe.gain * inputs[index] + recipe.shift
            if recipe.span is None:
                inputs[index] = self._scales_for(recipe.pattern)[index](values)
            else:
                low, high = recipe.span
                inputs[index] = low + (high - low) * (1 + np.tanh(values / 2)) / 2
        return self._cast(inputs)

    def _patterns(self, sizes: Sizes, pattern: Pattern, seed: int, padding: Padding) -> Arrays:
        random = np.random.default_rng(seed)
        inputs = self._examples.at(sizes)
        for index in self._floats:
            inputs[index] = pattern(inputs[index].shape, random)
        return self._with_whole_numbers(inputs, random, padding)

    def _with_whole_numbers(self, inputs: Arrays, random: np.random.Generator, padding: Padding) -> Arrays:
        shapes = [array.shape for array in inputs]
        for index, draw in self._draws.items():
            inputs[index] = draw(Slot(self._examples.arrays[index], shapes[index], shapes, random, padding))
        return inputs

    def _cast(self, inputs: Arrays) -> Arrays:
        pairs = zip(inputs, self._examples.arrays, strict=True)
        with np.errstate(over="ignore"):
            return [np.array(values, example.dtype, order="C") for values, example in pairs]

    def _scales_for(self, pattern: Pattern) -> dict[int, Scale]:
        if pattern in self._scales:
            return self._scales[pattern]
        scales = {index: _scale_of(self._examples, index) for index in self._floats}
        is_flat = all(self._examples.arrays[index].ndim <= 2 for index in self._floats)
        is_small = sum(array.size for array in self._examples.at({BATCH: 1})) < 4096
        samples = _SAMPLES_FOR_SCALING if is_flat and is_small else min(self._examples.batch_size, 2)
        patterns = self._patterns({BATCH: samples}, pattern, 0, Padding.NONE)

        def measure(scale: Scale, index: int) -> LayerFit | None:
            inputs = patterns.copy()
            for each, its_scale in {**scales, index: scale}.items():
                inputs[each] = its_scale(patterns[each])
            return self._original.first_layer_fit(self._cast(inputs))

        for index in self._floats[:_MOST_SCALED_INPUTS]:
            scales[index] = fit_scale(partial(measure, index=index), scales[index])
            _logger.debug("Input %d is made up at %s", index, scales[index])
        self._scales[pattern] = scales
        return scales


def _scale_of(examples: Examples, index: int) -> Scale:
    example = examples.arrays[index]
    if not example.size or example.dtype.kind != "f":
        return Scale()
    with np.errstate(all="ignore"):
        mean, spread = float(example.mean(dtype=float)), float(example.std(dtype=float))
    # Otherwise it is zeros, ones, or whatever `torch.empty` found.
    return Scale(mean, spread) if 1e-6 < spread < 1e6 else Scale()

"""Seeded synthetic inputs that a model accepts, at the scale that it was trained on.

Floats follow a pattern, fitted to the first BatchNorm's running statistics. Nothing declares what an input
of integers means, so each gets a list of guesses, and the first that the model accepts is used.
"""

import logging
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs.signature import BATCH, Shape, Signature, Sizes, repeat_to
from sbnconv._runtime import Batch, Outputs, Runner
from sbnconv._runtime.drift import Array, LayerFit

_logger = logging.getLogger(__name__)

# A 512x512x512 volume. A model's activations are tens of times larger than its input.
MAX_NUMBERS = 2**27
_MAX_DRAWN = 32  # Further samples of a batch repeat these, under noise of their own.
_PATCHES = 48
_MAX_COLOURS = 4

_MAX_SCALED_INPUTS = 4
_SAMPLES_FOR_SCALING = 32  # of a flat input. One image or signal has enough positions.
_ROUNDS = 3
_CLOSE_ENOUGH = 0.25
_MAX_GAIN = 1000.0
_MAX_SHIFT = 4.0  # in spreads
_DAMPING = 0.02  # Filters that sum to zero say nothing about the mean.

_LENGTH_NAME = re.compile(r"(^|_|i|o|x)(len|lens|length|lengths)($|_)")
_MASK_NAME = re.compile(r"masks?($|_|\d)")
_MIN_SEQUENCE = 8
_SMALL_TABLE = 16

Pattern = Callable[[Sequence[int], np.random.Generator], Array]


def natural(shape: Sequence[int], random: np.random.Generator) -> Array:
    """Draw float32 images, volumes or signals with natural statistics, at mean 0 and spread 1.

    Patches of every size hide one another, as objects do, under noise whose amplitude falls as 1/f.
    Colour channels mostly move together.

    Args:
        shape: `(samples, channels, *sizes)`, with one size or more.
        random: The source of all choices.
    """
    samples, channels, *sizes = shape
    values = np.zeros(tuple(shape), np.float32)
    if values.size == 0:
        return values
    for sample in range(min(samples, _MAX_DRAWN)):
        texture = _mixed(_pink_noise(channels, sizes, random))
        values[sample] = _patches(channels, sizes, random) + random.uniform(0.2, 0.5) * texture
    if samples > _MAX_DRAWN:
        values[:] = repeat_to(values[:_MAX_DRAWN], shape) + 0.1 * noise(shape, random)
    return _standardised(values)


def natural_like(shape: Sequence[int], random: np.random.Generator) -> Array:
    """Draw `natural` values of any shape, whose layout is guessed from its sizes."""
    match tuple(shape):
        case (samples, first, *others, last) if others and last <= _MAX_COLOURS < first:
            return np.moveaxis(natural((samples, last, first, *others), random), 1, -1).copy()
        case (samples, height, width) if height > _MAX_COLOURS:  # a spectrogram, or one image's colours
            return natural((1, samples, height, width), random).reshape(shape)
        case (_, _, _, *_):
            return natural(shape, random)
        case (samples, length):
            return natural((samples, 1, length), random)[:, 0]
    return noise(shape, random)


def noise(shape: Sequence[int], random: np.random.Generator) -> Array:
    """Draw float32 white noise, which has the fine detail that natural inputs are short of."""
    return np.asarray(random.standard_normal(tuple(shape), np.float32))


def _pink_noise(channels: int, sizes: Sequence[int], random: np.random.Generator) -> Array:
    axes = tuple(range(1, 1 + len(sizes)))
    frequencies = [*map(np.fft.fftfreq, sizes[:-1]), np.fft.rfftfreq(sizes[-1])]
    squared = sum(each**2 for each in np.ix_(*frequencies))
    # Equal power in every octave, whatever the number of axes.
    amplitude = np.maximum(squared, max(sizes) ** -2.0) ** (-len(sizes) / 4)
    spectrum = np.fft.rfftn(random.standard_normal((channels, *sizes), np.float32), axes=axes)
    return _standardised(np.fft.irfftn(spectrum * amplitude.astype(np.float32), sizes, axes))


def _patches(channels: int, sizes: Sequence[int], random: np.random.Generator) -> Array:
    """Draw boxes and ellipses of one colour each, the small ones on top."""
    colours = _mixed(random.standard_normal((channels, 1 + _PATCHES))).T
    canvas = np.empty((*sizes, channels), np.float32)
    canvas[...] = colours[0]
    for index, reach in enumerate(np.geomspace(0.4, 0.02, _PATCHES)):
        window, distances = [], []
        for size in sizes:
            centre, radius = random.uniform(0, size), max(size * reach * random.uniform(0.5, 1.5), 0.5)
            start, stop = max(int(centre - radius), 0), min(int(centre + radius) + 1, size)
            window.append(slice(start, stop))
            distances.append((np.arange(start, stop) + 0.5 - centre) / radius)
        inside = sum(each**2 for each in np.ix_(*distances)) <= 1
        canvas[tuple(window)][inside if index % 2 else ...] = colours[1 + index]
    return np.moveaxis(canvas, -1, 0)


def _mixed(channels: Array) -> Array:
    """Make independent channels share most of their variance, if they are few enough to be colours."""
    if len(channels) > _MAX_COLOURS:
        return channels
    brightness: Array = channels.sum(0) / math.sqrt(len(channels))
    return 0.7 * brightness + 0.4 * channels


def _standardised(values: Array) -> Array:
    if values.size > 1:
        values -= values.mean()
        values /= values.std() or 1
    return values


def check_size(shape: Sequence[int]) -> None:
    """Refuse an input that is too large to run a model on."""
    if math.prod(shape) > MAX_NUMBERS:
        raise SbnconvError(
            f"an input of {'x'.join(map(str, shape))} holds {math.prod(shape):,} numbers, which is too many "
            f"to run the model on. Choose a size with at most {MAX_NUMBERS:,}."
        )


def placeholder(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Make an example that stands for a shape and a type."""
    check_size(shape)
    dtype = np.dtype(dtype)
    if dtype.kind not in "biu":
        return np.zeros(shape, dtype)
    # Bytes are pixels. Other integers may be indices, and every table has rows 0 and 1.
    count_of_values = 256 if dtype == np.uint8 else 2
    return np.resize((np.arange(1, 1 + count_of_values) % count_of_values).astype(dtype), tuple(shape))


def has_nan(outputs: Outputs) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values())


@dataclass(frozen=True)
class Recipe:
    """How to fill the float inputs.

    Attributes:
        name: Follows "on" in a message.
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


# For a model that gives NaN otherwise, as when it takes a logarithm.
_SAFE_RECIPES = (
    Recipe("synthetic noise from 0 to 1", noise, span=(0.05, 0.95)),
    Recipe("the example's values", None),
)


@dataclass(frozen=True)
class Scale:
    """The mean and spread of a float input."""

    mean: float = 0.0
    spread: float = 1.0

    def __call__(self, standardised: Array) -> Array:
        return self.mean + self.spread * standardised


class SyntheticCall(NamedTuple):
    """One synthetic call, and the model's answer."""

    batch: Batch
    outputs: Outputs
    recipe: Recipe


@dataclass(frozen=True)
class _Slot:
    """The place of one input in one call."""

    example: Array
    shape: Shape
    shapes: dict[str, Shape]  # of all inputs
    random: np.random.Generator
    is_padded: bool  # Sequences end before their axis does, but for the longest of several.


_Guess = Callable[[_Slot], Array]


class Synthesizer:
    """Makes inputs for one model. It learns from its first call what the model accepts, and keeps to that.

    Args:
        runner: The model, which is left as it was.
        signature: What it takes.
        example: One call that fits.
        is_real: The example holds real values, rather than placeholders.
    """

    def __init__(self, runner: Runner, signature: Signature, example: Batch, *, is_real: bool) -> None:
        self._runner = runner
        self._signature = signature
        self._example = example
        self._is_real = is_real
        self._guesses = {name: found for name in example if (found := self._guesses_for(name))}
        self._floats = [name for name in example if name not in self._guesses]
        self._chosen: dict[str, _Guess] | None = None
        self._scales: dict[Pattern, dict[str, Scale]] = {}

    def make(self, sizes: Sizes, recipe: Recipe, seed: int) -> SyntheticCall:
        """Follow the recipe, or a safer one if the model refuses it or gives NaN. Raises `CannotRun`."""
        attempt, refusal = None, CannotRun()
        for each in (recipe, *(_SAFE_RECIPES if self._floats else ())):
            try:
                attempt = self.make_exactly(sizes, each, seed)
            except CannotRun as error:
                if self._chosen is not None:  # It has run before, so the size is at fault.
                    raise
                refusal = error
                continue
            if not has_nan(attempt.outputs):
                break
        if attempt is None:
            raise refusal
        return attempt

    def make_exactly(self, sizes: Sizes, recipe: Recipe, seed: int) -> SyntheticCall:
        """Follow the recipe, even if the outputs then hold NaN. Raises `CannotRun`."""
        if any(math.prod(shape) > MAX_NUMBERS for shape in self._signature.shapes_at(sizes).values()):
            raise CannotRun(f"an input at {sizes} would be too large to test")
        if self._chosen is not None:
            return self._run(sizes, recipe, seed, self._chosen)

        def accepted(guesses: dict[str, _Guess]) -> SyntheticCall | None:
            with suppress(CannotRun):
                attempt = self._run(sizes, recipe, seed, guesses)
                return None if has_nan(attempt.outputs) else attempt
            return None

        chosen = {name: guesses[0] for name, guesses in self._guesses.items()}
        if not chosen or (attempt := accepted(chosen)) is None:
            # Start from the example's own values, and replace them input by input. Lengths come first, as
            # their placeholders may not run at all. A second round is for inputs that those held up.
            chosen = dict.fromkeys(chosen, _unchanged)
            for name in 2 * sorted(chosen, key=lambda name: self._example[name].ndim):
                if chosen[name] is _unchanged:
                    fitting = (guess for guess in self._guesses[name] if accepted(chosen | {name: guess}))
                    chosen[name] = next(fitting, _unchanged)
            attempt = self._run(sizes, recipe, seed, chosen)
        self._chosen = None if has_nan(attempt.outputs) else chosen
        return attempt

    def _run(self, sizes: Sizes, recipe: Recipe, seed: int, guesses: dict[str, _Guess]) -> SyntheticCall:
        def attempt(is_padded: bool) -> SyntheticCall:
            batch = self._filled(sizes, recipe.pattern, seed, guesses, is_padded)
            for name in self._floats if recipe.pattern else ():
                values = recipe.gain * batch[name] + recipe.shift
                if recipe.span is not None:
                    low, high = recipe.span
                    batch[name] = low + (high - low) * (1 + np.tanh(values / 2)) / 2
                elif recipe.pattern is not None:
                    batch[name] = self._scales_for(recipe.pattern, guesses)[name](values)
            batch = self._cast(batch)
            return SyntheticCall(batch, self._runner.trial(batch), recipe)

        with suppress(CannotRun):
            if guesses and not has_nan((padded := attempt(is_padded=True)).outputs):
                return padded
        return attempt(is_padded=False)

    def _filled(
        self, sizes: Sizes, pattern: Pattern | None, seed: int, guesses: dict[str, _Guess], is_padded: bool
    ) -> Batch:
        random, shapes, batch = np.random.default_rng(seed), self._signature.shapes_at(sizes), {}
        for name, example in self._example.items():
            slot = _Slot(example, shapes[name], shapes, random, is_padded)
            if name in guesses:
                batch[name] = guesses[name](slot)
            else:
                batch[name] = pattern(slot.shape, random) if pattern else _unchanged(slot)
        return batch

    def _cast(self, batch: Batch) -> Batch:
        with np.errstate(over="ignore"):
            return {name: np.array(batch[name], x.dtype, order="C") for name, x in self._example.items()}

    def _scales_for(self, pattern: Pattern, guesses: dict[str, _Guess]) -> dict[str, Scale]:
        """Fit the mean and spread of each float input to the first BatchNorm, once for each pattern."""
        if pattern in self._scales:
            return self._scales[pattern]
        scales = self._scales[pattern] = {name: _scale_of(self._example[name]) for name in self._floats}
        is_flat = all(self._example[name].ndim <= 2 for name in self._floats)
        is_small = sum(map(math.prod, self._signature.shapes_at({BATCH: 1}).values())) < 4096
        samples = _SAMPLES_FOR_SCALING if is_flat and is_small else min(self._signature.batch_size, 2)
        patterns = self._filled({BATCH: samples}, pattern, 0, guesses, is_padded=False)

        def measure(name: str, scale: Scale) -> LayerFit | None:
            scaled = {each: own(patterns[each]) for each, own in (scales | {name: scale}).items()}
            return self._runner.first_layer_fit(self._cast(patterns | scaled))

        for name in self._floats[:_MAX_SCALED_INPUTS]:
            scales[name] = _fit_scale(partial(measure, name), scales[name])
            _logger.debug("Synthetic values of %s have %s", name, scales[name])
        return scales

    def _guesses_for(self, name: str) -> list[_Guess]:
        """List ways to fill one input, from the most telling to the safest. An ordinary float has none."""
        example, word, rows = self._example[name], name.lower(), self._signature.batch_size
        is_named_length = bool(_LENGTH_NAME.search(word)) and example.size <= rows
        guesses: list[_Guess] = []
        if example.dtype.kind == "b" or (_MASK_NAME.search(word) and np.isin(example, (0, 1)).all()):
            keeps = (False, True) if "pad" in word else (True, False)
            return [*(partial(_mask, keep=keep) for keep in keeps), _resampled]
        if example.dtype.kind not in "iu" and not is_named_length:
            return []
        is_pixels = example.dtype == np.uint8 and example.ndim > 2
        is_sound = example.dtype == np.int16 and example.ndim > 1
        if is_pixels or is_sound:
            return [_levels, _resampled]
        is_share = example.dtype.kind == "f" and self._is_real and example.max(initial=0) <= 1
        if (is_named_length or example.shape == (rows,)) and not is_share:
            guesses += [partial(_lengths, along=along) for along in self._sequence_axes(name)]
        if example.dtype.kind != "f":
            limits = {size for size in self._table_sizes if size <= np.iinfo(example.dtype).max}
            limits |= set() if self._is_real else {_SMALL_TABLE}  # Real numbers are a better guide.
            guesses += [partial(_indices, limit=limit) for limit in sorted(limits, reverse=True)]
        return [*guesses, _resampled]

    @cached_property
    def _table_sizes(self) -> list[int]:
        return self._runner.table_sizes()

    def _sequence_axes(self, name: str) -> list[tuple[str, int]]:
        """Rank the axes of other inputs that a length might count along."""
        longest = self._example[name].max(initial=0) if self._is_real else None
        ranks = {}
        for other, dynamic in self._signature.axes.items():
            for axis, size in enumerate(self._example[other].shape):
                is_batch = dynamic.get(axis) == BATCH or (axis == 0 and size == self._signature.batch_size)
                if other != name and size > 1 and not is_batch:
                    ranks[other, axis] = (axis in dynamic, size == longest, size, axis)
        return sorted(ranks, key=ranks.__getitem__, reverse=True)[:3]


def _scale_of(example: Array) -> Scale:
    if not example.size:
        return Scale()
    with np.errstate(all="ignore"):
        mean, spread = float(example.mean(dtype=float)), float(example.std(dtype=float))
    # Otherwise it is zeros, ones, or whatever `torch.empty` found.
    return Scale(mean, spread) if 1e-6 < spread < 1e6 else Scale()


def _fit_scale(measure: Callable[[Scale], LayerFit | None], start: Scale) -> Scale:
    """Find the scale at which the layer's input best fits its statistics, or keep `start`.

    The layer's input is usually affine in the model's, and then a round or two suffice. Where it is not,
    as behind a logarithm, only a step that improves the fit is taken.

    Args:
        measure: Runs the model up to the layer, on one fixed pattern at the given scale.
        start: The first guess.
    """
    scale, seen = start, measure(start)
    for _ in range(_ROUNDS):
        if seen is None or seen.misfit < _CLOSE_ENOUGH:
            break
        gain = np.clip(np.exp(-np.median(seen.log_variance_ratios) / 2), 1 / _MAX_GAIN, _MAX_GAIN)
        guess = _with_best_mean(measure, Scale(scale.mean, scale.spread * float(gain)))
        after = measure(guess)
        if after is None or after.misfit > 0.9 * seen.misfit:
            break
        scale, seen = guess, after
    return scale


def _with_best_mean(measure: Callable[[Scale], LayerFit | None], scale: Scale) -> Scale:
    """Fit the mean by least squares, from how the channels' means answer to a shift of one spread."""
    here, shifted = measure(scale), measure(Scale(scale.mean + scale.spread, scale.spread))
    if here is None or shifted is None or here.mean.shape != shifted.mean.shape:
        return scale
    slopes = shifted.mean_errors - here.mean_errors
    shift = -np.mean(slopes * here.mean_errors) / (np.mean(slopes**2) + _DAMPING)
    return Scale(scale.mean + scale.spread * float(np.clip(shift, -_MAX_SHIFT, _MAX_SHIFT)), scale.spread)


def _lengths(slot: _Slot, along: tuple[str, int]) -> Array:
    """Draw lengths within an axis of another input, the longest first, as packing needs."""
    shape = slot.shapes[along[0]]
    full = shape[along[1]]
    lengths = np.full(math.prod(slot.shape), full)
    if slot.is_padded:
        # If time is really a shorter axis, some lengths must end inside that one too.
        ends = sorted({size for size in shape[1:] if _MIN_SEQUENCE <= size < full} | {full})
        short = lengths[1:] if len(lengths) > 1 else lengths
        short[:] = np.maximum(1, np.resize(ends, len(short)) * slot.random.uniform(0.5, 0.9, len(short)))
    return np.sort(lengths)[::-1].reshape(slot.shape)


def _mask(slot: _Slot, keep: bool) -> Array:
    """Put `keep` at the start of the last axis, and its opposite on the padding at the end."""
    if not slot.shape or not slot.is_padded:
        return np.full(slot.shape, keep)
    *leading, length = slot.shape
    one_per_sample = [size if axis == 0 else 1 for axis, size in enumerate(leading)]
    ends = np.ceil(length * slot.random.uniform(0.5, 0.9, (*one_per_sample, 1)))
    return np.broadcast_to((np.arange(length) < ends) == keep, slot.shape)


def _indices(slot: _Slot, limit: int) -> Array:
    indices = np.asarray(slot.random.integers(limit, size=slot.shape))
    if indices.size > 1:
        indices.flat[-1] = limit - 1  # So that too high a limit fails at once, and not by chance.
    return indices


def _levels(slot: _Slot) -> Array:
    """Draw pixels or sound over the range of the integer type."""
    low, high = np.iinfo(slot.example.dtype).min, np.iinfo(slot.example.dtype).max
    shares = np.clip(0.5 + 0.2 * natural_like(slot.shape, slot.random), 0, 1)
    return np.asarray(low + (high - low) * shares)


def _resampled(slot: _Slot) -> Array:
    if not slot.example.size:
        return _unchanged(slot)
    return np.asarray(slot.random.choice(slot.example.ravel(), slot.shape))


def _unchanged(slot: _Slot) -> Array:
    return repeat_to(slot.example, slot.shape)

"""Records a model's answers on real samples, and judges one set of answers against another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from sbnconv._caller import option
from sbnconv._report import Effect
from sbnconv._runtime import Outputs
from sbnconv._runtime.drift import Array
from sbnconv._text import count

# Of a dense output, such as a segmentation, so many positions are compared in each sample.
_MAX_POSITIONS = 1024
_STANDARD_ERRORS = 2
# A metric is one number, whose noise nothing shows. So this share of it is put down to chance.
_METRIC_NOISE = 0.01
# The least change that matters: in predictions that seem better, in any others, and in an error or an output.
_MIN_GAIN, _MIN_CHANGED, _MIN_OUTPUT_CHANGE = 0.005, 0.02, 0.1
# Set with benchmarks.advice. Random scores seldom reach these, and trained ones do.
_MIN_SEPARATION, _CLEAR_SEPARATION, _CLEAR_MARGIN = 0.66, 0.77, 1.15
# Changes within these, a difference and two factors, are put down to chance.
_SEPARATION_NOISE, _MARGIN_NOISE, _SPREAD_NOISE = 0.01, 1.04, 1.1
# A fall in separation that only harm was seen to cause.
_BLUR = 0.05
_MIN_DEGREES_OF_FREEDOM = 16
# The mean probability of the predicted class, in a model that is sure of its answers.
_SURE = 0.8
# What segmentation masks put where no class counts.
_IGNORED = 255
_MAX_ERROR = 1e30

Judgement = Literal["better", "worse", "unknown"]


class Answers(NamedTuple):
    """A model's main output for one batch."""

    # Samples x positions x channels.
    values: Array
    # Samples x positions for classes, or else the shape of `values`. None if they fit no output.
    labels: Array | None
    samples: int

    @classmethod
    def of(cls, outputs: Outputs, labels: Array | None, samples: int) -> "Answers":
        """Take the narrowest output that the labels fit, or else the first."""
        floats = [each for each in outputs.values() if each.dtype.kind == "f" and each.ndim and each.size]
        floats = floats or [np.atleast_1d(each) for each in outputs.values() if each.size] or [np.zeros(1)]
        fitting = filter(None, (_with_labels(each, labels) for each in floats))
        values, labels = min(
            fitting, key=lambda pair: pair[0].shape[2], default=(_as_rows(floats[0], 1), None)
        )
        kept = slice(None, None, math.ceil(values.shape[1] / _MAX_POSITIONS) | 1)
        with np.errstate(over="ignore"):
            values = values[:, kept].astype(np.float32)
        return cls(values, None if labels is None else labels[:, kept].copy(), samples)


class Pair(NamedTuple):
    before: float
    after: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Two ways to run a model on the same samples. What could not be measured is None.

    Attributes:
        changed: The share of predicted classes that differ.
        output_change: The root mean square difference, as a share of the outputs' spread.
        error: The mean squared error, for labels that are numbers rather than classes.
        gain: What the labels show, in standard errors. None if the model does no better than chance on them.
        separation, margin: How clearly the scores fall into classes. Training raises both, and any fault
            undoes that, so they need no labels.
        may_lack_classes: The first is sure of a few classes, and the second spreads the samples over others.
            A fault does that, but so do the statistics of data that holds only those few.
    """

    samples: int
    has_labels: bool = False
    changed: float | None = None
    output_change: float | None = None
    accuracy: Pair | None = None
    error: Pair | None = None
    gain: float | None = None
    metric: Pair | None = None
    separation: Pair | None = None
    margin: Pair | None = None
    may_lack_classes: bool = False

    @property
    def effect(self) -> Effect:
        accuracy: tuple[float | None, float | None] = self.accuracy or (None, None)
        metric: tuple[float | None, float | None] = self.metric or (None, None)
        text = f"On {count(self.samples, 'sample')}, {self}"
        return Effect(self.samples, self.changed, *accuracy, *metric, text)

    @property
    def how_to_judge(self) -> str:
        """Say how to find out which is better, where neither labels nor a metric tell."""
        metric = option("--metric FILE.py:NAME", "metric=")
        if self.accuracy is not None:
            return f"It does no better than chance on the labels. To find out, check them or pass {metric}."
        if self.has_labels:
            return f"The labels do not fit the model's output. To find out, pass {metric}."
        return f"To find out, give data with labels or pass {metric}."

    @property
    def is_judged(self) -> bool:
        """Whether labels or a metric can tell which is better."""
        return self.gain is not None or self.metric is not None

    @property
    def verdict(self) -> Judgement:
        """What the labels and the metric show beyond chance. A loss by either one is a loss."""
        verdicts = self._by_labels(), self._by_metric()
        return "worse" if "worse" in verdicts else "better" if "better" in verdicts else "unknown"

    @property
    def shows_gain(self) -> bool:
        """Whether the labels or the metric favour the second by enough to matter."""
        if self.verdict == "worse":
            return False
        if self._by_metric() == "better":
            return True
        if (self.gain or 0) <= 0 or (
            self.accuracy and self.accuracy.after - self.accuracy.before < _MIN_GAIN
        ):
            return False
        # A gain that chance could give counts only if the classes become clearer too, where that can be seen.
        return self.verdict == "better" or self.separation is None or self._by_clarity() == "better"

    @property
    def hint(self) -> Judgement:
        """The verdict, or failing that the safer bet by how clear the classes are."""
        if self.verdict != "unknown" or (self.is_judged and not self.shows_gain):
            return self.verdict
        return self._by_clarity()

    @property
    def matters(self) -> bool:
        """Whether the answers differ by enough for a user to care."""
        if self.metric and self.verdict != "unknown":
            return True
        if self.error:
            return min(self.error) < (1 - _MIN_OUTPUT_CHANGE) * max(self.error)
        if self.changed is not None:
            return self.changed >= (_MIN_GAIN if self.hint == "better" else _MIN_CHANGED)
        return self.output_change is None or self.output_change >= _MIN_OUTPUT_CHANGE

    @property
    def blurs_classes(self) -> bool:
        """Whether the first has the distinct classes of a trained model, and the second clearly less so."""
        before, after = self.separation or (0, 0)
        return self.matters and before > max(_CLEAR_SEPARATION, after + _BLUR)

    def _by_labels(self) -> Judgement:
        if self.gain is None or abs(self.gain) < _STANDARD_ERRORS:
            return "unknown"
        return "better" if self.gain > 0 else "worse"

    def _by_metric(self) -> Judgement:
        before, after = (-math.inf if math.isnan(each) else each for each in self.metric or (0, 0))
        noise = _METRIC_NOISE * abs(before) if math.isfinite(before) else 0
        return "better" if after > before + noise else "worse" if after < before - noise else "unknown"

    def _by_clarity(self) -> Judgement:
        if self.may_lack_classes:
            return "worse"
        if (separation := self.separation) is None or (margin := self.margin) is None:
            return "unknown"
        if separation.after < separation.before - _SEPARATION_NOISE:
            return "worse" if separation.before > _MIN_SEPARATION else "unknown"
        if separation.before < _MIN_SEPARATION and separation.after > _CLEAR_SEPARATION:
            return "better"
        if margin.before > max(_CLEAR_MARGIN, margin.after * _MARGIN_NOISE):
            return "worse"
        is_clearer = margin.after > margin.before * _MARGIN_NOISE and separation.after > _MIN_SEPARATION
        return "better" if is_clearer else "unknown"

    def __str__(self) -> str:
        """`21% of predictions change and accuracy goes from 61.0% to 98.0%`."""
        parts = []
        if self.changed is not None:
            parts.append(f"{_percent(self.changed)} of predictions change")
        elif self.output_change is not None and math.isfinite(self.output_change):
            parts.append(f"the outputs change by {_percent(self.output_change)} of their spread")
        for name, pair, style in (
            ("accuracy", self.accuracy, ".1%"),
            ("the squared error", self.error, ".4g"),
            ("the metric", self.metric, ".4g"),
        ):
            if pair is not None:
                parts.append(f"{name} goes from {pair.before:{style}} to {pair.after:{style}}")
        *others, last = parts or ["the outputs change"]
        return f"{', '.join(others)} and {last}" if others else last


def compare(before: Sequence[Answers], after: Sequence[Answers], classes: int = 0) -> Comparison:
    """Compare the batches that both have.

    Args:
        classes: How many class folders the labels come from, if they do.
    """
    pairs = list(zip(before, after, strict=False))
    samples = sum(old.samples for old, _ in pairs)
    # A detector's outputs have a shape of their own in each run.
    if not pairs or any(old.values.shape != new.values.shape for old, new in pairs):
        return Comparison(samples=samples)
    with np.errstate(all="ignore"):
        old, new = (np.concatenate([pair[side].values.ravel() for pair in pairs]) for side in (0, 1))
        change = float(np.sqrt(np.mean(np.square(old - new), dtype=float)) / new.std(dtype=float))
        change = 0.0 if np.array_equal(old, new) else math.inf if math.isnan(change) else change
        result = Comparison(samples=samples, output_change=change)
        width, *other_widths = {each.values.shape[2] for each, _ in pairs}
        if other_widths:
            return result
        old, new, parts = old.reshape(-1, width), new.reshape(-1, width), [each for each, _ in pairs]
        labels = _joined_labels(parts, width, classes)
        positions = np.concatenate([np.full(len(each.values), each.values.shape[1]) for each in parts])
        sample_of_row = np.repeat(np.arange(len(positions)), positions)
        if labels is None:
            return _without_labels(result, old, new)
        if labels.ndim == 2 and not np.isin(labels, (0, 1)).all():
            return _with_targets(result, old, new, labels, sample_of_row)
        return _with_classes(result, old, new, labels, sample_of_row)


def _without_labels(result: Comparison, old: Array, new: Array) -> Comparison:
    """Add what the outputs show if they seem to be class scores. They have a row for each position."""
    is_dense = len(old) != result.samples
    if old.shape[1] == 1:
        return replace(result, may_lack_classes=not is_dense and _may_lack_classes(old, new))
    if is_dense and not _separation(new) > _MIN_SEPARATION:
        return result
    if len(np.unique([_predicted(old), _predicted(new)])) == 1:  # Nothing shows that these are classes.
        return result
    return _with_scores(result, old, new)


def _with_scores(result: Comparison, old: Array, new: Array) -> Comparison:
    """Add how many predicted classes change, and how clear the classes are."""
    changed = float((_predicted(old) != _predicted(new)).mean())
    result = replace(result, changed=changed, may_lack_classes=_may_lack_classes(old, new))
    separation, margin = Pair(_separation(old), _separation(new)), Pair(_margin(old), _margin(new))
    return (
        replace(result, separation=separation, margin=margin)
        if np.isfinite([separation, margin]).all()
        else result
    )


def _with_targets(
    result: Comparison, old: Array, new: Array, targets: Array, sample_of_row: Array
) -> Comparison:
    """Add the squared errors, if the model does better than the targets' mean would."""
    errors = [np.fmin(np.square(each - targets).mean(1), _MAX_ERROR) for each in (old, new)]  # also for NaN
    error = Pair(*(float(each.mean(dtype=float)) for each in errors))
    if min(error) >= targets.var():
        return result
    return replace(result, error=error, gain=_standard_errors(errors[0] - errors[1], sample_of_row))


def _with_classes(
    result: Comparison, old: Array, new: Array, labels: Array, sample_of_row: Array
) -> Comparison:
    """Add the accuracy, for labels that give each row a class, or each channel a yes or a no."""
    width = old.shape[1]
    if labels.ndim == 2:
        threshold = 0.5 if all(np.nanmin(each) >= 0 and np.nanmax(each) <= 1 for each in (old, new)) else 0
        guesses = [np.where(np.isnan(each), -1, each > threshold) for each in (old, new)]
        result, chance = replace(result, changed=float((guesses[0] != guesses[1]).mean())), 0.5
    else:
        guesses, labels = [_predicted(each)[:, None] for each in (old, new)], labels[:, None]
        result, chance = _with_scores(result, old, new), 1 / width
    counted = (labels >= 0).all(1)
    right = [(each == labels).mean(1)[counted] for each in guesses]
    accuracy = Pair(*(float(each.mean()) for each in right))
    noise = math.sqrt(chance * (1 - chance) / result.samples)
    if max(accuracy) > chance + _STANDARD_ERRORS * noise + 1 / result.samples:
        gain = _standard_errors(right[1] - right[0], sample_of_row[counted])
        return replace(result, accuracy=accuracy, gain=gain)
    # Labels that neither span the classes nor beat chance are probably of some other task.
    return replace(result, accuracy=accuracy) if labels.max() >= width - 1 else result


def _joined_labels(parts: list[Answers], width: int, classes: int) -> Array | None:
    """Give a class for each row, negative where it does not count, or else a target for each value."""
    arrays = [each.labels for each in parts if each.labels is not None]
    if (
        len(arrays) < len(parts)
        or classes not in (0, max(width, 2))
        or len({each.ndim for each in arrays}) > 1
    ):
        return None
    labels = np.concatenate([each.reshape(-1, *each.shape[2:]) for each in arrays]).astype(np.float64)
    if not np.isfinite(labels).all():
        return None
    if labels.ndim == 2:
        is_one_hot = (
            width > 1 and labels.min() >= 0 and (labels.sum(1) == 1).all() and (labels.max(1) == 1).all()
        )
        return labels.argmax(1) if is_one_hot else labels
    if width < _IGNORED and len(labels) > sum(each.samples for each in parts):
        labels[labels == _IGNORED] = -1
    return labels if width > 1 and 0 <= labels.max() < width and (labels % 1 == 0).all() else None


def _standard_errors(gains: Array, sample_of_row: Array) -> float:
    """Measure the sum of paired gains against chance, as McNemar's test does. A sample counts once."""
    sums = np.bincount(sample_of_row, gains)
    return float(sums.sum() / np.linalg.norm(sums)) if sums.any() else 0.0


def _predicted(scores: Array) -> Array:
    return np.where(np.isfinite(scores).all(1), scores.argmax(1), -1)


def _separation(scores: Array) -> float:
    """Measure the share of the scores' variance that the predicted class explains, as an adjusted R²."""
    scores = scores - scores.mean(1, keepdims=True, dtype=float)
    _, predicted, sizes = np.unique(scores.argmax(1), return_inverse=True, return_counts=True)
    if len(scores) - len(sizes) < _MIN_DEGREES_OF_FREEDOM:
        return math.nan
    centres = np.zeros((len(sizes), scores.shape[1]))
    np.add.at(centres, predicted, scores / sizes[predicted, None])
    within = np.square(scores - centres[predicted]).sum() / (len(scores) - len(sizes))
    total = scores.var(0, ddof=1).sum()
    return float(1 - within / total) if total else 0


def _margin(scores: Array) -> float:
    """Measure the mean gap between the two best scores, as a share of the scores' size."""
    scores = scores - scores.mean(1, keepdims=True, dtype=float)
    return float(np.ptp(np.partition(scores, -2)[:, -2:], 1).mean() / scores.std())


def _may_lack_classes(old: Array, new: Array) -> bool:
    """Tell whether `old` is sure of a few classes, and `new` uses more of them without being clearer."""
    is_bounded = all(each.min() >= 0 and each.max() <= 1 for each in (old, new))
    if old.shape[1] == 1:  # One score decides between two classes.
        old, new = (np.hstack([1 - each if is_bounded else 0 * each, each]) for each in (old, new))
    odds = old if is_bounded else np.exp(old - old.max(1, keepdims=True))
    is_sure = (odds.max(1) / odds.sum(1)).mean() > _SURE
    is_spread = _classes_in_use(new) > _SPREAD_NOISE * _classes_in_use(old)
    return bool(is_sure and is_spread and _margin(new) <= _MARGIN_NOISE * _margin(old))


def _classes_in_use(scores: Array) -> float:
    """Count the predicted classes as a perplexity, to which a rare one adds little."""
    shares = np.unique(scores.argmax(1), return_counts=True)[1] / len(scores)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def _with_labels(output: Array, labels: Array | None) -> tuple[Array, Array] | None:
    """Arrange both as `Answers` has them, if their shapes fit."""
    if labels is None or labels.dtype.kind not in "biuf" or labels.shape[:1] != output.shape[:1]:
        return None
    if labels.squeeze().shape == output.squeeze().shape:
        return _as_rows(output, 1), _as_rows(labels.reshape(output.shape), 1)
    for axis in (1, -1) if output.ndim > 1 else ():
        if labels.squeeze().shape == output.take(0, axis).squeeze().shape:
            return _as_rows(output, axis), labels.reshape(len(labels), -1)
    return None


def _as_rows(output: Array, channel_axis: int) -> Array:
    if output.ndim == 1:
        return output[:, None, None]
    return np.moveaxis(output, channel_axis, -1).reshape(len(output), -1, output.shape[channel_axis])


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:,.0%}"

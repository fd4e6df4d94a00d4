"""Finds the scaling of the data that would fit a model's first BatchNorm."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sbnconv._caller import option
from sbnconv._inputs import ImageFormat
from sbnconv._runtime.drift import Array, LayerFit
from sbnconv._source import USUAL_NORMALIZATIONS, Normalization
from sbnconv._statistics import Workload

_MAX_SAMPLES = 256
# Resampling overshoots, and half precision rounds.
_PIXEL_SLACK = 0.05
_MIN_PIXEL_RANGE = 0.25


class Rescaling(NamedTuple):
    """Another scaling of the data.

    Attributes:
        cause, fix: Sentences for a finding.
        is_telling: It is usual, or too large to be what pruning or averaging leaves.
        normalization: The `--normalize` that makes it, if the data is pixels.
    """

    cause: str
    fix: str
    is_telling: bool = True
    normalization: Normalization | None = None


def fitting_rescaling(work: Workload) -> tuple[Rescaling, Workload] | None:
    """Find a usual scaling that fits far better, or else any factor, and the data scaled so."""
    size = min(work.batch_size(), _MAX_SAMPLES)

    def fit(scaled: Workload) -> LayerFit | None:
        return work.runner.first_layer_fit(next(scaled.batches(size)).batch)

    x = next(iter(work.samples.first(size).values()))
    if x.dtype.kind != "f" or x.ndim < 2 or (before := fit(work)) is None or not before.is_trained:
        return None
    image = work.samples.image
    pixels = image.normalization if image and not image.processor else None
    # A usual scaling that fits is likelier than any other that fits a little better.
    for choices in (_usual_rescalings(work, x, pixels), _other_rescalings(work, x, pixels, before)):
        misfits = [(after.misfit, each) for each in choices if (after := fit(each[1]))]
        misfit, best = min(misfits, key=lambda pair: pair[0], default=(np.inf, None))
        if misfit < before.misfit / 3:
            return best
    return None


def _usual_rescalings(
    work: Workload, x: Array, pixels: Normalization | None
) -> Iterator[tuple[Rescaling, Workload]]:
    current = pixels or _apparent_normalization(x)
    for wanted in (each for each in USUAL_NORMALIZATIONS if current not in (None, each)):
        cause = f"It {'is' if pixels else 'looks'} normalised as {current}, and {wanted} would fit."
        if pixels:
            flag = option(f" (--normalize={wanted})", "")
            fix = f"Normalise the images as {wanted}{flag}, here and wherever the model is used."
            scaled = replace(work, samples=work.samples.with_normalization(wanted))
            yield Rescaling(cause, fix, normalization=wanted), scaled
        elif current:
            (black, white), (new_black, new_white) = _extremes(current, x), _extremes(wanted, x)
            scale = (new_white - new_black) / (white - black)
            shift = new_black - black * scale
            fix = f"Normalise the inputs as {wanted}: {_formula(scale, shift)}."
            yield Rescaling(cause, fix), _affine(work, scale, shift)


def _other_rescalings(
    work: Workload, x: Array, pixels: Normalization | None, fit: LayerFit
) -> Iterator[tuple[Rescaling, Workload]]:
    if not pixels:
        mean, std = (each((0, *range(2, x.ndim)), np.float64, keepdims=True) for each in (x.mean, x.std))
        std[std == 0] = 1
        cause = "It would fit if each feature or channel were standardised to mean 0 and variance 1."
        yield Rescaling(cause, "Standardise the inputs."), _affine(work, 1 / std, -mean / std)
    # The first layer's input is usually linear in the model's, so a wrong unit shows in its variance.
    factor = float(f"{np.exp(-np.median(fit.log_variance_ratios) / 2):.3g}")
    formula, is_large = _formula(factor, 0), not 1 / 3 < factor < 3
    rescaling = Rescaling(f"As {formula} it would fit.", f"Scale the inputs as {formula}.", is_large)
    yield rescaling, _affine(work, factor, 0)


def _apparent_normalization(x: Array) -> Normalization | None:
    """Of the usual ones that could have given these images, find the one whose range they fill best."""
    ranges = {}
    for usual in USUAL_NORMALIZATIONS if x.ndim == 4 and x.shape[1] in (1, 3) else ():
        black, white = _extremes(usual, x)
        low, high = (((each((0, 2, 3), keepdims=True) - black) / (white - black)) for each in (x.min, x.max))
        if low.min() >= -_PIXEL_SLACK and high.max() <= 1 + _PIXEL_SLACK:
            ranges[usual] = high.max() - low.min()
    best = max(ranges, key=ranges.__getitem__, default=None)
    return best if best and ranges[best] >= _MIN_PIXEL_RANGE else None


def _extremes(normalization: Normalization, images: Array) -> tuple[Array, Array]:
    """Give what black and white become, in each channel."""
    image = ImageFormat(images.shape[1], None, normalization)
    black, white = (image.normalize(np.full((1, image.channels, 1, 1), level)) for level in (0, 255))
    return black, white


def _affine(work: Workload, scale: Array | float, shift: Array | float) -> Workload:
    return replace(work, rescale=np.errstate(over="ignore")(lambda x: np.asarray(x * scale + shift, x.dtype)))


def _formula(scale: Array | float, shift: Array | float) -> str:
    """`x * 2 - 1`, or for each channel `x * [4.37, 4.46] + [-2.12, -2.04]`."""
    if np.ptp(scale) or np.ptp(shift):
        scales, shifts = (", ".join(f"{number:.3g}" for number in np.ravel(side)) for side in (scale, shift))
        return f"x * [{scales}] + [{shifts}], by channel"
    scale, shift = float(np.ravel(scale)[0]), float(np.ravel(shift)[0])
    times = f" * {scale:.3g}" if scale > 0.5 else f" / {1 / scale:.3g}"
    plus = f" {'-' if shift < 0 else '+'} {abs(shift):.3g}" if abs(shift) > 1e-6 else ""
    return f"x{'' if times == ' * 1' else times}{plus}"

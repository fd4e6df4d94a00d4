"""Finds how a model takes the user's data: its layout, its type, an image's size, and how batches may be cut.

Each of these is settled by a trial run, except the scaling of pixels, for which the statistics only propose.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs.images import MODES, ImageFormat, ImageLayout, layout_of, open_image
from sbnconv._inputs.samples import LABELS, Samples, length_of
from sbnconv._inputs.signature import Known, Shape, agree, repeat_to
from sbnconv._inputs.synthetic import check_size
from sbnconv._runtime import Batch, Outputs, Runner, rows_of
from sbnconv._source import IMAGENET, USUAL_NORMALIZATIONS, InputSpec, Normalization
from sbnconv._text import listing

_WITH_CHANNELS: tuple[ImageLayout, ...] = ("NCHW", "NHWC")
_TRIAL_ROWS = 3
_ROWS_SEARCHED = 256
# A data set that runs in no smaller batches is tried whole, up to this size.
_MAX_NUMBERS_AT_ONCE = 1 << 24
_HEADERS_READ = 32
# Photographs from one camera have one size too, which no model was trained at.
_MAX_OWN_SIZE = (512, 512)
_SAMPLES_FOR_SCALING = 16
# How much better than a library's default another scaling must fit, to be proposed in its place.
_BENEFIT_OF_THE_DOUBT = 0.5


def arrange(samples: Samples, known: Known) -> Samples:
    """Return the first way to read `samples` on which the model runs, or raise `CannotRun`.

    Pixels whose scaling is not known get a usual one, for `propose_normalization` to replace.
    """
    name = next(iter(samples.store.batches[0]))
    runner, spec = known.runner, known.specs.get(name)
    scaling = known.scaling if known.scaling.is_scaled else ImageFormat(0, None, IMAGENET)
    if samples.dtypes.get(name, samples.float_dtype).kind != "f":
        scaling = ImageFormat(0)
    ways_for = _ways_for_files if samples.store.holds_files else _ways_for_arrays
    ways = list(ways_for(samples, spec, known, scaling))
    failure = None
    for way in _with_each_batching(ways, spec):
        batch = _trial_batch(way)
        try:
            outputs = runner.trial(batch)
        except CannotRun as error:
            shapes = listing((str(InputSpec(x.shape, dtype=x.dtype.name)) for x in batch.values()), 8)
            failure = failure or CannotRun(f"the model does not run on the data ({shapes}): {error}.")
            continue
        is_regrouped = way.store.is_batched and way.is_divisible and not way.rows
        return way.in_whole_batches() if is_regrouped and not _is_rowwise(batch, outputs, runner) else way
    assert failure is not None
    raise failure


def _with_each_batching(ways: list[Samples], spec: InputSpec | None) -> Iterator[Samples]:
    """Try batches of any size, then the user's own, and then the one size that `spec` gives."""
    store, batched = ways[0].store, [way for way in ways if not way.is_unbatched]
    if length_of(store.batches[0]):
        yield from ways
    numbers = math.prod(next(iter(store.batches[0].values())).shape)
    if store.is_batched or (numbers <= _MAX_NUMBERS_AT_ONCE and not store.holds_files):
        yield from (way.in_whole_batches() for way in batched)
    rows = spec.shape[0] if spec and spec.shape and isinstance(spec.shape[0], int) else 1
    yield from (replace(way, rows=rows) for way in batched)


def _ways_for_arrays(
    samples: Samples, spec: InputSpec | None, known: Known, scaling: ImageFormat
) -> Iterator[Samples]:
    """Try each layout and type. The array's own come first, unless another has the shape in `spec`."""
    name, first = next(iter(samples.store.batches[0].items()))
    weights = known.first_weights
    channels = weights.shape[0] if weights and len(weights.shape) == 3 else None
    source = layout_of(first.shape, channels)
    if first.dtype == np.uint8 and len(first.shape) > 2 and scaling.is_scaled:
        own = 1 if source == "NHW" else first.shape[source.index("C")]
        samples = replace(samples, image=replace(scaling, channels=own))
    targets = [source, *(each for each in _WITH_CHANNELS if each != source and len(first.shape) in (3, 4))]
    ways = [replace(samples, layouts=(source, target)) for target in targets]
    if spec is not None and len(spec.shape) < len(first.shape):
        ways += [replace(way, rows=1, is_unbatched=True) for way in ways]
    if spec is not None:
        ways.sort(key=lambda way: not _has_shape(way, spec))
    for way in ways:
        yield way
        if first.dtype.kind in "biu" and way.image is None and name not in way.dtypes:
            # Counts for a model that takes floats, or indices in a type that torch refuses.
            dtype = np.dtype(np.int64) if weights and weights.takes_indices else way.float_dtype
            yield replace(way, dtypes={name: dtype, **way.dtypes})


def _has_shape(samples: Samples, spec: InputSpec) -> bool:
    shape = next(iter(samples.first().values())).shape
    return agree(shape, spec.shape) if samples.is_unbatched else agree(shape[1:], spec.shape[1:])


def _ways_for_files(
    samples: Samples, spec: InputSpec | None, known: Known, scaling: ImageFormat
) -> Iterator[Samples]:
    """Try each layout and size that `spec` leaves possible, the likeliest first."""
    paths = samples.store.read(samples.numbers[:_HEADERS_READ])[known.required[0]]
    own_size, own_channels = _common_format(paths)
    default = known.config.shape[-2:] if known.config.shape else _MAX_OWN_SIZE
    is_prepared = own_size and math.prod(own_size) <= math.prod(default) and not known.saved_shape
    preferred = (1, own_channels, *own_size) if own_size and is_prepared else None
    given, spec = spec, spec or known.proposed_spec()
    if given is None and (spec is None or len(spec.shape) != 4):  # It may flatten them.
        spec = InputSpec((1, own_channels, "height", "width"))
    assert spec is not None
    readings = list(_image_readings(spec, may_lack_batch=not known.is_declared))
    if not readings:
        raise SbnconvError(
            f"the data is images, but the model takes {InputSpec(spec.shape)}, which is no image with 1, 3 "
            f"or 4 channels. Give {option('--data a .npy file', 'tensors')}."
        )
    if given is None:  # A model may move the channels itself.
        readings.append((readings[0][0], "NHWC", False))
    for as_nchw, layout, is_unbatched in readings:
        for sizes in known.likely_sizes([as_nchw], preferred):
            _, channels, height, width = shape = as_nchw.shape_at(sizes)
            check_size(shape)
            channels = channels if channels in MODES else own_channels  # The model will say what it lacks.
            # The processor's own resizing gives way only to a size that the user chose.
            is_chosen = given is not None and not as_nchw.dynamic_axes.keys() & {2, 3}
            resizes = scaling.processor is not None and not (is_chosen and (height, width) != default)
            image = replace(scaling, channels=channels, size=None if resizes else (height, width))
            way = replace(samples, image=image, layouts=("NCHW", layout))
            yield replace(way, rows=1, is_unbatched=True) if is_unbatched else way
            if resizes:
                break


def _image_readings(
    spec: InputSpec, *, may_lack_batch: bool
) -> Iterator[tuple[InputSpec, ImageLayout, bool]]:
    """Read a shape as images in each way: give it as NCHW, its layout, and whether it has no batch."""
    shape = spec.shape
    options: list[tuple[tuple[int | str, ...], bool]] = [(shape, False)]
    if len(shape) in (2, 3):
        # People leave the batch out of `--input`, and a few models really take none.
        options = [*([((1, *shape), False)] if may_lack_batch else []), ((1, *shape), True), *options]
    for full, is_unbatched in options:
        layout = layout_of(full, None)
        sizes = {"C": 1, **dict(zip(layout, full, strict=False))}
        if len(full) == len(layout) and (isinstance(sizes["C"], str) or sizes["C"] in MODES):
            yield InputSpec((1, sizes["C"], sizes["H"], sizes["W"])), layout, is_unbatched


def _common_format(paths: Iterable[Path]) -> tuple[Shape | None, int]:
    """Find the height and width of these images if they agree, and the channels that hold them all."""
    sizes, bands = set(), set()
    for path in paths:
        with suppress(Exception), open_image(path) as image:  # Reading it in earnest will say why not.
            sizes.add(image.size[::-1])
            bands.add(image.mode[0])
    return sizes.pop() if len(sizes) == 1 else None, 1 if bands <= set("1LI") else 3


def _trial_batch(samples: Samples) -> Batch:
    """Take a few rows. They are the shortest, as a model may rely on some length filling the batch."""
    if samples.rows and not samples.is_unbatched:
        first = samples.first().items()
        return {name: repeat_to(x, (samples.rows, *x.shape[1:])) if x.ndim else x for name, x in first}
    store, group = samples.store, samples.groups()[0][:_ROWS_SEARCHED]
    for name, x in store.batches[store.batch_of(group)[0]].items():
        may_be_lengths = name != LABELS and len(x.shape) == 1 and x.dtype.kind in "iu"
        if may_be_lengths and samples.is_divisible and not samples.rows:
            shortest = group[np.argsort(store.read(group, [name])[name], kind="stable")[:_TRIAL_ROWS]]
            for each in samples.read(np.sort(shortest)):
                return each.batch
    return samples.subset(_TRIAL_ROWS * _ROWS_SEARCHED).first(_TRIAL_ROWS)


def _is_rowwise(batch: Batch, outputs: Outputs, runner: Runner) -> bool:
    """Tell whether the rows are independent samples: without the first, the others get the same outputs."""
    rows = rows_of(batch)
    try:
        fewer = runner.trial({name: x[1:] if x.ndim else x for name, x in batch.items()}) if rows > 1 else {}
    except CannotRun:
        return False
    pairs = [
        (whole[1:].astype(float), part.astype(float))
        for name, whole in outputs.items()
        if (part := fewer.get(name)) is not None and whole.dtype.kind == "f" and whole.shape[:1] == (rows,)
    ]
    for whole, part in pairs:
        tolerance = 0.02 * np.abs(whole[np.isfinite(whole)]).max(initial=0)
        if whole.shape != part.shape or not np.allclose(whole, part, 0, tolerance, equal_nan=True):
            return False
    return bool(pairs)


def propose_normalization(samples: Samples, known: Known) -> tuple[Normalization, str]:
    """Choose the likeliest scaling of pixels, and say what speaks for it."""
    runner, default = known.runner, known.config.normalization
    misfits = {}
    for choice in dict.fromkeys(filter(None, (default, *USUAL_NORMALIZATIONS))):
        scaled = samples.with_normalization(choice).subset(_SAMPLES_FOR_SCALING)
        fits = map(runner.first_layer_fit, scaled.batches(_SAMPLES_FOR_SCALING))
        if not (each := [fit.misfit for fit in fits if fit is not None and fit.is_trained]):
            break
        misfits[choice] = sum(each) / len(each) - _BENEFIT_OF_THE_DOUBT * (choice == default)
    best = min(misfits, key=misfits.__getitem__, default=default or IMAGENET)
    if best == default:
        return best, "its library's default"
    return best, "the best fit to the first BatchNorm's statistics" if misfits else "the commonest scaling"

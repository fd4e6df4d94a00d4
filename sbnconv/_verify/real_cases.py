"""Cases from the caller's own example and from real data."""

import logging
from collections.abc import Iterator
from functools import partial

from sbnconv._data import BATCH, Arrays, Examples, Sizes, batch_size_of, repeat_to
from sbnconv._errors import SbnconvError
from sbnconv._verify.case import CALLERS_EXAMPLE, Case
from sbnconv._verify.runner import Runner

_logger = logging.getLogger(__name__)

_MOST_ROWS = 8
_NUMBERS_PER_BATCH = 2**20


def example_case(original: Runner, examples: Examples) -> Case:
    return _case(original, examples, examples.arrays, CALLERS_EXAMPLE, 0)


def data_cases(original: Runner, examples: Examples, least_batch_size: int) -> Iterator[Case]:
    """The data in order, in batches that the model takes. Each is run only when it is asked for."""
    done, misfit = 0, None
    for batch in examples.data:
        for inputs, samples in _regrouped(batch, examples, least_batch_size):
            if _fits(inputs, examples):
                last = done + samples
                where = f"sample {last}" if samples == 1 else f"samples {done + 1} to {last}"
                yield _case(original, examples, inputs, f"{where} of the data", samples)
                done = last
            else:
                misfit = [array.shape for array in inputs]
                _logger.info("A batch of the data is left out, as it has the shapes %s", misfit)
    if misfit and not done:
        taken = [array.shape for array in examples.arrays]
        raise SbnconvError(f"the data has the shapes {misfit}, but the model is exported for {taken}.")


def _regrouped(batch: Arrays, examples: Examples, least: int) -> Iterator[tuple[Arrays, int]]:
    """Parts of `batch`, each with its number of samples. One that is too short repeats them."""
    rows = batch_size_of(batch, {})
    if BATCH in examples.sizes:
        by_row = examples.batched
        numbers = max(sum(array.size for array in batch), 1)
        most = max(min(_MOST_ROWS, _NUMBERS_PER_BATCH * rows // numbers), least)
    else:
        least = most = examples.batch_size
        by_row = [
            array.shape[:1] == (rows,) and example.shape[:1] == (most,)
            for array, example in zip(batch, examples.arrays, strict=True)
        ]
    if not any(by_row):
        yield batch, 1
        return
    rows = len(batch[by_row.index(True)])
    for start in range(0, rows, most):
        samples = min(most, rows - start)
        part = [
            repeat_to(array[start : start + most], (max(samples, least), *array.shape[1:])) if cut else array
            for array, cut in zip(batch, by_row, strict=True)
        ]
        yield part, samples


def _fits(inputs: Arrays, examples: Examples) -> bool:
    if [array.ndim for array in inputs] != [array.ndim for array in examples.arrays]:
        return False
    return [array.shape for array in inputs] == examples.shapes_at(examples.sizes_of(inputs))


def _case(original: Runner, examples: Examples, inputs: Arrays, origin: str, samples: int) -> Case:
    [expected] = original.run([inputs])
    # Lengths and indices would not fit a sequence that was cut or repeated.
    can_resize = all(array.dtype.kind == "f" and array.ndim > 1 for array in inputs)
    at = partial(_resized, original, Examples(inputs, examples.axes), origin) if can_resize else None
    return Case(inputs, expected, examples.sizes_of(inputs), origin, samples, at)


def _resized(original: Runner, source: Examples, origin: str, sizes: Sizes) -> Case:
    inputs = source.at(sizes)
    [expected] = original.run([inputs])
    return Case(inputs, expected, source.sizes_of(inputs), f"{origin}, repeated or cut to size")

"""Plain numpy functions as runners, so that the check is tested apart from any exporter."""

import numpy as np

from sbnconv._data import BATCH, Examples, placeholder
from sbnconv._errors import CannotRun
from sbnconv._verify import OutputCheck, make_cases


class Function:
    """`function` takes the inputs and returns an array or a tuple. `calls` records the inputs."""

    def __init__(self, function, tables=()):
        self.function, self.tables, self.calls, self.output_names = function, tables, [], []

    def run(self, batches, perturbation=None):
        return [self._run(inputs) for inputs in batches]

    def _run(self, inputs):
        try:
            with np.errstate(all="ignore"):
                result = self.function(*inputs)
        except (ValueError, IndexError, AssertionError) as error:
            raise CannotRun(str(error)) from error
        self.calls.append(inputs)
        outputs = [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]
        self.output_names = [f"out{index}" for index in range(len(outputs))]
        return outputs

    def first_layer_fit(self, inputs):
        return None

    def table_sizes(self):
        return list(self.tables)


def image(dtype="f4", axes=None, shape=(1, 3, 16, 16), **fields):
    return Examples([placeholder(shape, dtype)], [{0: BATCH} if axes is None else axes], **fields)


def verdict(original, other, examples=None, **options):
    runner = Function(original)
    check = OutputCheck(runner, make_cases(runner, examples or image()), **options)
    return check.flaw_in_original() or check.check(Function(other))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))

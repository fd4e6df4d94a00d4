"""Plain numpy functions as runners, so that the check is tested apart from any exporter."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from sbnconv._errors import CannotRun
from sbnconv._inputs import open_inputs
from sbnconv._runtime import Parameter
from sbnconv._source import Source
from sbnconv._verify import OutputCheck, make_cases

IMAGE = "Nx3x16x16"


class Function:
    """`function` takes the inputs and returns an array or a tuple. `calls` counts its runs."""

    float_dtype = np.dtype("f4")
    example = None

    def __init__(self, function, names=("x",), tables=()):
        self.function, self.tables, self.calls = function, tables, 0
        self.parameters = [Parameter(name) for name in names]

    def run(self, batch):
        self.calls += 1
        try:
            with np.errstate(all="ignore"):
                result = self.function(*batch.values())
        except (ValueError, IndexError, AssertionError) as error:
            raise CannotRun(str(error)) from error
        outputs = result if isinstance(result, tuple) else [result]
        return {f"out{index}": np.asarray(each) for index, each in enumerate(outputs)}

    trial = run

    def perturbed(self, perturbation):
        return nullcontext(self)

    def first_layer_fit(self, batch):
        return None

    def first_weights(self):
        return None

    def table_sizes(self):
        return list(self.tables)


def inputs_of(*shapes, names=("x",), data=None, example=None):
    """Inputs as `--input` and `--data` give them, or with a caller's example."""
    inputs = open_inputs(Source.of(None, inputs=shapes, data=data), Function(lambda *x: x, names))
    if example is None:
        return inputs
    signature = replace(inputs.signature, origin="declared")
    return replace(inputs, signature=signature, example={"x": example}, example_is_real=True)


def verdict(original, other, inputs=IMAGE, **options):
    runner = Function(original)
    cases = make_cases(runner, inputs_of(inputs) if isinstance(inputs, str) else inputs)
    return OutputCheck(runner, cases, **options).check(Function(other))


def codes(result):
    return [note.code for note in result.notes]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))

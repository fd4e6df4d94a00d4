"""Chooses the example inputs that a torch model is traced with."""

from dataclasses import replace

import torch

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs import Call, InputSpec
from sbnconv._progress import task
from sbnconv._run import Arguments, TorchRunner, example_tensors, guessed_inputs, parameter_names
from sbnconv._text import listing


def runner_for_call(module: torch.nn.Module, call: Call) -> TorchRunner:
    arguments = Arguments.of(module, call)
    if not arguments.names:
        raise SbnconvError("the example inputs hold no tensor. Pass a tensor, or a tuple or dict of them.")
    if all(array.size == 0 for array in arguments.arrays):
        raise SbnconvError(
            "the example inputs are empty, so nothing could be verified. Pass one sample or more."
        )
    return TorchRunner(module, arguments)


def runner_for_specs(module: torch.nn.Module, specs: tuple[InputSpec, ...]) -> TorchRunner:
    args, kwargs = example_tensors(module, specs)
    parameters = parameter_names(module)
    if args or kwargs.keys() & set(parameters) or len(kwargs) > len(parameters):
        return runner_for_call(module, (args, kwargs))
    # None of the names is the model's, so they are what the user wants the graph's inputs to be called.
    original = runner_for_call(module, (tuple(kwargs.values()), {}))
    return TorchRunner(module, replace(original.arguments, names=list(kwargs)))


def guess_input(module: torch.nn.Module) -> InputSpec:
    """The first likely input that the model runs on."""
    failure = ""
    with task("Guessing the input"):
        for single in guessed_inputs(module):
            # A BatchNorm without running statistics may need two samples.
            for spec in (single, replace(single, shape=(2, *single.shape[1:]))):
                original = runner_for_specs(module, (spec,))
                try:
                    original.run([original.arguments.arrays])
                except CannotRun as error:
                    failure = failure or f" With {spec} it gives {error}."
                else:
                    return spec
    raise SbnconvError(
        f"the model's input could not be guessed.{failure} Pass --input for each input, "
        "as in --input 1x3x224x224."
    )


def does_not_run(arguments: Arguments, cause: str) -> SbnconvError:
    inputs = (
        str(InputSpec(array.shape, name, array.dtype.name))
        for name, array in zip(arguments.names, arguments.arrays, strict=True)
    )
    return SbnconvError(
        f"the model does not run on {listing(inputs, 8)}: {cause}. Give the inputs that it takes, "
        f"{option('with --input', 'as example_inputs')}."
    )

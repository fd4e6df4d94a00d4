"""Records of what a call runs."""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))

    def sent(self):
        """The type and length of what each collective was given."""
        inputs = [args[0][0] if "reduce" in op.name() else args[1] for op, args in self.collectives()]
        return [(tensor.dtype, tensor.numel()) for tensor in inputs]

    def collectives(self):
        return [(op, args) for op, args in self.calls if op.namespace == "c10d"]

    def work(self):
        """The calls that would each be a launch on a GPU."""
        return [
            op
            for op, _ in self.calls
            if op.namespace == "aten" and not op.is_view and "empty" not in op.name()
        ]

    def host_reads(self):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return [op for op, _ in self.calls if tags & set(op.tags)]


def intercepted_launches(intercept):
    """Within it, `intercept(launch, run, programs, *args)` replaces each `run(programs, *args)`."""
    from sbnconv._sync.cuda.launcher import Launch

    run = property(
        lambda launch: functools.partial(intercept, launch, vars(launch)["run"]),
        lambda launch, function: vars(launch).update(run=function),
    )
    return mock.patch.object(Launch, "run", run, create=True)


@contextlib.contextmanager
def counted_launches():
    """Yields the names of the kernels launched, and the torch operators that ran between them."""
    names, operators = [], Operators()

    def count(launch, run, *args):
        names.append(launch._kernel.fn.__name__)
        before = len(operators.calls)
        run(*args)
        del operators.calls[before:]  # the interpreter's own copying

    with intercepted_launches(count), operators:
        yield names, operators

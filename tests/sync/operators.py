"""Records of what a call runs."""

import contextlib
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
        return [(args[1].dtype, args[1].numel()) for op, args in self.calls if op.namespace == "c10d"]

    def host_reads(self):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return [op for op, _ in self.calls if tags & set(op.tags)]


@contextlib.contextmanager
def counted_launches():
    """Yields the names of the kernels launched, and the torch operators that ran between them."""
    from sbnconv._sync.cuda import kernels

    kernel_type = type(kernels.welford)  # compiled or interpreted
    names, operators, bind = [], Operators(), kernel_type.__getitem__

    def counting(kernel, grid):
        def launch(*args):
            names.append(kernel.fn.__name__)
            before = len(operators.calls)
            bind(kernel, grid)(*args)
            del operators.calls[before:]  # the interpreter's own copying

        return launch

    with mock.patch.object(kernel_type, "__getitem__", counting), operators:
        yield names, operators

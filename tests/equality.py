"""Deep comparison of loaded checkpoints: values, types, strides, and which parts are shared."""

import types

import numpy as np
import torch


def assert_same(expected, actual):
    _Comparison().visit(expected, actual, "root")


class _Comparison:
    def __init__(self):
        self.forward, self.backward, self.alive = {}, {}, []

    def first_meeting(self, left, right, path):
        """Whatever is one thing on one side must be one thing on the other."""
        known = left in self.forward
        assert self.forward.setdefault(left, right) == right, f"{path} is no longer shared"
        assert self.backward.setdefault(right, left) == left, f"{path} has become shared"
        return not known

    def visit(self, a, b, path):
        assert type(a) is type(b), f"{path}: {type(a)} became {type(b)}"
        if a is None or isinstance(a, str | bytes | int | float | complex | np.generic | torch.device):
            assert repr(a) == repr(b), path
        elif isinstance(a, type | types.FunctionType | types.BuiltinFunctionType | torch.dtype | frozenset):
            assert a == b, path
        elif isinstance(a, tuple):
            self.sequences(a, b, path)
        elif self.first_meeting(id(a), id(b), path):
            self.alive += [a, b]
            self.contents(a, b, path)

    def sequences(self, a, b, path):
        assert len(a) == len(b), path
        for index, (x, y) in enumerate(zip(a, b, strict=True)):
            self.visit(x, y, f"{path}[{index}]")

    def contents(self, a, b, path):
        if isinstance(a, torch.Tensor):
            self.tensors(a, b, path)
        elif isinstance(a, np.ndarray):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), path
        elif isinstance(a, dict):
            assert list(a) == list(b), path
            for key in a:
                self.visit(a[key], b[key], f"{path}.{key}")
        elif isinstance(a, list):
            self.sequences(a, b, path)
        elif isinstance(a, types.MethodType):
            self.visit((a.__func__, a.__self__), (b.__func__, b.__self__), path)
        elif not hasattr(a, "__dict__"):
            assert a == b, path
        if getattr(a, "__dict__", None) is not None:
            assert vars(a).keys() == vars(b).keys(), path
            for name in vars(a):
                self.visit(vars(a)[name], vars(b)[name], f"{path}.{name}")

    def tensors(self, a, b, path):
        if torch.nn.parameter.is_lazy(a):
            return
        facts = ("dtype", "device", "layout", "requires_grad", "is_nested")
        assert [getattr(a, fact) for fact in facts] == [getattr(b, fact) for fact in facts], path
        if a.is_nested:
            assert all(torch.equal(x, y) for x, y in zip(a.unbind(), b.unbind(), strict=True)), path
        elif a.is_quantized:
            assert torch.equal(a.dequantize(), b.dequantize()), path
        elif a.layout != torch.strided:
            assert torch.equal(a.to_dense(), b.to_dense()), path
        else:
            geometry = [(t.shape, t.stride(), t.storage_offset(), t.is_neg(), t.is_conj()) for t in (a, b)]
            assert geometry[0] == geometry[1], path
            first, second = a.untyped_storage(), b.untyped_storage()
            if not a.is_meta and first.nbytes():
                self.first_meeting(("data", first.data_ptr()), ("data", second.data_ptr()), path)
                assert torch.equal(_bytes(first), _bytes(second)), path


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)

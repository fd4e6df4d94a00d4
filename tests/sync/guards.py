"""Guard regions: NaN round and inside each new tensor, to expose stray stores, stray loads and gaps."""

import contextlib
from unittest import mock

import torch

_MARGIN = 4096


@contextlib.contextmanager
def guarded_allocations():
    """Guards what `torch.empty_like` and `Tensor.new_empty` return, which is all that the kernels write."""
    buffers = []

    def guarding(allocate):
        def allocate_guarded(*args, **kwargs):
            plain = allocate(*args, **kwargs)
            if plain.numel() == 0 or not plain.is_floating_point():
                return plain
            buffers.append(plain.new_full((plain.numel() + 2 * _MARGIN,), torch.nan))
            return plain.set_(buffers[-1].untyped_storage(), _MARGIN, plain.shape, plain.stride())

        return allocate_guarded

    with (
        mock.patch.object(torch, "empty_like", guarding(torch.empty_like)),
        mock.patch.object(torch.Tensor, "new_empty", guarding(torch.Tensor.new_empty)),
    ):
        yield
    for buffer in buffers:
        assert buffer[:_MARGIN].isnan().all(), "a store landed before its tensor"
        assert buffer[-_MARGIN:].isnan().all(), "a store landed after its tensor"


def guarded_copy(tensor):
    """Inside `guarded_allocations`, a copy with guard regions."""
    return torch.empty_like(tensor).copy_(tensor)

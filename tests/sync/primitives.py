"""CPU stand-ins for the BatchNorm primitives that torch has only on CUDA.

They keep the type rules of torch's kernels, the rounding in their backward sums, and the arithmetic of their
merge, which is where an empty rank goes wrong. They are registered under torch's own schemas, so the calls
are parsed as they would be on a GPU.
"""

import contextlib
from unittest import mock

import torch

from sbnconv._sync import portable


def _accumulator(x):
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _require(x, *vectors):
    assert x.numel() > 0
    assert all(vector.dtype == _accumulator(x) and vector.shape == x.shape[1:2] for vector in vectors)
    return [vector.view(-1, *[1] * (x.dim() - 2)) for vector in vectors]


def _axes(x):
    return [0, *range(2, x.dim())]


def _update_stats(x, running_mean, running_var, momentum):
    assert running_mean is running_var is None
    _require(x)
    var, mean = torch.var_mean(x.to(_accumulator(x)), _axes(x), correction=0)
    return mean, var


def _gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    dtype = x.dtype if running_mean is None else running_mean.dtype
    assert counts.dtype == dtype
    assert counts.shape == means.shape[:1]
    assert means.dtype == invstds.dtype == _accumulator(counts)
    mean, m2, seen = torch.zeros_like(means[0]), torch.zeros_like(means[0]), counts.new_zeros(())
    for count, other, invstd in zip(counts, means, invstds, strict=True):
        share = 1 / (seen + count)
        m2 += (invstd**-2 - eps) * count + (mean - other) ** 2 * seen * count * share
        mean = seen * share * mean + count * share * other
        seen = (seen + count).trunc()  # an integer there
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
        running_var.copy_((1 - momentum) * running_var + momentum * m2 / (seen - 1))
    return mean, (m2 / seen + eps).rsqrt()


def _elemt(x, weight, bias, mean, invstd, eps):
    weight, bias, mean, invstd = _require(x, weight, bias, mean, invstd)
    return torch.empty_like(x).copy_(weight * (x - mean) * invstd + bias)


def _sum(terms, x):
    """In NCHW, each term and each sum that one thread passes to another is rounded to the input's type."""
    if not x.is_contiguous() or x.stride(1) == 1:
        return terms.sum(_axes(x))
    lanes = terms.to(x.dtype).to(terms.dtype).transpose(0, 1).flatten(1)
    lanes = torch.nn.functional.pad(lanes, (0, -lanes.shape[1] % 512)).unflatten(1, (-1, 512)).sum(1)
    while lanes.shape[1] > 1:
        kept, passed = lanes.chunk(2, 1)
        lanes = kept + passed.to(x.dtype)
    return lanes[:, 0]


def _backward_reduce(dy, x, mean, invstd, weight, *wanted):
    assert dy.dtype == x.dtype
    assert all(wanted)
    centered = x - _require(x, mean, invstd, weight)[0]
    total, products = _sum(dy.to(mean.dtype), x), _sum(dy * centered, x)
    return total, products, products * invstd, total.clone()


def _backward_elemt(dy, x, mean, invstd, weight, total, products, counts):
    assert dy.dtype == x.dtype
    assert counts.dtype == torch.int32
    assert counts.is_contiguous()
    mean, invstd, weight, total, products = _require(x, mean, invstd, weight, total, products)
    size = counts.sum()
    return torch.empty_like(x).copy_(
        (dy - total / size - (x - mean) * invstd * invstd * products / size) * weight * invstd
    )


@contextlib.contextmanager
def primitives_on_the_cpu():
    # This one has a CPU kernel, but that answers in the input's type.
    with (
        mock.patch.object(torch, "batch_norm_update_stats", _update_stats),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("batch_norm_gather_stats_with_counts", _gather_stats, "CPU")
        library.impl("batch_norm_elemt", _elemt, "CPU")
        library.impl("batch_norm_backward_reduce", _backward_reduce, "CPU")
        library.impl("batch_norm_backward_elemt", _backward_elemt, "CPU")
        yield


def sums_rounded_as_on_cuda():
    """The portable backend's sums come from an operator that is exact on the CPU, but not on a GPU."""
    real = portable._sums_in_one_pass

    def sums(a, b, origin):
        if b.is_cuda or b.element_size() > 2:
            return real(a, b, origin)
        return _backward_reduce(a, b, origin, origin, origin)[:2]

    return mock.patch.object(portable, "_sums_in_one_pass", sums)

"""The backend for CUDA without Triton: the primitives behind `torch.nn.SyncBatchNorm`.

torch's own layer drops empty ranks with a boolean mask, and so waits for the device three times in each
forward pass. This one never does. Like torch's, it rounds the mean to float32 unless the input is float64,
and in NCHW it rounds the terms of the backward sums to the input's type.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import identity, moments
from sbnconv._sync.backend import KernelSignature, Reduction, Saved, State
from sbnconv._sync.layout import accumulator_dtype, cast, values_per_channel
from sbnconv._sync.portable import relu_gradient
from sbnconv._sync.running import Running, store, update
from sbnconv._torch_compat import copies

# The merge divides by the count so far, which must not be 0. With this one an empty rank has no weight.
_ALMOST_NONE = 1e-30


def takes(x: Tensor, world_size: int) -> bool:
    """Whether the dense `x` is an input that torch's own layer would pass to them, with counts in 32 bits."""
    known_layout = x.is_contiguous() or x.dim() in (4, 5)
    return known_layout and 0 < values_per_channel(x) * world_size < 2**31


class _Saved(NamedTuple):
    mean: Tensor
    invstd: Tensor
    counts: Tensor
    weight: Tensor
    bias: Tensor
    tag: Tensor
    unclamped: Tensor | None = None


class Native(NamedTuple):
    signature: KernelSignature

    def statistics(self, x: Tensor, tag: Tensor) -> tuple[Tensor, Saved]:
        # Unlike `batch_norm_stats`, this gives the variance itself. Without buffers it updates nothing.
        mean, var = torch.batch_norm_update_stats(x, None, None, 0.0)
        count = tag.new_full((1,), values_per_channel(x))
        return torch.cat([count, cast(mean, tag.dtype), var * count, tag]).unsqueeze(0), ()

    def normalize(
        self, x: Tensor, z: Tensor | None, packets: Tensor, state: State, reusable: Saved
    ) -> tuple[Tensor, Saved]:
        weight, bias, running, eps = state
        dtype = accumulator_dtype(x.dtype)
        packets, tag = identity.open_packets(packets)
        counts, mean, var = _merge(cast(packets, dtype), running)
        invstd = moments.inverse_std(var, eps)
        # The primitives take parameters of the input's type or the accumulator's, and the latter always.
        weight = torch.ones_like(mean) if weight is None else cast(weight, dtype)
        bias = torch.zeros_like(mean) if bias is None else cast(bias, dtype)
        y = torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps.value)
        if z is not None:
            y.add_(z)
        if self.signature.relu:
            y.relu_()
        saved = (mean, invstd, counts.to(torch.int32), weight, bias, cast(tag, dtype))
        return y, (*saved, var >= eps.value) if eps.clamp else saved

    def backward_reduce(self, dy: Tensor, x: Tensor, y: Tensor | None, saved: Saved) -> Reduction:
        kept, signature = _Saved(*saved), self.signature
        if self.signature.relu:
            if y is None:
                y = torch.batch_norm_elemt(x, kept.weight, kept.bias, kept.mean, kept.invstd, 0.0)
            dy = relu_gradient(dy, y)
        total, products, dweight, dbias = torch.batch_norm_backward_reduce(
            dy, x, kept.mean, kept.invstd, kept.weight, True, True, True
        )
        return Reduction(
            cast(torch.cat([total, products, kept.tag]), torch.float64),
            cast(dweight, signature.weight) if signature.weight else None,
            cast(dbias, signature.bias) if signature.bias else None,
            dy if signature.relu else None,
        )

    def backward_elementwise(self, dy: Tensor, masked: bool, x: Tensor, sums: Tensor, saved: Saved) -> Tensor:
        assert masked == self.signature.relu
        kept = _Saved(*saved)
        sums = identity.open_sums(sums, kept.tag, self.signature.world_size)
        total, products = cast(sums, kept.mean.dtype).chunk(2)
        if kept.unclamped is not None:
            products = products * kept.unclamped
        return torch.batch_norm_backward_elemt(
            dy, x, kept.mean, kept.invstd, kept.weight, total, products, kept.counts
        )


def _merge(packets: Tensor, running: Running) -> tuple[Tensor, Tensor, Tensor]:
    """Update `running`, and return each rank's count and the whole batch's mean and variance."""
    counts, means, m2s = moments.unpack(packets)
    counts = counts.clamp_min(_ALMOST_NONE)
    # It takes and gives 1 / sqrt(var + eps). With an eps of 0, a small variance survives the way back.
    invstds = (m2s / counts).rsqrt_()
    counts = counts.view(-1)

    def gather(new_mean: Tensor, new_var: Tensor, momentum: float) -> tuple[Tensor, Tensor]:
        # The first argument only tells it which type the counts have.
        return torch.batch_norm_gather_stats_with_counts(
            means, means, invstds, new_mean, new_var, momentum, 0.0, counts
        )

    old_mean, old_var, _, rate, _ = running
    if (
        rate is not None
        and old_mean is not None
        and old_var is not None
        and old_mean.dtype == old_var.dtype == packets.dtype
    ):
        new_mean, new_var = copies([old_mean, old_var])
        mean, invstd = gather(new_mean, new_var, rate)
        store(running, new_mean, new_var)
    else:
        batch_mean, unbiased_var = packets.new_zeros((2, means.shape[1]))
        mean, invstd = gather(batch_mean, unbiased_var, 1.0)
        update(running, batch_mean, unbiased_var)
    return counts, mean, invstd.pow_(-2)

"""The backend for CUDA without Triton: the primitives behind `torch.nn.SyncBatchNorm`.

torch's own layer drops empty ranks with a boolean mask, and so waits for the device three times in each
forward pass. This one never does. Like torch's, it rounds the mean to float32 unless the input is float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sbnconv._sync import moments
from sbnconv._sync.backend import Epsilon, Reduction, Saved
from sbnconv._sync.dtypes import accumulator_dtype, cast
from sbnconv._sync.layout import values_per_channel
from sbnconv._sync.portable import relu_gradient
from sbnconv._sync.running import Running, count_batch, store_if_finite, update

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
    unclamped: Tensor | None = None


class Native(NamedTuple):
    relu: bool

    def statistics(self, x: Tensor, running: Running) -> tuple[Tensor, Saved]:
        count_batch(running)
        # Unlike `batch_norm_stats`, this gives the variance itself. Without buffers it updates nothing.
        mean, var = torch.batch_norm_update_stats(x, None, None, 0.0)
        channels = x.shape[1]
        packet = x.new_full((1, 2 * channels + 1), values_per_channel(x), dtype=torch.float64)
        _, means, m2s = moments.unpack(packet)
        means.copy_(mean)
        m2s.mul_(var)
        return packet, ()

    def normalize(
        self,
        x: Tensor,
        reusable: Saved,
        packets: Tensor,
        z: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        eps: Epsilon,
    ) -> tuple[Tensor, Saved]:
        dtype = accumulator_dtype(x.dtype)
        counts, mean, var = _merge(cast(packets, dtype), running)
        invstd = moments.inverse_std(var, eps)
        # The primitives take parameters of the input's type or the accumulator's, and the latter always.
        weight = torch.ones_like(mean) if weight is None else cast(weight, dtype)
        bias = torch.zeros_like(mean) if bias is None else cast(bias, dtype)
        y = torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps.value)
        if z is not None:
            y.add_(z)
        if self.relu:
            y.relu_()
        saved = (mean, invstd, counts.to(torch.int32), weight, bias)
        return y, (*saved, var >= eps.value) if eps.clamp else saved

    def backward_reduce(
        self,
        dy: Tensor,
        x: Tensor,
        y: Tensor | None,
        saved: Saved,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduction:
        kept = _Saved(*saved)
        if self.relu:
            if y is None:
                y = torch.batch_norm_elemt(x, kept.weight, kept.bias, kept.mean, kept.invstd, 0.0)
            dy = relu_gradient(dy, y)
        total, products, dweight, dbias = torch.batch_norm_backward_reduce(
            dy, x, kept.mean, kept.invstd, kept.weight, True, True, True
        )
        return Reduction(
            cast(torch.cat([total, products]), torch.float64),
            None if weight is None else cast(dweight, weight.dtype),
            None if bias is None else cast(dbias, bias.dtype),
            dy if self.relu else None,
        )

    def backward_elementwise(self, dy: Tensor, masked: bool, x: Tensor, sums: Tensor, saved: Saved) -> Tensor:
        assert masked == self.relu
        kept = _Saved(*saved)
        total, products = cast(sums, kept.mean.dtype).chunk(2)
        if kept.unclamped is not None:
            products = products * kept.unclamped
        return torch.batch_norm_backward_elemt(
            dy, x, kept.mean, kept.invstd, kept.weight, total, products, kept.counts
        )


def _merge(packets: Tensor, running: Running) -> tuple[Tensor, Tensor, Tensor]:
    """Updates `running`, and returns each rank's count and the whole batch's mean and variance."""
    counts, means, m2s = moments.unpack(packets)
    counts = counts.clamp_min(_ALMOST_NONE)
    # It takes and gives 1 / sqrt(var + eps). With an eps of 0, a small variance survives the way back.
    invstds = (m2s / counts).rsqrt_()
    counts = counts.view(-1)

    def gather(new_mean: Tensor | None, new_var: Tensor | None, momentum: float) -> tuple[Tensor, Tensor]:
        # The first argument only tells it which type the counts have.
        return torch.batch_norm_gather_stats_with_counts(
            means, means, invstds, new_mean, new_var, momentum, 0.0, counts
        )

    if running.mean is None or running.var is None:
        mean, invstd = gather(None, None, 0.0)
    elif running.momentum is not None and running.mean.dtype == running.var.dtype == packets.dtype:
        new_mean, new_var = running.mean.clone(), running.var.clone()
        mean, invstd = gather(new_mean, new_var, running.momentum)
        store_if_finite(running, new_mean, new_var)
    else:
        batch_mean, unbiased_var = packets.new_zeros((2, means.shape[1]))
        mean, invstd = gather(batch_mean, unbiased_var, 1.0)
        update(running, batch_mean, unbiased_var)
    return counts, mean, invstd.pow_(-2)

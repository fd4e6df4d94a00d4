"""The reference for every numerical test: BatchNorm over the whole batch, in float64, in one process."""

import contextlib
import dataclasses
import math

import torch

from sbnconv._sync.cuda.native import Native
from sbnconv._sync.training import _plans
from sbnconv.nn import SyncBatchNorm
from tests.sync.guards import guarded_allocations, guarded_copy
from tests.sync.ranks import rank

_TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


class WholeBatchNorm(torch.nn.BatchNorm1d):
    """torch's own layer on a table of values by channels, and the formulas for what it cannot do."""

    clamp = False

    def forward(self, rows):
        if not self.training or (len(rows) > 1 and not self.clamp):
            return super().forward(rows)
        if len(rows) > 1:
            super().forward(rows.detach())
        elif self.track_running_stats and self.momentum is not None:
            self.num_batches_tracked += 1
        centered = rows - rows.sum(0) / max(len(rows), 1)
        var = centered.square().sum(0) / max(len(rows), 1)
        y = centered / (var.clamp(min=self.eps) if self.clamp else var + self.eps).sqrt()
        return y * self.weight + self.bias if self.affine else y


@dataclasses.dataclass
class Case:
    shapes: list  # one for each rank, with channels on axis 1
    dtype: torch.dtype = torch.float32
    layer_dtype: torch.dtype | None = None
    layout: str = "contiguous"
    other_layout: str | None = None  # of z and of the output's gradient
    residual: bool = False
    relu: bool = False
    mean: float = 0.5
    spread: float | tuple = 1.0  # or one for each channel
    steps: int = 1
    autocast: bool = False
    options: dict = dataclasses.field(default_factory=dict)
    gradient_tolerance: float | None = None


def as_rows(tensors):
    return torch.cat([t.detach().cpu().double().movedim(1, -1).reshape(-1, t.shape[1]) for t in tensors])


def arrange(tensor, layout):
    """The values of a contiguous `tensor` in the given layout, as the layer is to receive them."""
    if layout == "channel_last":
        return guarded_copy(tensor.movedim(1, -1).contiguous())
    if layout == "channels_last":
        return guarded_copy(tensor.movedim(1, -1).contiguous().movedim(-1, 1))
    if layout == "strided":
        return torch.stack([tensor, tensor * torch.nan], -1)[..., 0]
    if layout == "cropped_channels_last":
        return arrange(torch.cat([tensor, tensor * torch.nan], 1), "channels_last")[:, : tensor.shape[1]]
    if layout == "unaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    assert layout == "contiguous"
    return guarded_copy(tensor)


def assert_close(actual, expected, what, tolerance=None):
    tolerance = tolerance or _TOLERANCE[actual.dtype]
    size = max(float(expected.detach().abs().max()), 1.0) if expected.numel() else 1.0
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * size, msg=lambda s: f"{what}: {s}")


def make_layers(case, device):
    channels, options = case.shapes[0][1], dict(case.options)
    flags = {"channel_last": case.layout == "channel_last", "fuse_relu": case.relu}
    layer = SyncBatchNorm(channels, **options, **flags, device=device, dtype=case.layer_dtype or case.dtype)
    for tensor in layer.state_dict(keep_vars=True).values():
        if tensor.is_floating_point():
            tensor.data = guarded_copy((torch.rand(channels) + 0.5).to(tensor))
    if layer.affine:
        layer.weight.data[::3] *= -1
    clamp = options.pop("eps_mode", None) == "clamp"
    options.pop("process_group", None)
    reference = WholeBatchNorm(channels, **options, dtype=torch.float64)
    reference.clamp = clamp
    reference.load_state_dict(layer.state_dict())
    return layer, reference


def check(case, device="cpu", position=None, wrap=None):
    """Runs on each rank: its output, gradients and buffers must be its share of the reference's."""
    with contextlib.nullcontext() if wrap else guarded_allocations():  # a compiler would trace the guards
        layer, reference = make_layers(case, device)
        call = wrap(layer) if wrap else layer
        for _ in range(case.steps):
            _check_step(case, layer, call, reference, rank() if position is None else position, device)


def _check_step(case, layer, call, reference, me, device):
    def draw(mean=0.0, spread=1.0):
        # Each rank has a mean of its own, so that statistics which were not shared cannot pass.
        values = [
            (torch.randn(shape, dtype=torch.float64).movedim(1, -1) + index) * torch.tensor(spread) + mean
            for index, shape in enumerate(case.shapes)
        ]
        return [value.movedim(-1, 1).to(case.dtype).contiguous() for value in values]

    def rows_of(tensor):
        return as_rows([tensor.movedim(-1, 1) if layer.channel_last else tensor]).to(tensor.dtype)

    xs, zs, dys = draw(case.mean, case.spread), draw(), draw()
    counts = [math.prod(shape) // shape[1] for shape in case.shapes]
    mine = slice(sum(counts[:me]), sum(counts[: me + 1]))
    all_x, all_z, all_dy = as_rows(xs).requires_grad_(), as_rows(zs).requires_grad_(), as_rows(dys)
    all_y = reference(all_x) + all_z * case.residual
    all_y = all_y.relu() if case.relu else all_y
    all_dx, all_dz = torch.autograd.grad(all_y, [all_x, all_z], all_dy, retain_graph=True)

    x = arrange(xs[me].to(device), case.layout).requires_grad_()
    z, dy = (arrange(tensors[me].to(device), case.other_layout or case.layout) for tensors in (zs, dys))
    layer.zero_grad()
    with torch.autocast(device, case.dtype if case.autocast else None, enabled=case.autocast):
        y = call(x, z.requires_grad_() if case.residual else None)
    y.backward(dy)

    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    if "channels_last" in case.layout:
        assert y.movedim(1, -1).is_contiguous()
    else:
        assert y.is_contiguous() or case.layout == "strided"
    assert_close(rows_of(y), all_y[mine], "output")
    # torch's own CUDA kernels round the terms of the backward sums to the input's type.
    rounds = x.element_size() == 2 and any(isinstance(plan.backend, Native) for plan in _plans.values())
    rounded = 2 * _TOLERANCE[x.dtype] if rounds else None
    assert_close(rows_of(x.grad), all_dx[mine], "input gradient", case.gradient_tolerance or rounded)
    if case.residual:
        assert_close(rows_of(z.grad), all_dz[mine], "residual gradient")
    for name, parameter in reference.named_parameters():
        # Each rank holds its own share of a parameter's gradient, and DDP averages them.
        (share,) = torch.autograd.grad(all_y[mine], parameter, all_dy[mine], retain_graph=True)
        assert_close(getattr(layer, name).grad, share, f"{name} gradient", rounded)
    assert layer.state_dict().keys() == reference.state_dict().keys()
    if layer.track_running_stats:
        assert_close(layer.running_mean, reference.running_mean, "running mean")
        assert_close(layer.running_var, reference.running_var, "running variance")
        assert int(layer.num_batches_tracked) == int(reference.num_batches_tracked)

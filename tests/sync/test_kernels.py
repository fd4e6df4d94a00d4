"""What is particular to running the kernels. `test_numerics` has their results."""

from unittest import mock

import pytest
import torch

from sbnconv._sync.cuda.tiling import Tiling, Walk
from sbnconv.nn import SyncBatchNorm
from tests.sync.guards import guarded_allocations
from tests.sync.operators import counted_launches
from tests.sync.reference import Case, assert_close, check

_NO_WORK = {"new_empty", "empty_like", "unsqueeze", "view", "detach"}


def test_a_step_of_the_layer_is_eight_launches_and_nothing_else(on_kernels):
    on_kernels(1, _count_launches)


def _count_launches(device):
    layer = SyncBatchNorm(4, momentum=None, fuse_relu=True, device=device)
    x, z, dy = (torch.randn(2, 4, 3, 3, device=device).half().requires_grad_() for _ in range(3))
    with counted_launches() as (names, operators):
        y = layer(x, z)
        assert len(names) == 4
        torch.autograd.grad(y, [x, z, *layer.parameters()], dy)
    assert len(names) == 8
    assert {operator.overloadpacket.__name__ for operator, _ in operators.calls} <= _NO_WORK


def test_more_partial_results_than_one_tile_of_the_pooling_kernels(on_kernels):
    on_kernels(3, _tiny_tiles)


def _tiny_tiles(device):
    from sbnconv._sync.cuda import launcher

    with mock.patch.multiple(launcher, _OVER_SPLITS=(2, 2), _OVER_RANKS=(2, 2)):
        check(Case([(300, 3), (2, 3), (5, 3)]), device)


def test_a_program_may_take_many_tiles(on_kernels):
    on_kernels(1, _few_programs)


def _few_programs(device):
    with mock.patch("sbnconv._sync.cuda.tiling._REDUCTION_PROGRAMS", 2):
        check(Case([(11, 1, 701)], mean=100), device)


@pytest.mark.parametrize("offset", [-1, 6])
def test_the_guard_regions_notice_a_stray_store(offset):
    with pytest.raises(AssertionError, match="a store landed"), guarded_allocations():  # noqa: PT012
        output = torch.empty_like(torch.ones(6))
        output.as_strided((1,), (1,), output.storage_offset() + offset).zero_()


def test_results_repeat_to_the_bit(on_kernels):
    on_kernels(1, _twice)


def _twice(device):
    x = torch.randn((64, 8, 56, 56) if device == "cuda" else (3, 2, 1001), device=device, requires_grad=True)
    layer = SyncBatchNorm(x.shape[1], device=device)
    results = [(y := layer(x), torch.autograd.grad(y, [x, layer.weight], x.sin())) for _ in range(2)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4, 2, 3 * 2**27), (3 * 2**26, 16)], ids=["planar", "interleaved"])
def test_offsets_past_two_to_the_31(on_kernels, shape):
    if on_kernels(1, _far_offsets, shape) == ["no memory"]:
        pytest.skip("cannot reserve 18 GiB of address space")


def _far_offsets(shape, device):
    """Runs only split 0, whose four tiles begin the four quarters, so the CPU never commits the rest."""
    from sbnconv._sync.cuda import kernels

    try:
        x, y, dx = (torch.empty(shape, dtype=torch.float16, device=device) for _ in range(3))
    except RuntimeError:
        return "no memory"
    tiling, channels = Tiling.of(x), shape[1]
    walk = Walk.of(x, tiling, reduction=False)

    def tiles(tensor):
        if tiling.planar:
            return tensor[:, :, : tiling.rows * tiling.cols]
        return tensor.view(4, -1, channels)[:, : tiling.rows].transpose(1, 2)

    assert tiles(x)[3].storage_offset() > 2**31
    values = tiles(x).copy_(torch.randn(tiles(x).shape) + torch.arange(4).view(4, 1, 1)).double()
    stats = torch.ones(kernels.STATS_ROWS, channels, device=device)
    moments, sums = (stats.new_empty(2 * channels + extra, dtype=torch.float64) for extra in (1, 0))
    grid, sizes = (walk.blocks,), (*walk, channels, *tiling)
    kernels.welford[grid](x, moments, *sizes)
    kernels.normalize[grid](x, x, y, stats, 0, *sizes)
    kernels.reduce_gradient[grid](x, x, None, None, stats, sums, *sizes)
    kernels.input_gradient[grid](y, x, dx, stats, stats, *sizes)

    assert_close(moments[1 : 1 + channels], values.mean((0, 2)), "mean", 1e-5)
    assert_close(sums[:channels], values.sum((0, 2)), "sum", 1e-5)
    assert_close(tiles(y), 2 * values, "output")
    assert_close(tiles(dx), 3 * values, "input gradient")
    return None


def test_a_step_can_be_captured_in_a_cuda_graph(on_cuda):
    on_cuda(1, _captured)


def _captured(device):
    layer, eager = (SyncBatchNorm(8, eps_mode="clamp", fuse_relu=True, device=device) for _ in range(2))
    x = torch.randn(4, 8, 6, 6, device=device, requires_grad=True)

    def step(module):
        y = module(x)
        return y.detach(), torch.autograd.grad(y.square().sum(), x)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(eager)  # compiles and checks the kernels
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(layer)
    graph.replay()
    x.data.normal_(3, 2)
    graph.replay()
    torch.testing.assert_close([replayed, layer.state_dict()], [step(eager), eager.state_dict()])

"""What is particular to running the kernels. `test_numerics` has their results."""

from unittest import mock

import pytest
import torch

from sbnconv._sync.backend import Epsilon, KernelSignature, State, Table
from sbnconv._sync.cuda.tiling import Schedule, Tiling, Walk
from sbnconv._sync.running import Running
from sbnconv.nn import SyncBatchNorm, SyncBatchNormAct2d
from tests.sync.guards import guarded_allocations
from tests.sync.operators import counted_launches
from tests.sync.ranks import rank
from tests.sync.reference import Case, assert_close, check

pytestmark = pytest.mark.slow

_NO_WORK = {"new_empty", "empty_like", "unsqueeze", "view", "detach"}


@pytest.mark.parametrize(("plane", "forward", "backward"), [(9, 2, 2), (4201, 3, 3)], ids=["small", "large"])
def test_a_step_of_the_layer_is_its_launches_and_nothing_else(on_kernels, plane, forward, backward):
    on_kernels(1, _count_launches, plane, forward, backward)


def _count_launches(plane, forward, backward, device):
    layer = SyncBatchNorm(2, fuse_relu=True, device=device)
    x, z, dy = (torch.randn(2, 2, plane, device=device).half().requires_grad_() for _ in range(3))
    with counted_launches() as (names, operators):
        y = layer(x, z)
        assert len(names) == forward
        torch.autograd.grad(y, [x, z, *layer.parameters()], dy)
    assert len(names) == forward + backward
    assert {operator.overloadpacket.__name__ for operator, _ in operators.calls} <= _NO_WORK


def test_a_timm_style_layer_gets_its_relu_from_the_kernels(on_kernels):
    on_kernels(2, _with_activation)


def _with_activation(device):
    layer, whole = SyncBatchNormAct2d(3, device=device), torch.randn(2, 2, 3, 4, 4)
    x, all_x = whole[rank()].to(device).requires_grad_(), whole.flatten(0, 1).double().requires_grad_()
    with counted_launches() as (names, operators):
        y = layer(x)
        (dx,) = torch.autograd.grad(y, x, x.detach())
    assert len(names) == 4
    assert {op.overloadpacket.__name__ for op, _ in operators.calls if op.namespace == "aten"} <= _NO_WORK
    all_y = torch.nn.BatchNorm2d(3).double()(all_x).relu()
    assert_close(y, all_y.chunk(2)[rank()], "output")
    assert_close(dx, torch.autograd.grad(all_y, all_x, all_x.detach())[0].chunk(2)[rank()], "gradient")


@pytest.mark.parametrize("shape", [(3, 2, 5), (6, 20)], ids=["planar", "interleaved"])
def test_more_ranks_than_the_normalizing_kernel_pools(on_kernels, shape):
    on_kernels(1, _twenty_ranks, shape)


def _twenty_ranks(shape, device):
    from sbnconv._sync.cuda.launcher import Triton

    batches = [torch.randn(index % 3 * shape[0], *shape[1:]) + 1e3 + index for index in range(20)]
    layer = torch.nn.BatchNorm1d(shape[1], dtype=torch.float64)
    running = Running(*(torch.full(shape[1:2], value, device=device) for value in (0.0, 1.0)), None, 0.1)
    expected = layer(torch.cat(batches).double())[-shape[0] :]
    state, tag = State(None, None, running, Epsilon(1e-5, False)), torch.ones(1, device=device).double()
    backends, packets = [], []
    with guarded_allocations():
        for x in (batch.to(device) for batch in batches):
            signature = KernelSignature.of(x, None, state, False, len(batches))
            backends.append(Triton(signature, Schedule.of(x, len(batches)), x))
            packets.append(backends[-1].statistics(x, tag)[0])
        y, _ = backends[-1].normalize(x, None, torch.cat(packets), state, ())
    assert_close(y, expected, "output")
    assert_close(running.var, layer.running_var, "running variance")


def test_ranks_whose_kernels_differ_keep_the_same_statistics_to_the_bit(on_kernels):
    first, *others = on_kernels(3, _unlike_ranks)
    assert others == [first, first]


def _unlike_ranks(device):
    layer = SyncBatchNorm(3, device=device)
    layer(torch.randn([(3, 3, 2999), (7, 3), (2, 3, 8)][rank()], device=device) + rank())
    return layer.running_mean.tolist(), layer.running_var.tolist()


def test_a_program_may_take_many_tiles(on_kernels):
    on_kernels(1, _few_programs)


def _few_programs(device):
    with mock.patch("sbnconv._sync.cuda.tiling._REDUCTION_PROGRAMS", 2):
        check(Case([(21, 1, 701)], mean=100), device)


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
    walk = Walk.of(x, tiling)

    def tiles(tensor):
        if tiling.planar:
            return tensor[:, :, : tiling.rows * tiling.cols]
        return tensor.view(4, -1, channels)[:, : tiling.rows].transpose(1, 2)

    assert tiles(x)[3].storage_offset() > 2**31
    values = tiles(x).copy_(torch.randn(tiles(x).shape) + torch.arange(4).view(4, 1, 1)).double()
    table = torch.ones(len(Table._fields), channels, device=device)
    moments, sums, no_sums = (
        table.new_zeros(2 * channels + extra, dtype=torch.float64) for extra in (2, 1, 1)
    )
    table[Table._fields.index("rest")] = 0
    tag, alarm = moments.new_ones(1), moments.new_zeros(2)
    no_sums[-1] = 1
    grid, sizes = (walk.blocks,), (*walk, *tiling[:4])
    kernels.welford[grid](x, moments, None, tag, *sizes)
    kernels.normalize[grid](x, x, y, table, *sizes, False)
    kernels.reduce_gradient[grid](x, x, None, None, table, sums, None, None, None, *sizes, False)
    kernels.input_gradient[grid](y, x, dx, table, no_sums, alarm, 1, *sizes, False)

    assert_close(moments[1 : 1 + channels], values.mean((0, 2)), "mean", 1e-5)
    assert_close(sums[:channels], values.sum((0, 2)), "sum", 1e-5)
    assert_close(tiles(y), 2 * values, "output")
    assert_close(tiles(dx), 2 * values, "input gradient")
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

"""What goes over the wire, and what happens when ranks fall out of step."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

from sbnconv.nn import SyncBatchNorm, SyncBatchNorm1d
from tests.sync.operators import Operators
from tests.sync.ranks import rank
from tests.sync.reference import Case, check

pytestmark = pytest.mark.slow

AMPLE = "120"  # seconds, where the test does not expect to wait


@pytest.mark.parametrize("momentum", [0.1, None])
def test_one_collective_each_way_and_no_read_on_the_host(on_backends, momentum):
    on_backends(2, _count_collectives, momentum)


def _count_collectives(momentum, device):
    layer = SyncBatchNorm(3, momentum=momentum, fuse_relu=True, device=device)
    x = torch.randn(2, 3, 4, device=device).half().requires_grad_()
    with Operators() as forward:
        y = layer(x, x)
    with Operators() as backward:
        y.backward(y)
    assert forward.sent() == [(torch.float64, 8)]
    assert backward.sent() == [(torch.float64, 7)]
    assert forward.host_reads() == backward.host_reads() == []


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_rank_whose_input_needs_no_gradient_still_serves_the_others(on_ranks, create_graph):
    on_ranks(2, _stand_in_batch, create_graph)


def _stand_in_batch(create_graph):
    os.environ["SBNCONV_CHECK_RANKS"] = AMPLE
    layer, x = SyncBatchNorm1d(3), torch.randn(4, 3, requires_grad=True)
    if rank() == 0:
        (dweight,) = torch.autograd.grad(
            layer(torch.empty(0, 3)).sum(), layer.weight, create_graph=create_graph
        )
        assert not dweight.any()
    else:
        ours, torchs = (
            torch.autograd.grad(module(x).exp().sum(), x, create_graph=create_graph)
            for module in (layer, torch.nn.BatchNorm1d(3))
        )
        torch.testing.assert_close(ours, torchs)


@pytest.mark.parametrize("tracking", [True, False])
def test_eval_never_communicates(on_ranks, tracking):
    on_ranks(2, _eval, tracking)


def _eval(tracking):
    x = (torch.randn(4, 3) + rank()).requires_grad_()
    with Operators() as operators:
        y = SyncBatchNorm1d(3, track_running_stats=tracking).eval()(x)
        y.sum().backward()
    assert operators.sent() == []
    assert torch.equal(y, torch.nn.BatchNorm1d(3, track_running_stats=tracking).eval()(x))


def named_layer(path):
    layer = SyncBatchNorm1d(3)
    layer._sbnconv_path = path
    return layer


def test_the_check_passes_ranks_that_are_in_step_and_tidies_up(on_ranks):
    on_ranks(3, _in_step)


def _in_step():
    os.environ["SBNCONV_CHECK_RANKS"] = AMPLE
    check(Case([(2, 3), (0, 3), (4, 3)], torch.float64, steps=3))
    store = dist.group.WORLD.get_group_store()
    assert [store.check([f"sbnconv/{number}/{rank()}"]) for number in range(6)] == [False] * 5 + [True]


def test_a_rank_at_another_layer_is_named(on_ranks):
    for message in on_ranks(3, _another_layer):
        assert "ranks 0, 2 reached the forward of SyncBatchNorm1d(3) 'body.bn'" in message
        assert "rank 1 reached the forward of SyncBatchNorm1d(3) 'head.bn'" in message


def _another_layer():
    os.environ["SBNCONV_CHECK_RANKS"] = AMPLE
    with pytest.raises(RuntimeError, match="out of step") as error:
        named_layer("head.bn" if rank() == 1 else "body.bn")(torch.randn(2, 3))
    return str(error.value)


def test_a_rank_that_skips_backward_is_named(on_ranks):
    on_ranks(2, _skipped_backward)


def _skipped_backward():
    os.environ["SBNCONV_CHECK_RANKS"] = AMPLE
    layer, x = named_layer("bn"), torch.randn(2, 3, requires_grad=True)
    y = layer(x)
    with pytest.raises(RuntimeError, match=r"rank 0 reached the backward of .*; rank 1 reached the forward"):
        y.sum().backward() if rank() == 0 else layer(x)


def test_a_rank_that_never_comes_is_named_and_a_latecomer_does_not_hang(on_ranks):
    on_ranks(2, _latecomer)


def _latecomer():
    os.environ["SBNCONV_CHECK_RANKS"] = "0.3"
    if rank() == 1:
        dist.barrier()
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"rank 0 reached .*'bn'; rank 1 did not arrive within 0.3 s"):
        named_layer("bn")(torch.randn(2, 3))
    if rank() == 0:
        assert time.monotonic() - start >= 0.3
        dist.barrier()


def test_a_failed_collective_names_the_layer(on_ranks):
    on_ranks(2, _collective_times_out)


def _collective_times_out():
    group = dist.new_group([0, 1])
    if rank() == 0:
        layer = named_layer("bn")
        layer.process_group = group
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2), group)
        with pytest.raises(RuntimeError) as error:
            layer(torch.randn(2, 3))
        assert "Rank 0 was in the forward of SyncBatchNorm1d(3) 'bn'" in error.value.__notes__[0]


def test_a_bad_time_is_a_clear_error(on_ranks):
    on_ranks(2, _bad_times)


def _bad_times():
    for text in ("yes", "-1", "nan"):
        os.environ["SBNCONV_CHECK_RANKS"] = text
        with pytest.raises(ValueError, match="SBNCONV_CHECK_RANKS must be a number of seconds"):
            named_layer("bn")(torch.randn(2, 3))


def test_the_backward_exchange_does_not_grow_with_the_world(on_ranks):
    assert on_ranks(2, _backward_bytes)[0] == on_ranks(4, _backward_bytes)[0] == (2 * 3 + 1) * 8


def _backward_bytes():
    y = SyncBatchNorm(3)(torch.randn(2, 3, requires_grad=True))
    with Operators() as operators:
        y.sum().backward()
    arguments = torch.utils._pytree.tree_leaves([args for _, args in operators.collectives()])
    return sum(argument.nbytes for argument in arguments if isinstance(argument, torch.Tensor))

"""Ranks pool their shares, in real processes."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sbnconv
from tests.recalibrate.support import (
    as_one_batch,
    assert_statistics,
    little_memory,
    network,
    sorted_images,
    statistics,
)
from tests.sync.ranks import Pool, rank

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("ranks"), {})
    yield pool.run
    pool.close()


def as_lists(model):
    return {key: value.tolist() for key, value in statistics(model).items()}


def with_shares(shares, fits):
    model, x = sbnconv.convert(network()), sorted_images()
    own = x.split(shares)[rank()]
    with nullcontext() if fits else little_memory():
        report = sbnconv.recalibrate(DistributedDataParallel(model), list(own.split(4)) if len(own) else [])
    assert_statistics(model, as_one_batch(network(), x))
    assert report.effect.samples == 60
    return as_lists(model), report.effect.changed_predictions


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("shares", [[30, 30], [59, 1], [0, 60]], ids=str)
def test_shares_may_be_unequal_or_empty(on_ranks, shares, fits):
    first, second = on_ranks(2, with_shares, shares, fits)
    assert first == second


def with_a_loss():
    model, x = network().eval(), sorted_images()
    model[10].running_mean += torch.arange(5.0)
    labelled = [] if rank() else [(x, model(x).argmax(1))]
    before = as_lists(model)
    with pytest.raises(sbnconv.SbnconvError, match="worse"):
        sbnconv.recalibrate(model, labelled)
    return as_lists(model) == before


def test_a_loss_on_one_rank_stops_all(on_ranks):
    assert all(on_ranks(2, with_a_loss))


def as_under_nccl():
    model, x = network(), sorted_images()
    gather = mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object)
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"), gather as gathered:
        sbnconv.recalibrate(model, x.chunk(2)[rank()])
    assert_statistics(model, as_one_batch(model, x))
    return all(call.args[2] is not None for call in gathered.call_args_list)


def test_a_cpu_model_does_without_a_group_that_has_only_gpus(on_ranks):
    assert all(on_ranks(2, as_under_nccl))


def alone_then_together():
    os.environ["SBNCONV_CHECK_RANKS"] = "0.2"
    model, x = network(), sorted_images()
    if rank() == 0:
        with pytest.raises(sbnconv.SbnconvError, match=r"only 1 of 2 ranks .* local=True"):
            sbnconv.recalibrate(model, x)
        assert_statistics(model, network())
        sbnconv.recalibrate(model, x[:20], local=True)
        assert_statistics(model, as_one_batch(model, x[:20]))
    del os.environ["SBNCONV_CHECK_RANKS"]
    dist.barrier()
    sbnconv.recalibrate(model, x.chunk(2)[rank()])
    assert_statistics(model, as_one_batch(model, x))
    return as_lists(model)


def test_a_rank_alone_gets_an_error_and_spoils_nothing(on_ranks):
    first, second = on_ranks(2, alone_then_together)
    assert first == second


def one_fails(when):
    model, x = network(), sorted_images()
    if rank() == 1 and when == "reading":
        x = x[:, :2]
    if rank() == 1 and when == "running":
        model[4].register_forward_pre_hook(lambda *_: 1 / 0 if model[1].running_mean.any() else None)
    with pytest.raises(sbnconv.SbnconvError) as caught:
        sbnconv.recalibrate(model, x)
    assert_statistics(model, network())
    return str(caught.value)


@pytest.mark.parametrize("when", ["reading", "running"])
def test_an_error_on_one_rank_reaches_the_other(on_ranks, when):
    first, second = on_ranks(2, one_fails, when)
    assert first == f"recalibrate failed on rank 1, so nothing was changed: {second}"


def with_ddp_inside():
    model, x = nn.Sequential(DistributedDataParallel(network())), sorted_images()
    if rank() == 1:
        sbnconv.recalibrate(model, x[:20], local=True)
        assert_statistics(model[0].module, as_one_batch(network(), x[:20]))
    sbnconv.recalibrate(model, [] if rank() else x)
    assert_statistics(model[0].module, as_one_batch(network(), x))
    return model[0].require_forward_param_sync


def test_ddp_inside_the_model_waits_for_no_rank(on_ranks):
    assert all(on_ranks(2, with_ddp_inside))

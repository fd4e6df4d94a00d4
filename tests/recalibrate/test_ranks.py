"""Ranks pool their shares, in real processes."""

import os

import pytest
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sbnconv
from sbnconv._recalibrate import estimate
from tests.recalibrate.support import as_one_batch, assert_statistics, network, sorted_images, statistics
from tests.sync.ranks import Pool, rank

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("ranks"), {})
    yield pool.run
    pool.close()


def as_lists(model):
    return {key: value.tolist() for key, value in statistics(model).items()}


def with_shares(shares, memory):
    estimate._MOST_MEMORY, usual = memory or estimate._MOST_MEMORY, estimate._MOST_MEMORY
    model, x = sbnconv.convert(network()), sorted_images()
    own = x.split(shares)[rank()]
    report = sbnconv.recalibrate(DistributedDataParallel(model), list(own.split(4)) if len(own) else [])
    estimate._MOST_MEMORY = usual
    assert_statistics(model, as_one_batch(network(), x))
    assert "60 samples on 2 ranks" in report.notes[0]
    return as_lists(model)


@pytest.mark.parametrize("memory", [None, 1], ids=["one batch", "layer by layer"])
@pytest.mark.parametrize("shares", [[30, 30], [59, 1], [0, 60]], ids=str)
def test_shares_may_be_unequal_or_empty(on_ranks, shares, memory):
    first, second = on_ranks(2, with_shares, shares, memory)
    assert first == second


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
        model[4].register_forward_pre_hook(lambda _, args: 1 / 0 if len(args[0]) > 2 else None)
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

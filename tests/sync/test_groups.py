"""Process groups, and models that hold one."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import sbnconv
from sbnconv.nn import SyncBatchNorm1d, make_process_group
from tests.sync.ranks import rank
from tests.sync.reference import Case, check

pytestmark = pytest.mark.slow


def synchronised_mean(layer):
    """Each rank feeds its own number, so the mean shows who took part."""
    layer.momentum = 1.0
    layer(torch.full((2, 1), float(rank())))
    return float(layer.running_mean)


def test_a_group_leaves_the_other_ranks_out(on_ranks):
    on_ranks(3, _outer_ranks_only)


def _outer_ranks_only():
    group = dist.new_group([0, 2])
    if rank() == 1:
        with pytest.raises(ValueError, match="not a member"):
            SyncBatchNorm1d(1, process_group=group)
        converted = SyncBatchNorm1d(1)
        converted.process_group = group
        with pytest.raises(ValueError, match="rank 1 is not a member"):
            synchronised_mean(converted)
    else:
        check(Case([(2, 3, 4), (5, 3, 2)], options={"process_group": group}), position=rank() // 2)


def test_make_process_group_takes_consecutive_ranks(on_ranks):
    assert on_ranks(4, _pairs) == [0.5, 0.5, 2.5, 2.5]


def _pairs():
    for size in (0, 3, 8, 2.0):
        with pytest.raises(ValueError, match="group_size must divide the world size, 4"):
            make_process_group(size)
    return synchronised_mean(SyncBatchNorm1d(1, process_group=make_process_group(2)))


def test_make_process_group_needs_a_job():
    with pytest.raises(RuntimeError, match="init_process_group"):
        make_process_group(2)


def test_copies_and_pickles_keep_their_group(on_ranks):
    assert on_ranks(4, _copies) == [[0.5] * 3] * 2 + [[2.5] * 3] * 2


def _copies():
    model = torch.nn.Sequential(SyncBatchNorm1d(1, process_group=make_process_group(2)))
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    ema = copy.deepcopy(model)[0]
    assert ema.weight is not model[0].weight
    layers = [ema, torch.load(file, weights_only=False)[0], copy.copy(model[0])]
    assert all(layer.process_group is model[0].process_group for layer in layers)
    return [synchronised_mean(layer) for layer in layers]


def test_a_group_that_cannot_be_restored_is_reported(on_ranks):
    saved = on_ranks(3, _save_with_a_pair)[0]
    on_ranks(3, _train_without_the_pair, saved)

    layer = pickle.loads(saved)
    assert layer.process_group == pickle.loads(pickle.dumps(layer)).process_group == (0, 1)
    with pytest.warns(UserWarning, match=r"ranks \[0, 1\], which could not be restored"):
        assert synchronised_mean(layer) == 0


def _save_with_a_pair():
    pair = dist.new_group([0, 1])
    return pickle.dumps(SyncBatchNorm1d(1, process_group=pair)) if rank() < 2 else None


def _train_without_the_pair(saved):
    layer = pickle.loads(saved)
    assert layer.eval()(torch.ones(2, 1)).shape == (2, 1)
    with pytest.raises(RuntimeError, match=rf"ranks \[0, 1\], which could not be restored on rank {rank()}"):
        synchronised_mean(layer.train())
    layer.process_group = None
    assert synchronised_mean(layer) == 1


def test_the_world_is_saved_as_all_ranks_of_any_job(on_ranks):
    assert pickle.loads(on_ranks(2, _save_with_the_world)[0]).process_group is None


def _save_with_the_world():
    return pickle.dumps(SyncBatchNorm1d(1, process_group=dist.group.WORLD))


def test_a_mesh_of_one_dimension_serves_as_a_group(on_ranks):
    assert on_ranks(4, _meshes) == [[1.0] * 4, [2.0] * 4] * 2


def _meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    with pytest.raises(ValueError, match=r"has 2 dimensions.*such as mesh\['data'\]"):
        SyncBatchNorm1d(1, process_group=mesh)
    converted = sbnconv.convert(torch.nn.BatchNorm1d(1), process_group=mesh["data"])
    assigned = SyncBatchNorm1d(1)
    assigned.process_group = mesh["data"]
    layers = [SyncBatchNorm1d(1, process_group=mesh["data"]), converted, assigned]
    return [synchronised_mean(layer) for layer in (*layers, pickle.loads(pickle.dumps(assigned)))]

"""Process groups, and models that hold one."""

import copy
import datetime
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import sbnconv
from sbnconv._sync import groups
from sbnconv.nn import SyncBatchNorm1d, make_process_group
from tests.sync.models import plain_twin
from tests.sync.ranks import rank
from tests.sync.reference import Case, assert_close, check

pytestmark = pytest.mark.slow


def synchronised_mean(layer):
    """Each rank feeds its own number, so the mean shows who took part."""
    layer.momentum = 1.0
    layer(torch.full((2, 1), float(rank())))
    return float(layer.running_mean)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn = torch.nn.Linear(4, 4), SyncBatchNorm1d(4)
        self.head, self.branch = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x, takes_branch):
        x = self.stem(x)
        return self.head(self.bn(x + self.branch(x) if takes_branch else x))


def test_the_layers_never_meet_ddps_buckets(on_ranks):
    on_ranks(2, _branch_on_one_rank)


def _branch_on_one_rank():
    """A rank marks unused parameters ready at once, so its buckets leave before the layer's backward sums."""
    model, batches = Branching().double(), torch.randn(2, 3, 4, dtype=torch.float64)
    twin = plain_twin(model)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-5)
    wrapped(batches[rank()], rank() == 0).exp().sum().backward()
    x = twin.stem(batches)
    twin.head(twin.bn(torch.cat([x[0] + twin.branch(x[0]), x[1]]))).exp().sum().div(2).backward()
    assert_close(model.stem.weight.grad, twin.stem.weight.grad, "gradient")


def test_the_own_group_asks_nothing_of_ranks_but_that_they_train_together(on_ranks):
    on_ranks(3, _unlike_histories)


def _unlike_histories():
    layer = SyncBatchNorm1d(1, process_group=dist.group.WORLD)
    if rank() == 0:
        dist.new_group([0], use_local_synchronization=True)
        layer = pickle.loads(pickle.dumps(layer))  # which now holds None
        copy.deepcopy(layer).eval()(torch.ones(2, 1))
        SyncBatchNorm1d(1).to("meta")
    assert synchronised_mean(layer) == 1


def test_a_layer_outlives_jobs_and_its_group_keeps_their_timeout(on_ranks, tmp_path):
    on_ranks(2, _several_jobs, str(tmp_path / "store"))


def _several_jobs(path):
    me, store = rank(), dist.FileStore(path, -1)
    dist.barrier()
    dist.destroy_process_group()
    layer = SyncBatchNorm1d(1)
    for job, backend in enumerate(["gloo", "cpu:gloo", "gloo"]):
        timeout = datetime.timedelta(seconds=100 + job)
        dist.init_process_group(
            backend, timeout=timeout, store=dist.PrefixStore(str(job), store), rank=me, world_size=2
        )
        assert synchronised_mean(layer) == 0.5
        own = weakref.ref(groups.own_group(dist.group.WORLD))
        assert own() is not dist.group.WORLD
        assert own()._get_backend(torch.device("cpu")).options._timeout == timeout
        dist.all_reduce(torch.ones(1), group=dist.new_group())
        dist.destroy_process_group()
        assert own() is None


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

"""`sbnconv.nn.DataParallel`, with real threads and torch's real replicas, on the CPU."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sbnconv.nn import DataParallel, SyncBatchNorm, SyncBatchNorm1d
from tests.sync.models import assert_same_state, plain_twin, small_net
from tests.sync.reference import assert_close


class PlainOnCpu(nn.DataParallel):
    """torch's DataParallel, with stand-ins for just the steps that need GPUs."""

    def __init__(self, module, replicas=3):
        nn.Module.__init__(self)
        self.module, self.dim, self.output_device = module, 0, 0
        self.device_ids, self.src_device_obj = list(range(replicas)), torch.device("cpu")

    def scatter(self, inputs, kwargs, device_ids):
        chunks = inputs[0].chunk(len(device_ids))
        return [(chunk,) for chunk in chunks], [kwargs] * len(chunks)

    def replicate(self, module, device_ids):
        def broadcast(tensors, devices, detach=False):
            return [tensors, *([tensor.clone() for tensor in tensors] for _ in devices[1:])]

        with mock.patch.dict(nn.parallel.replicate.__globals__, _broadcast_coalesced_reshape=broadcast):
            return nn.parallel.replicate(module, device_ids)

    def parallel_apply(self, replicas, inputs, kwargs):
        with ThreadPoolExecutor(len(replicas)) as threads:
            jobs = zip(replicas, inputs, kwargs, strict=True)
            futures = [threads.submit(replica, *args, **named) for replica, args, named in jobs]
        return [future.result() for future in futures]

    def gather(self, outputs, output_device):
        return torch.cat(outputs)


class OnCpu(DataParallel, PlainOnCpu):
    pass


class Scripted(nn.Module):
    """Runs the layers that `scripts` lists for its replica, whose number is its input's first value."""

    def __init__(self, *scripts):
        super().__init__()
        self.a, self.b, self.scripts = SyncBatchNorm1d(2), SyncBatchNorm1d(2), scripts

    def forward(self, x):
        for step in self.scripts[int(x[0, 0])]:
            if step == "!":
                raise KeyError("the replica's own error")
            x = getattr(self, step)(x) if isinstance(step, str) else step(self, x)
        return x


def run_scripts(*scripts):
    numbered = torch.arange(len(scripts)).repeat_interleave(4).view(-1, 2).float()
    return OnCpu(Scripted(*scripts), len(scripts))(numbered)


def assert_trains_like_one_batch(wrapper, batches, twin=None):
    model = wrapper.module
    twin, device = twin or plain_twin(model), wrapper.src_device_obj
    for net, where in ((wrapper, device), (twin, "cpu")):
        sum(net(batch.to(where)).sin().sum() for batch in batches).backward()
    assert_same_state(model.state_dict(), twin.state_dict())
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, name, 1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sizes", [[7], [2], [6, 5, 3, 2]], ids=["uneven", "short last batch", "four forwards"]
)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_replicas_train_like_one_batch(sizes, momentum):
    batches = [torch.randn(size, 2, 6, 6, dtype=torch.float64) for size in sizes]
    assert_trains_like_one_batch(OnCpu(small_net(momentum=momentum)), batches)


@pytest.mark.filterwarnings("error")
def test_a_batch_of_one_runs_on_one_replica():
    assert_trains_like_one_batch(OnCpu(small_net()[:3]), [torch.randn(1, 2, 6, 6, dtype=torch.float64)])


def test_one_layer_used_repeatedly():
    layer = SyncBatchNorm1d(2).double()
    model = nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), layer)
    assert_trains_like_one_batch(OnCpu(model), [torch.randn(7, 2, dtype=torch.float64)])


def test_clamp_channel_last_and_relu():
    layer = SyncBatchNorm(2, 0.1, eps_mode="clamp", channel_last=True, fuse_relu=True).double()
    batch = torch.randn(7, 3, 2, dtype=torch.float64) * torch.tensor([0.1, 2.0])
    assert_trains_like_one_batch(OnCpu(layer), [batch], twin=copy.deepcopy(layer))


def test_float32_at_a_large_mean():
    x = torch.randn(9, 2, 50) + 1e4
    assert_close(OnCpu(SyncBatchNorm1d(2))(x), nn.BatchNorm1d(2).double()(x.double()), "output")


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_real_gpus():
    assert_trains_like_one_batch(DataParallel(small_net("cuda")), [torch.randn(7, 2, 6, 6).double()])


# Each of these would wait ten minutes, and then name a replica that "did not arrive", if it were missed.
@pytest.mark.parametrize("scripts", [("ab", "a!", "ab"), ("ab", "ab", "!"), ("!", "a")])
def test_a_replicas_own_error_surfaces(scripts):
    with pytest.raises(KeyError, match="the replica's own error"):
        run_scripts(*scripts)


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        (("ab", "a", "ab"), "replicas 0, 2 reached layer 'b'; replica 1 reached the end of the model"),
        (("ab", "b"), "replica 0 reached layer 'a'; replica 1 reached layer 'b'"),
        (("ab", "ab", "ba"), "replicas 0, 1 reached layer 'a'; replica 2 reached layer 'b'"),
    ],
    ids=["skips the last", "skips the first", "reorders"],
)
def test_replicas_out_of_step_are_named(scripts, message):
    with pytest.raises(RuntimeError, match=message):
        run_scripts(*scripts)


def test_a_replica_stuck_behind_a_waiting_one_meets_the_deadline(monkeypatch):
    monkeypatch.setenv("SBNCONV_CHECK_RANKS", "0.1")
    lock = threading.Lock()

    def locked(model, x):
        with lock:
            return model.a(x)

    with pytest.raises(RuntimeError, match=r"replica \d did not arrive within 0.1 s"):
        run_scripts([locked], [locked])


def test_checkpointing_is_refused_rather_than_recomputed_with_local_statistics():
    script = [lambda model, x: checkpoint(model.a, x, use_reentrant=False)]
    with pytest.raises(RuntimeError, match="activation checkpointing under DataParallel"):
        run_scripts(script, script).sum().backward()


def test_torchs_wrapper_warns_in_training_only(recwarn):
    wrapper, x = PlainOnCpu(SyncBatchNorm1d(2)), torch.randn(6, 2)
    wrapper.eval()(x)
    assert not recwarn
    with pytest.warns(UserWarning, match="not synchronised under torch.nn.DataParallel"):
        wrapper.train()(x)


def test_changing_the_class_of_torchs_wrapper_is_enough():
    wrapper = PlainOnCpu(small_net())
    attributes = set(vars(wrapper))
    wrapper.__class__ = OnCpu
    assert_trains_like_one_batch(wrapper, [torch.randn(5, 2, 6, 6, dtype=torch.float64)])
    assert set(vars(wrapper)) == attributes


@pytest.mark.slow
def test_replicas_inside_a_distributed_job_are_refused(on_ranks):
    on_ranks(2, _both_kinds)


def _both_kinds():
    with pytest.raises(RuntimeError, match="over DataParallel replicas and over processes at once"):
        run_scripts("a", "a")


def test_an_overflow_on_one_replica_stays_out_of_the_statistics():
    layer, x = SyncBatchNorm1d(2), torch.randn(6, 2)
    x[-1, 0] = torch.inf
    assert not OnCpu(layer)(x)[:, 0].isfinite().any()
    assert (layer.running_mean[0], layer.running_var[0]) == (0, 1)
    assert_close(layer.running_mean[1], x[:, 1].mean() / 10, "the other channel's mean")

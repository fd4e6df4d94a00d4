"""A set that does not fit in memory gets the same statistics as one that does."""

import copy
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sbnconv import SbnconvError, recalibrate
from sbnconv._statistics import coroutine, memory
from tests.helpers import ROOT
from tests.recalibrate.support import as_one_batch, assert_statistics, little_memory, network, sorted_images


@pytest.fixture(autouse=True)
def _short_of_memory(monkeypatch):
    monkeypatch.setattr(coroutine, "MIN_SPILLED_BYTES", 1)
    threads = threading.active_count()
    with little_memory():
        yield
    assert threading.active_count() == threads


class Block(nn.Module):
    """Waits at its layer with a skip connection, a view of it, and a view of a weight."""

    runs = 0

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)

    def forward(self, x):
        Block.runs += 1
        x = x * 1
        view, bias = x[:, :1], self.conv.bias.view(-1, 1, 1)
        y = self.bn(self.conv(x))
        view += 1
        return (x + y + bias).relu()


def test_each_batch_runs_as_often_whatever_the_depth():
    runs = []
    for depth in (2, 6):
        model, x = nn.Sequential(*(Block() for _ in range(depth))), sorted_images(20)
        expected, Block.runs = as_one_batch(model, x), 0
        recalibrate(model, x)
        assert_statistics(model, expected)
        runs.append(Block.runs / depth)
    assert runs[0] == runs[1]


def test_waiting_activations_leave_the_memory(tmp_path):
    def hold(suspend):
        with torch.no_grad():
            rows = nn.functional.linear(torch.ones(4, 50, 8), weight)
            suspend(rows[1:])
            suspend(rows.sum())

    weight = nn.Parameter(torch.ones(8, 8))
    address = weight.data_ptr()
    running = coroutine.Coroutine(hold, torch.device("cpu"))
    view = running.resume()
    assert running.nbytes == 4 * 50 * 8 * 4
    running.spill(tmp_path)
    assert (running.nbytes, weight.data_ptr()) == (0, address)
    assert view.untyped_storage().filename
    view.zero_()
    assert running.resume() == 50 * 8 * 8
    running.close()


class Stateful(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.first, self.second, self.keep = nn.BatchNorm2d(3), nn.BatchNorm2d(3), keep

    def forward(self, x):
        self.kept = [x]
        if self.keep == "appended":
            self.kept = kept = []
        y = self.first(x)
        if self.keep == "appended":
            self.kept.append(x)
            return self.second(y * (self.kept or kept)[0])
        return self.second(y * self.kept[0])


@pytest.mark.parametrize("keep", ["assigned", "appended"])
def test_a_model_that_keeps_activations_on_itself(keep):
    model, x = Stateful(keep), sorted_images(20)
    expected = as_one_batch(model, x)
    recalibrate(model, x)
    assert_statistics(model, expected)


class Branching(nn.Module):
    """Only long inputs pass `extra`, which is defined after the layer that follows it."""

    def __init__(self):
        super().__init__()
        self.head, self.extra, self.tail = (nn.BatchNorm1d(2) for _ in range(3))

    def forward(self, x):
        return self.tail(self.head(self.extra(x) if x.shape[2] > 3 else x).relu())


def test_batches_that_take_different_paths_meet_again():
    model, short, long = Branching(), torch.randn(6, 2, 3) + 4, torch.randn(7, 2, 5) * 3
    recalibrate(model, [short, long])
    normalised = nn.functional.batch_norm(long, None, None, training=True)
    both = torch.cat([each.transpose(1, 2).flatten(0, 1) for each in (short, normalised)])
    hidden = nn.functional.batch_norm(both, None, None, training=True).relu()
    torch.testing.assert_close(model.head.running_var, both.var(0))
    torch.testing.assert_close(model.tail.running_var, hidden.var(0))


class InHalfPrecision(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self[0](x)
        assert (y.dtype, y.requires_grad) == (torch.bfloat16, False)
        return self[1](y.float())


def test_the_model_s_own_autocast_holds():
    model, x = InHalfPrecision(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(2000, 4)
    recalibrate(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model[0](x).float().var(0)
    torch.testing.assert_close(model[1].running_var, expected)


def test_a_failed_allocation_is_tried_again_with_less_and_then_named():
    def allocate(_, args):
        if len(args[0]) > most and model[1].running_mean.any() and threading.current_thread() != main:
            torch.empty(1 << 60)

    model, x, most, main = network(), sorted_images(), 20, threading.current_thread()
    expected = as_one_batch(model, x)
    model[4].register_forward_pre_hook(allocate)
    with little_memory(1_000_000):
        recalibrate(model, x)
    assert_statistics(model, expected)
    most, main = 3, None
    with little_memory(1 << 40), pytest.raises(SbnconvError, match="not enough memory"):
        recalibrate(model, x)


def test_too_little_disk_is_refused_at_once(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10_000))
    model = network()
    before = copy.deepcopy(model)
    with pytest.raises(SbnconvError, match="samples=2"):
        recalibrate(model, sorted_images())
    assert_statistics(model, before)


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8000),
        ({"self/cgroup": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": "3072000"}, 2900),
        ({"self/cgroup": "4:memory:/docker/1f", "memory/memory.limit_in_bytes": "2048000"}, 1900),
        ({"self/limits": "Max data size             1024000       unlimited      bytes"}, 700),
    ],
)
def test_the_limits_of_a_container_or_process_count(tmp_path, monkeypatch, files, free):
    usual = {"meminfo": "MemAvailable: 8000 kB", "self/status": "VmData:\t300 kB\nRssAnon:\t100 kB"}
    for name, text in (usual | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_memory(torch.device("cpu")) == free << 10


def test_a_gpu_s_free_memory_includes_torch_s_cache(monkeypatch):
    for name, value in {"mem_get_info": (1, 80), "memory_reserved": 70, "memory_allocated": 10}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert memory.free_memory(torch.device("cuda")) == 61


LIMITED = """
import re, resource, torch, sbnconv, sbnconv._recalibrate.job
from tests.recalibrate.support import assert_statistics
from torch import nn

def build():
    torch.manual_seed(0)
    wide = nn.Conv2d(1, 64, 1), nn.BatchNorm2d(64), nn.ReLU()
    return nn.Sequential(*wide, nn.Conv2d(64, 2, 1), nn.BatchNorm2d(2))

model, x = build(), torch.randn(256, 1, 64, 64) + torch.linspace(-3, 3, 256).view(-1, 1, 1, 1)
usual = resource.getrlimit(resource.RLIMIT_DATA)
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (160 << 20), usual[1]))
sbnconv.recalibrate(model, x)
resource.setrlimit(resource.RLIMIT_DATA, usual)
torch.optim.swa_utils.update_bn([x], expected := build())
assert_statistics(model, expected, 1e-3)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the data segment so")
def test_under_a_real_limit_that_one_layer_s_input_exceeds():
    subprocess.run([sys.executable, "-c", LIMITED], cwd=ROOT, check=True, timeout=300)

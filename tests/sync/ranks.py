"""Long-lived worker processes that tests use as ranks, because importing torch takes seconds."""

import contextlib
import datetime
import itertools
import multiprocessing.connection
import os
import sys
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sbnconv._sync import selection, training
from tests.sync.primitives import primitives_on_the_cpu, sums_rounded_as_on_cuda

_PATIENCE = 300  # seconds; only a hang should reach it, however loaded the machine


class Target(NamedTuple):
    """Where a test runs, and the value of SBNCONV_BACKEND."""

    device: str = "cpu"
    backend: str = "auto"
    transport: str = "gloo"
    without_triton: bool = False  # as on a GPU that lacks it


class Pool:
    def __init__(self, folder, environment):
        self._folder, self._environment = folder, environment
        self._workers = []
        self._jobs = itertools.count()

    def run(self, world_size, function, *args, target=Target(), **kwargs):  # noqa: B008
        """Each rank's result, in a fresh process group. With `world_size=1` there is no group at all."""
        if target.transport == "nccl" and not 1 < world_size <= torch.cuda.device_count():
            pytest.skip("NCCL needs several ranks with a GPU each")
        while len(self._workers) < world_size:
            self._start_worker()
        pipes = [pipe for _, pipe in self._workers[:world_size]]
        store = str(self._folder / f"store{next(self._jobs)}")
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send((rank, world_size, store, target, function, args, kwargs))
            results = {}
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                for pipe in multiprocessing.connection.wait(waiting, _PATIENCE) or pytest.fail(
                    "a rank hangs"
                ):
                    succeeded, results[pipe] = pipe.recv()
                    if not succeeded:
                        pytest.fail(f"rank {pipes.index(pipe)}: {results[pipe]}", pytrace=False)
        except BaseException:
            self.close()  # the other ranks may be waiting for the one that failed
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start_worker(self):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        loopback = {"linux": {"GLOO_SOCKET_IFNAME": "lo"}}.get(sys.platform, {})
        with mock.patch.dict(os.environ, {**loopback, **self._environment}):
            process.start()
        theirs.close()
        self._workers.append((process, ours))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def forget_choices():
    """For tests that change what the choice of a backend reads."""
    training._plans.clear()
    selection._in_graphs.clear()


@contextlib.contextmanager
def fresh_auto(device):
    """`auto` takes this device for a GPU, and has checked nothing yet."""
    with mock.patch.multiple(selection, _GPU=device, _verdicts={}), mock.patch.dict(os.environ):
        forget_choices()
        os.environ["SBNCONV_BACKEND"] = "auto"
        yield


@contextlib.contextmanager
def _without_triton(device):
    with (
        primitives_on_the_cpu() if device == "cpu" else contextlib.nullcontext(),
        mock.patch.multiple(selection, _GPU=device, _launcher=lambda: "it is left out"),
    ):
        yield


def _serve(pipe):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    while True:
        job = pipe.recv()
        try:
            with mock.patch.dict(os.environ), warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*self-check")
                reply = True, _run_job(*job)
        except BaseException:  # pytest's own failures are not Exceptions
            reply = False, traceback.format_exc()
        pipe.send(reply)


def _run_job(rank, world_size, store, target, function, args, kwargs):
    os.environ["SBNCONV_BACKEND"] = target.backend
    if target.device == "cuda":
        torch.cuda.set_device(rank if target.transport == "nccl" else 0)
    if world_size > 1:
        dist.init_process_group(
            target.transport,
            store=dist.FileStore(store, -1),
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=_PATIENCE / 2),
        )
        dist.barrier()
    torch.manual_seed(0)
    forget_choices()
    with (
        _without_triton(target.device) if target.without_triton else contextlib.nullcontext(),
        sums_rounded_as_on_cuda(),
    ):
        result = function(*args, **kwargs)
    if dist.is_initialized():
        dist.barrier()  # a rank that leaves early would break the others' connections
        dist.destroy_process_group()
    return result

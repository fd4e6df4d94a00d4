"""Training under DDP, FSDP2, torch.compile, checkpointing and the profiler."""

import importlib
import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from sbnconv.nn import SyncBatchNorm, make_process_group
from tests.sync.models import assert_same_state, plain_twin, small_net
from tests.sync.ranks import rank
from tests.sync.reference import Case, assert_close, check


def train_beside_twin(wrapped, twin, device, forwards=1):
    """Three steps of `wrapped` on this rank's share, and of `twin` on the whole batch."""
    batches = torch.randn(3, forwards, dist.get_world_size(), 3, 2, 6, 6, dtype=torch.float64)
    for model, steps in ((wrapped, batches[:, :, rank()].to(device)), (twin, batches.flatten(2, 3))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in steps:
            optimizer.zero_grad()
            sum(model(batch).exp().mean() for batch in step).backward()
            optimizer.step()


@pytest.mark.parametrize("world_size", [2, 3])
def test_ddp_reaches_the_weights_of_one_process(on_devices, world_size):
    on_devices(world_size, _ddp)


def test_ddp_with_a_frozen_layer_and_two_forwards_before_one_backward(on_devices):
    on_devices(2, _ddp, frozen=True, forwards=2)


def _ddp(device, frozen=False, forwards=1):
    model = small_net(device)
    model[1].train(not frozen)
    twin = plain_twin(model)
    train_beside_twin(DistributedDataParallel(model), twin, device, forwards)
    assert_same_state(model.state_dict(), twin.state_dict())


def test_ddp_with_two_forwards_of_layers_that_have_no_peers(on_ranks):
    on_ranks(2, _ddp_with_groups_of_one)


def _ddp_with_groups_of_one():
    model = DistributedDataParallel(small_net(process_group=make_process_group(1)))
    x = torch.randn(3, 2, 6, 6, dtype=torch.float64)
    twin = plain_twin(model.module)
    for net in (model, twin):
        (net(x) * net(x + 1)).sum().backward()
    assert_close(model.module[0].weight.grad, twin[0].weight.grad, "gradient")


def test_fsdp2(on_ranks):
    on_ranks(2, _fsdp2)


def _fsdp2():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, init_device_mesh

    model, mesh = small_net(), init_device_mesh("cpu", (2,))
    twin = plain_twin(model)
    fully_shard(model[6], mesh=mesh)
    train_beside_twin(fully_shard(model, mesh=mesh), twin, "cpu")
    state = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}
    assert_same_state(state, twin.state_dict())


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_compiles_a_whole_graph_on_two_ranks(on_devices):
    on_devices(2, _compiled, Case([(4, 3, 5, 5)] * 2, residual=True, relu=True, steps=2), "inductor")


@pytest.mark.parametrize(
    "case",
    [
        Case([(2, 3, 4), (0, 3, 4)], torch.float64, options={"affine": False, "momentum": None}, steps=2),
        Case([(2, 3, 4), (3, 3, 4)], residual=True, relu=True),
        Case([(2, 3, 4), (3, 3, 2)], torch.bfloat16, layout="channel_last", options={"eps_mode": "clamp"}),
    ],
    ids=["an empty rank", "fused", "channel_last"],
)
@pytest.mark.parametrize("eager_rank", [None, 1])
def test_compiled_ranks_mix_with_each_other_and_with_eager_ones(on_ranks, case, eager_rank):
    on_ranks(2, _compiled, case, "aot_eager", eager_rank=eager_rank)


def _compiled(case, compiler, device="cpu", eager_rank=None):
    torch.compiler.reset()
    wrap = None if rank() == eager_rank else torch.compile(backend=compiler, fullgraph=True)
    # These skip set-up that pays off only for larger programs, and takes half a minute.
    quick = {"compile_threads": 1, "cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": False}
    with importlib.import_module("torch._inductor.config").patch(quick):
        check(case, device, wrap=wrap)


def test_a_compiled_ddp_model_with_changing_batch_sizes(on_ranks):
    on_ranks(2, _compiled_ddp)


def _compiled_ddp():
    torch.compiler.reset()
    model = small_net()
    twin = plain_twin(model)
    compiled = DistributedDataParallel(
        torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    )
    for size in (2, 5, 3):
        batch = torch.randn(2, size, 2, 6, 6, dtype=torch.float64)
        compiled(batch[rank()]).exp().mean().backward()
        twin(batch.flatten(0, 1)).exp().mean().backward()
    assert_close(model[0].weight.grad, twin[0].weight.grad, "gradient")
    assert_same_state(model.state_dict(), twin.state_dict())


def test_a_compiled_first_layer_makes_the_same_exchanges_as_an_eager_one(on_ranks):
    on_ranks(2, _compiled_first_layer)


def _compiled_first_layer():
    torch.compiler.reset()
    layer, twin, batches = SyncBatchNorm(3), torch.nn.BatchNorm1d(3), torch.randn(2, 2, 4, 3)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if rank() == 0 else layer
    for batch in batches:
        y = call(batch[rank()])
        y.sum().backward()
        assert_close(y, twin(batch.flatten(0, 1)).chunk(2)[rank()], "output")


def test_layers_that_differ_only_in_path_share_one_compiled_graph(monkeypatch):
    monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    torch.compiler.reset()
    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return graph

    for path in ("block1.bn", "block2.bn"):
        layer = SyncBatchNorm(3)
        layer._sbnconv_path = path
        torch.compile(layer, backend=count_graphs, fullgraph=True)(torch.randn(2, 3))
    assert len(graphs) == 1


def test_the_ranks_are_still_checked_under_compile(on_ranks):
    on_ranks(2, _compiled_and_out_of_step)


def _compiled_and_out_of_step():
    torch.compiler.reset()
    os.environ["SBNCONV_CHECK_RANKS"] = "120"
    layer = SyncBatchNorm(3)
    layer._sbnconv_path = f"bn{rank()}"
    with pytest.raises(RuntimeError, match="out of step"):
        torch.compile(layer, backend="eager")(torch.randn(2, 3))


def test_activation_checkpointing(on_devices):
    on_devices(2, _checkpointed)


def _checkpointed(device):
    model, batch = small_net(device), torch.randn(2, 3, 2, 6, 6, dtype=torch.float64)
    x, all_x = batch[rank()].to(device).requires_grad_(), batch.flatten(0, 1).requires_grad_()
    plain_twin(model)(all_x).exp().sum().backward()
    checkpoint(model, x, use_reentrant=False).exp().sum().backward()
    assert_close(x.grad, all_x.grad.chunk(2)[rank()], "gradient")


def test_the_profiler_shows_each_phase(on_ranks):
    forward = ["statistics", "exchange", "normalize"]
    backward = ["backward_reduce", "backward_exchange", "backward_elementwise"]
    assert on_ranks(2, _profiled)[0] == [f"sbnconv::{phase}" for phase in forward + backward]


def _profiled():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        SyncBatchNorm(3)(torch.randn(2, 3, requires_grad=True)).sum().backward()
    return [event.name for event in profile.events() if event.name.startswith("sbnconv")]

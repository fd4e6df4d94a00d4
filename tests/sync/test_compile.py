"""Training under torch.compile."""

import importlib
import os
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sbnconv
from sbnconv._sync import operators
from sbnconv._sync.backend import KernelSignature, State
from sbnconv._sync.layout import dense, laid_out
from sbnconv._sync.running import Running
from sbnconv.nn import SyncBatchNorm, SyncBatchNorm2d
from tests.sync.models import assert_same_state, plain_twin, small_net
from tests.sync.operators import intercepted_launches
from tests.sync.ranks import rank
from tests.sync.reference import Case, assert_close, check

pytestmark = pytest.mark.slow
PRIMITIVES = ["statistics", "normalize", "backward_reduce", "backward_elementwise"]
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


def quick_inductor(**options):
    """Skips set-up that pays off only for larger programs, and takes half a minute."""
    quick = {"compile_threads": 1, "cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": False}
    return importlib.import_module("torch._inductor.config").patch(quick | options)


@pytest.mark.parametrize(
    "case",
    [
        Case([(2, 3, 4), (0, 3, 4)], torch.float64, options={"affine": False, "momentum": None}, steps=2),
        Case([(2, 3, 4), (3, 3, 4)], relu=True),
        Case([(2, 3, 4), (3, 3, 2)], torch.bfloat16, layout="channel_last", options={"eps_mode": "clamp"}),
    ],
    ids=["an empty rank", "fused", "channel_last"],
)
def test_a_compiled_rank_mixes_with_an_eager_one(on_ranks, case):
    on_ranks(2, _compiled, case, "aot_eager", eager_rank=0)


def _compiled(case, compiler, device="cpu", eager_rank=None):
    torch.compiler.reset()
    wrap = None if rank() == eager_rank else torch.compile(backend=compiler, fullgraph=True)
    with quick_inductor():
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


def test_a_compiled_first_layer_makes_the_same_exchanges_as_an_eager_one_in_any_group(on_ranks):
    on_ranks(2, _compiled_first_layer)


def _compiled_first_layer():
    torch.compiler.reset()
    layer, twin = SyncBatchNorm(3), torch.nn.BatchNorm1d(3)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if rank() == 0 else layer
    for layer.process_group in (dist.group.WORLD, dist.new_group(), None):
        batch = torch.randn(2, 4, 3)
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

    for path in ("first", "second"):
        layer = sbnconv.convert(torch.nn.ModuleDict({path: torch.nn.BatchNorm1d(3)}))[path]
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


@needs_compiler
def test_inductor_compiles_a_whole_graph_that_keeps_the_kernels(on_kernels):
    on_kernels(2, _kernels_in_a_graph)


def _kernels_in_a_graph(device):
    names = []

    def note(launch, run, *args):
        names.append(launch._kernel.fn.__name__)
        run(*args)

    with intercepted_launches(note):
        _compiled(
            Case([(2, 3, 4, 4), (3, 3, 4, 4)], layout="channels_last", residual=True, relu=True, steps=2),
            "inductor",
            device,
        )
    assert names == ["welford", "merge_and_normalize", "reduce_gradient", "input_gradient"] * 2


@needs_compiler
def test_inductor_keeps_its_layout_between_convolutions(on_devices):
    on_devices(2, _generated_code)


def _generated_code(device):
    from torch._inductor.utils import run_and_get_code

    torch.compiler.reset()
    layers = [torch.nn.Conv2d(4, 4, 3), SyncBatchNorm2d(4), torch.nn.ReLU(), torch.nn.Conv2d(4, 4, 3)]
    model, batch = torch.nn.Sequential(*layers).to(device), torch.randn(2, 2, 4, 8, 8)
    twin, compiled, seen = plain_twin(model), torch.compile(model, fullgraph=True), []

    def watching(arrange):
        return lambda tensor, *args: seen.append(tensor) or arrange(tensor, *args)

    with quick_inductor(force_layout_optimization=True):
        _, sources = run_and_get_code(lambda: compiled(batch[rank()].to(device)).sum().backward())
        model.zero_grad()
        twin(batch.flatten(0, 1).double())
        with mock.patch.multiple(operators, dense=watching(dense), laid_out=watching(laid_out)):
            compiled(batch[rank()].to(device)).sum().backward()
    # The four operators get x, and two of them dy, in the layout that the convolutions use.
    assert [x.is_contiguous(memory_format=torch.channels_last) for x in seen] == [True] * 6
    code = "".join(sources)
    assert set(re.findall(r"= torch.ops.sbnconv.(\w+).default\(", code)) == set(PRIMITIVES)
    twin(batch.flatten(0, 1).double()).sum().backward()
    dist.all_reduce(model[0].weight.grad)
    assert_close(model[0].weight.grad, twin[0].weight.grad, "gradient", 1e-4)
    assert_same_state(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("inside", [True, False], ids=["checkpoint in the graph", "graph in the checkpoint"])
def test_checkpointing_counts_a_batch_once(on_ranks, world_size, inside):
    on_ranks(world_size, _checkpointed, world_size, inside)


def _checkpointed(world_size, inside):
    torch.compiler.reset()
    model, batch = small_net()[1:2], torch.randn(world_size, 3, 4, 2, 2, dtype=torch.float64)
    compiler = "inductor" if inside and world_size > 1 and shutil.which("g++") else "aot_eager"
    twin, compile = plain_twin(model), torch.compile(backend=compiler, fullgraph=True)
    x, all_x = batch[rank()].requires_grad_(), batch.flatten(0, 1).requires_grad_()

    def block(x):
        return model(x).sin()

    with quick_inductor():
        if inside:
            y = compile(lambda x: checkpoint(block, x, use_reentrant=False))(x)
        else:
            y = checkpoint(compile(block), x, use_reentrant=False)
        y.sum().backward()
    twin(all_x).sin().sum().backward()
    assert_close(x.grad, all_x.grad.chunk(world_size)[rank()], "gradient")
    assert_same_state(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("world_size", [1, 2])
def test_an_overflow_stays_out_of_a_compiled_layers_statistics(on_ranks, world_size):
    on_ranks(world_size, _overflow)


def _overflow():
    torch.compiler.reset()
    layer, x = SyncBatchNorm(2), torch.randn(4, 2)
    x[0, 0] = torch.inf if rank() == 0 else 0
    assert not torch.compile(layer, backend="aot_eager", fullgraph=True)(x)[:, 0].isfinite().any()
    assert (layer.running_mean[0], layer.running_var[0]) == (0, 1)
    assert layer.running_mean[1] != 0


def test_the_operators_keep_their_promises_to_the_compiler():
    x, z, dy = torch.randn(3, 2, 3, 4, 4).unbind()
    weight, bias, mean, var = torch.rand(4, 3).unbind()
    state = State(
        weight.clone(), bias.clone(), Running(mean.clone(), var.clone(), torch.tensor(1), 0.1), None
    )
    call = operators.Registered.of("torch", KernelSignature.of(x, z, state, True, 1), False).call
    statistics = (x, torch.ones(1, dtype=torch.float64), False, call)
    forward = (x, z, torch.ops.sbnconv.statistics(*statistics), *state.vectors(), 0.1, 1e-5, False, call)
    y, table = torch.ops.sbnconv.normalize(*forward)
    backward = (dy, x, y, table, call)
    sums = torch.ops.sbnconv.backward_reduce(*backward)[0]
    calls = [statistics, forward, backward, (dy, True, x, sums, table, call)]
    for name, arguments in zip(PRIMITIVES, calls, strict=True):
        torch.library.opcheck(getattr(torch.ops.sbnconv, name), arguments)

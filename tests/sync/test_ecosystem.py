"""Training under DDP, FSDP2, torch.func and the profiler."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sbnconv._sync import exchange
from sbnconv.nn import SyncBatchNorm, make_process_group
from tests.sync.models import assert_same_state, plain_twin, small_net
from tests.sync.ranks import rank
from tests.sync.reference import assert_close

pytestmark = pytest.mark.slow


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


def test_fsdp2_in_bfloat16_trains_and_evaluates(on_ranks):
    on_ranks(2, _fsdp2_in_bfloat16)


def _fsdp2_in_bfloat16():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import init_device_mesh

    model, x = small_net(dtype=torch.float32), torch.randn(2, 8, 2, 6, 6)
    twin = plain_twin(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model(x[rank()]).sum().backward()
    twin(x.flatten(0, 1).double())
    assert_close(model.eval()(x[0]), twin.eval()(x[0].double()), "output")


def test_the_profiler_shows_each_phase(on_ranks):
    forward = ["statistics", "exchange", "normalize"]
    backward = ["backward_reduce", "backward_exchange", "backward_elementwise"]
    assert on_ranks(2, _profiled)[0] == [f"sbnconv::{phase}" for phase in forward + backward]


def _profiled():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        SyncBatchNorm(3)(torch.randn(2, 3, requires_grad=True)).sum().backward()
    return [event.name for event in profile.events() if event.name.startswith("sbnconv")]


@pytest.mark.parametrize("compiled", [False, True])
def test_join_trains_on_even_inputs_and_raises_on_every_rank_on_uneven_ones(on_ranks, compiled):
    on_ranks(2, _joined, compiled)


def _joined(compiled):
    torch.compiler.reset()
    net = small_net()
    twin = plain_twin(net)
    model = DistributedDataParallel(
        torch.compile(net, backend="aot_eager", fullgraph=True) if compiled else net
    )
    with model.join():
        train_beside_twin(model, twin, "cpu")
    assert_same_state(net.state_dict(), twin.state_dict())
    with pytest.raises(RuntimeError, match="exhausted"):
        _train_in_join(model, 1 + rank())


def test_a_rank_with_no_batch_at_all_in_a_join_is_an_error_too(on_ranks):
    on_ranks(2, _joined_at_once)


def _joined_at_once():
    model = DistributedDataParallel(small_net())
    with mock.patch.object(exchange, "_JOIN_SECONDS", 0.2), model.join():
        if rank() == 1:
            with pytest.raises(RuntimeError, match="rank 0 did not arrive"):
                model(torch.randn(2, 2, 6, 6, dtype=torch.float64))
            model._match_all_reduce_for_bwd_pass()  # A real rank would exit here, and so release the other.


def _train_in_join(model, batches, **options):
    with model.join(**options):
        for _ in range(batches):
            model(torch.randn(2, 2, 6, 6, dtype=torch.float64)).sum().backward()


def test_a_join_that_has_ended_or_that_synchronises_nothing_is_no_obstacle(on_ranks):
    on_ranks(2, _after_a_join)


def _after_a_join():
    model = DistributedDataParallel(small_net())
    twin = plain_twin(model.module)
    _train_in_join(model.eval(), 1 + rank())
    _train_in_join(model.eval(), 1, enable=False)
    _train_in_join(model.eval(), 1)
    torch.manual_seed(0)  # the ranks have drawn different amounts
    train_beside_twin(model.train(), twin, "cpu")
    assert_same_state(model.module.state_dict(), twin.state_dict())


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_torch_func_in_training_is_a_clear_error(on_ranks, world_size, transform):
    on_ranks(world_size, _transformed, transform)


def _transformed(name):
    layer, x = SyncBatchNorm(3), torch.randn(4, 3, 3)
    transform = {
        "grad": torch.func.grad(lambda x: layer(x).square().sum()),
        "vmap": torch.func.vmap(layer),
        "jvp": lambda x: torch.func.jvp(layer, (x,), (x,))[1],
    }[name]
    with pytest.raises(RuntimeError, match=r"SyncBatchNorm\(3\) cannot train under torch.func.*eval\(\)"):
        transform(x)
    assert not layer.running_mean.any()
    layer.eval()
    assert transform(x).shape == x.shape


def test_alone_torch_func_still_does_what_it_does_for_torchs_layer():
    def ensemble(layer_class):
        layers = [layer_class(3), layer_class(3)]
        state = torch.func.stack_module_state(layers)
        y = torch.func.vmap(lambda state, x: torch.func.functional_call(layers[0], state, x))(state, x)
        return (
            y,
            state[1],
            torch.func.grad(lambda x: layer_class(3, track_running_stats=False)(x)[0, 0])(x[0]),
        )

    x = torch.randn(2, 4, 3)
    torch.testing.assert_close(ensemble(SyncBatchNorm), ensemble(torch.nn.BatchNorm1d), rtol=0, atol=0)

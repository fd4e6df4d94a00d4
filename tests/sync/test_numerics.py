"""The layer against whole-batch BatchNorm in float64, on every backend."""

import inspect
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sbnconv.nn import SyncBatchNorm
from tests.sync.ranks import Target, rank
from tests.sync.reference import Case, assert_close, check

pytestmark = pytest.mark.slow

UNEVEN = [(2, 3, 4, 4), (3, 3, 5, 3)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = ["contiguous", "channels_last", "channel_last", "strided", "cropped_channels_last", "unaligned"]

CASES = {
    "alone": Case([(4, 3, 5, 5)], steps=2),
    "two ranks": Case(UNEVEN, steps=3),
    "three ranks": Case([(1, 5, 7, 7), (4, 5, 2, 9), (2, 5, 1, 1)], steps=2),
    "cumulative average": Case(UNEVEN, steps=3, options={"momentum": None}),
    "momentum of 1": Case(UNEVEN, options={"momentum": 1}),
    "not affine": Case(UNEVEN, options={"affine": False}),
    "not tracking": Case(UNEVEN, options={"track_running_stats": False}),
    "large eps": Case(UNEVEN, torch.float64, options={"eps": 0.3}),
    "2-D": Case([(5, 70), (9, 70)]),
    "3-D": Case([(2, 3, 11), (1, 3, 8)]),
    "3-D channels-last": Case([(2, 3, 11), (1, 3, 8)], layout="channels_last"),
    "5-D": Case([(2, 3, 2, 3, 4), (1, 3, 3, 1, 2)]),
    "5-D channels-last": Case([(2, 8, 2, 3, 4), (1, 8, 3, 1, 2)], layout="channels_last"),
    "6-D channel_last": Case([(2, 3, 2, 1, 2, 3)] * 2, layout="channel_last"),
    "one channel": Case([(3, 1, 5, 5), (7, 1, 1, 1)]),
    "several splits, planar": Case([(47, 2, 7, 7), (3, 2, 56, 56)], torch.float16, torch.float32),
    "a plane larger than a tile": Case([(3, 2, 777), (2, 2, 4100)]),
    "several splits, interleaved": Case([(3, 72, 7, 7), (1, 72, 9, 9)], layout="channels_last"),
    "odd channels": Case([(3, 67, 5, 3), (1, 67, 2, 2)], torch.bfloat16, layout="channels_last"),
    "one value on each rank": Case([(1, 4), (1, 4), (1, 4)], torch.float64),
    "one value in all": Case([(1, 4, 1, 1), (0, 4, 1, 1)], torch.float64, steps=2),
    "an empty rank": Case([(0, 3, 4, 4), (3, 3, 4, 4), (2, 3, 0, 4)], residual=True, relu=True),
    "an empty rank, channels-last": Case([(3, 3, 4, 4), (0, 3, 4, 4)], layout="channels_last"),
    "all ranks empty": Case([(0, 3, 4, 4), (0, 3, 2, 2)], steps=2),
    "empty and alone": Case([(0, 3)]),
    "relu alone": Case(UNEVEN, relu=True),
    "relu alone, channels-last": Case(UNEVEN, torch.float16, layout="channels_last", relu=True),
    "relu alone, unaligned": Case(UNEVEN, layout="unaligned", relu=True),
    "relu alone, not affine": Case(UNEVEN, relu=True, options={"affine": False}),
    "a large layer beside a small one": Case([(3, 2, 2777), (2, 2, 5)], relu=True, steps=2),
    "a large layer, fused": Case([(5, 2, 60, 60)] * 2, residual=True, relu=True, options={"momentum": None}),
    "a large layer, interleaved": Case([(4200, 3), (0, 3)], relu=True),
    "tall tiles": Case([(700, 24), (3, 24)], torch.float16, torch.float32, relu=True),
    "the first rank empty": Case([(0, 3, 4, 4), (3, 3, 4, 4)], steps=2),
    "a constant channel": Case(UNEVEN, spread=(0.0, 1.0, 1.0), gradient_tolerance=1e-4),
    "residual alone": Case(UNEVEN, residual=True),
    "z and dy channels-last": Case(UNEVEN, other_layout="channels_last", residual=True, relu=True),
    "z and dy contiguous": Case(UNEVEN, layout="channels_last", other_layout="contiguous", residual=True),
    "autocast": Case(UNEVEN, torch.bfloat16, torch.float32, autocast=True, residual=True, relu=True),
    "autocast to bfloat16, float16 buffers": Case(UNEVEN, torch.bfloat16, torch.float16, autocast=True),
    "autocast to float16, bfloat16 buffers": Case(
        UNEVEN, torch.float16, torch.bfloat16, autocast=True, options={"momentum": None}
    ),
}
if "bias" in inspect.signature(torch.nn.BatchNorm1d).parameters:
    CASES["no bias"] = Case(UNEVEN, options={"bias": False})


@pytest.mark.parametrize("name", CASES)
def test_matches_the_whole_batch(on_backends, name):
    on_backends(len(CASES[name].shapes), check, CASES[name])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fused", [False, True])
def test_layouts(on_backends, layout, fused):
    on_backends(2, check, Case(UNEVEN, layout=layout, residual=fused, relu=fused))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_types(on_backends, dtype, layout):
    on_backends(2, check, Case([(2, 8, 4, 4), (3, 8, 2, 2)], dtype, layout=layout, residual=True, relu=True))


@pytest.mark.parametrize("world_size", [1, 3])
def test_clamp_has_its_true_gradient_on_both_sides_of_eps(on_backends, world_size):
    shapes, options = [(3, 2, 4, 4)] * world_size, {"eps_mode": "clamp", "eps": 0.01}
    on_backends(world_size, check, Case(shapes, torch.float64, spread=(0.01, 1.0), options=options))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_mean_of_ten_thousand_with_a_spread_of_one(on_own_backends, layout):
    # float32 resolves 1e4 to 1e-3. Only the input's gradient is allowed an error of that size.
    shapes = [(4, 3, 16, 16), (2, 3, 9, 9)]
    case = Case(shapes, layout=layout, mean=1e4, options={"momentum": 1.0}, gradient_tolerance=1e-3)
    on_own_backends(2, check, case)


def test_torchs_primitives_lose_no_more_than_the_rounding_of_such_a_mean(on_native):
    on_native(2, _large_mean)


def _large_mean(device):
    x = torch.randn(2, 4, 3, 16, 16) + 1e4
    expected = torch.nn.BatchNorm2d(3).double()(x.flatten(0, 1).double()).chunk(2)[rank()]
    assert_close(SyncBatchNorm(3, device=device)(x[rank()].to(device)), expected, "output", 1e-3)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_half_model_with_more_values_than_half_can_count(on_backends, layout):
    on_backends(2, _large_half_batch, layout)


def _large_half_batch(layout, device):
    # The interpreter is slow, so each layout gets the cheapest such shape.
    channels, side = (16, 184) if layout == "channels_last" else (1, 264)
    whole = (torch.randn(2, 1, channels, side, side) * 2 + 3).half()
    layer = SyncBatchNorm(channels, momentum=1.0).half().to(device)
    x = whole[rank()].to(device)
    x = x.contiguous(memory_format=torch.channels_last) if layout == "channels_last" else x
    y = layer(x.requires_grad_())
    y.backward(x.detach() / 64)

    reference = torch.nn.BatchNorm2d(channels, momentum=1.0).double()
    all_x = whole[:, 0].double().requires_grad_()
    all_y = reference(all_x)
    all_y.backward(all_x.detach() / 64)
    assert_close(y[0], all_y[rank()], "output")
    assert_close(x.grad[0] * 64, all_x.grad[rank()] * 64, "input gradient")
    assert_close(layer.running_var, reference.running_var, "running variance")


@pytest.mark.parametrize("shape", [(2**21, 2), (1, 2, 2**21)], ids=["interleaved", "planar"])
def test_long_sums_do_not_drift_on_the_portable_backend(monkeypatch, shape):
    monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    x, layer = torch.randn(shape), SyncBatchNorm(2, momentum=1.0)
    layer(x)
    assert_close(layer.running_var, x.double().transpose(0, 1).flatten(1).var(1), "running variance")


LARGE = [(22, 512, 7, 7), (3, 512, 19, 19)]
LARGE_CASES = {
    "float32": Case(LARGE, mean=3.0),
    "fused": Case(LARGE, torch.float64, residual=True, relu=True),
    "autocast": Case(LARGE, torch.bfloat16, torch.float32, autocast=True),
    "channels-last": Case(
        [(9, 32, 48, 48), (7, 32, 60, 60)], layout="channels_last", mean=1.0, residual=True
    ),
    "channels-last, a large mean": Case(LARGE, layout="channels_last", mean=1e4, gradient_tolerance=1e-3),
    "one channel": Case([(9, 1, 256, 256), (1, 1, 9, 9)], torch.float64),
    "a large mean": Case(LARGE, mean=1e4, options={"momentum": 1.0}, gradient_tolerance=1e-3),
}


@pytest.mark.parametrize("name", LARGE_CASES)
def test_activations_larger_than_the_cache_on_the_portable_backend(on_ranks, name):
    on_ranks(2, check, LARGE_CASES[name], target=Target("cpu", "torch"))


@pytest.mark.parametrize("name", ["a large layer beside a small one", "a large layer, interleaved"])
def test_layers_too_large_to_pool_the_ranks_in_every_program(on_kernels, name):
    on_kernels(2, _pooled_apart, CASES[name])


def _pooled_apart(case, device):
    with mock.patch("sbnconv._sync.cuda.tiling._HOST_BOUND_BYTES", 0):
        check(case, device)


def test_without_centring_a_moderate_mean_costs_less_than_in_torchs_layer(monkeypatch):
    monkeypatch.setenv("SBNCONV_BACKEND", "torch")
    x = (torch.randn(32, 16, 56, 56) + 15).contiguous(memory_format=torch.channels_last)
    exact = torch.nn.BatchNorm2d(16).double()(x.double())
    ours, torchs = ((layer(x) - exact).abs().max() for layer in (SyncBatchNorm(16), torch.nn.BatchNorm2d(16)))
    assert ours < torchs


def test_nan_reaches_every_rank_through_the_relu_and_stays_in_its_channel(on_backends):
    on_backends(2, _nan_on_one_rank)


def _nan_on_one_rank(device):
    x = torch.randn(3, 2, 4, device=device)
    if rank() == 1:
        x[1, 0, 2] = torch.nan
    y = SyncBatchNorm(2, fuse_relu=True, device=device)(x)
    assert y[:, 0].isnan().all()
    assert y[:, 1].isfinite().all()


@pytest.mark.parametrize("world_size", [1, 2])
def test_an_eps_of_zero_trains_and_a_constant_channel_gives_the_bias(on_backends, world_size):
    on_backends(world_size, _no_eps, world_size)


def _no_eps(world_size, device):
    whole = torch.randn(world_size, 8, 2)
    whole[:, :, 1] = 0.3
    x = whole[rank()].to(device).requires_grad_()
    y = SyncBatchNorm(2, eps=0, device=device)(x)
    y.exp().sum().backward()
    varied = whole[:, :, 0].double()
    assert_close(y[:, 0], (varied[rank()] - varied.mean()) / varied.std(correction=0), "output")
    assert not y[:, 1].any()
    assert x.grad.isfinite().all()


def test_a_wider_residual_widens_the_output_as_addition_does(on_backends):
    on_backends(1, _wider_residual)


def _wider_residual(device):
    x, z = torch.randn(4, 3, 5).bfloat16(), torch.randn(4, 3, 5)
    y = SyncBatchNorm(3, fuse_relu=True, device=device)(x.to(device), z.to(device))
    assert y.dtype == torch.float32
    assert_close(y, (torch.nn.BatchNorm1d(3).double()(x.double()) + z).relu(), "output", 2**-6)


@st.composite
def cases(draw):
    channels, extra_axes = draw(st.integers(1, 5)), draw(st.integers(0, 3))
    shape = st.tuples(st.integers(0, 4), st.just(channels), *[st.integers(1, 4)] * extra_axes)
    options = {
        "affine": st.booleans(),
        "momentum": st.sampled_from([None, 0.1]),
        "eps_mode": st.sampled_from(["plus", "clamp"]),
        "eps": st.sampled_from([0.01, 1.0]),
    }
    return Case(
        draw(st.lists(shape, min_size=2, max_size=3)),
        torch.float64,
        layout=draw(st.sampled_from(LAYOUTS)),
        residual=draw(st.booleans()),
        relu=draw(st.booleans()),
        options=draw(st.fixed_dictionaries(options)),
    )


@settings(max_examples=12)
@given(case=cases())
def test_any_combination_of_shapes_and_options(on_backends, case):
    on_backends(len(case.shapes), check, case)


def test_ranks_may_use_different_backends(on_kernels):
    on_kernels(2, _portable_on_rank_zero)


def _portable_on_rank_zero(device):
    with pytest.MonkeyPatch.context() as patch:
        if rank() == 0:
            patch.setenv("SBNCONV_BACKEND", "torch")
        check(Case(UNEVEN, residual=True, relu=True, steps=2), device)


def test_auto_synchronises_on_the_cpu(on_ranks):
    on_ranks(3, check, CASES["three ranks"], target=Target("cpu", "auto"))


@pytest.mark.parametrize("residual", [False, True])
def test_saved_tensors_may_come_back_in_another_layout(on_backends, residual):
    on_backends(2, _offloaded, residual)


def _offloaded(residual, device):
    def offloading(layer):
        def call(x, z):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
                return layer(x, z)

        return call

    check(Case(UNEVEN, layout="channels_last", residual=residual, relu=True), device, wrap=offloading)

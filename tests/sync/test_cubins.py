"""The kernels as a GPU would get them: compiled from the launcher's own arguments, and counted."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.layer_common import RESNET50_LAYERS
from sbnconv._sync.backend import Running
from sbnconv._sync.cuda.launcher import INTERPRETED
from sbnconv._sync.cuda.tiling import Tiling
from tests.sync.cubins import cuobjdump, launch_step, recorded_launches, resources

pytestmark = pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET is set")

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FORWARD = ["welford", "pack_moments", "merge_moments", "normalize"]
BACKWARD = ["reduce_gradient", "pack_gradient", "merge_gradient", "input_gradient"]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def shape_for_each_tiling(dtype):
    shapes = [shape for size in range(1, 200) for shape in ((2, 3, size, 1), (2, size, 1, 1))]
    return {Tiling.of(meta(*shape, dtype=dtype)): shape for shape in shapes}.values()


def distinct(launches):
    return {id(launch.compiled): launch for launch in launches}.values()


def assert_sound(launches):
    assert launches
    for launch in distinct(launches):
        usage = resources(launch.compiled)
        assert usage["STACK"] == usage["LOCAL"] == 0, f"{launch.name} spills: {usage}"
        assert "atom." not in launch.compiled.asm["ptx"], f"{launch.name} uses atomics"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_tiling_compiles_without_spills_or_atomics(capability, dtype):
    with recorded_launches(capability) as launches:
        for shape, fused in itertools.product(shape_for_each_tiling(dtype), (False, True)):
            launch_step(shape, dtype, fused=fused)
    assert_sound(launches)


@pytest.mark.parametrize("layer_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kind_of_layer_compiles_without_spills_or_atomics(capability, layer_dtype):
    vector, counter = meta(8, dtype=layer_dtype), meta(dtype=torch.long)
    parameters = [(vector, vector), (vector, None), (None, None)]
    buffers = [None, Running(vector, vector, counter, 0.1), Running(vector, vector, counter, None)]
    with recorded_launches(capability) as launches:
        for (weight, bias), running in itertools.product(parameters, buffers):
            launch_step((2, 8, 4, 4), layer_dtype, weight=weight, bias=bias, running=running)
    assert_sound(launches)


@pytest.mark.parametrize("capability", [80, 90])
def test_sizes_never_cause_a_compilation(capability):
    with recorded_launches(capability) as launches:
        for shape in [(1, 1, 8, 1), (0, 16, 4, 4), (32, 64, 56, 56), (3, 1, 2**20, 2**16)]:
            launch_step(shape, torch.float16)
    assert len(distinct(launches)) == len(FORWARD + BACKWARD)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("capability", [80, 90])
def test_aligned_resnet_shapes_move_128_bits_at_a_time(capability, dtype):
    with recorded_launches(capability) as launches:
        for (channels, side), channels_last, fused in itertools.product(
            RESNET50_LAYERS, *[(False, True)] * 2
        ):
            if channels_last or side * side * dtype.itemsize % 16 == 0:
                launch_step((32, channels, side, side), dtype, channels_last=channels_last, fused=fused)
    walkers = [launch for launch in distinct(launches) if "x" in launch.arguments]
    assert len(walkers) == 12
    for launch in walkers:
        lines = launch.compiled.asm["ptx"].splitlines()
        wide = [line for line in lines if "ld.global.v4.b32" in line or "st.global.v4.b32" in line]
        tile_bytes = launch.arguments["ROWS"] * launch.arguments["COLS"] * dtype.itemsize
        threads = 32 * launch.compiled.metadata.num_warps
        assert len(wide) * 16 * threads >= activations(launch) * tile_bytes, launch.name
    # Disassembly is slow, so only one confirms that the assembler keeps what the PTX asks for.
    assert "LDG.E.128" in cuobjdump(walkers[0].compiled, "--dump-sass")


def activations(launch):
    """Each is read or written exactly once by a kernel that takes it."""
    return sum(
        isinstance(argument, torch.Tensor) and argument.dim() == 4 for argument in launch.arguments.values()
    )


@pytest.mark.parametrize(("fused", "traffic"), [(False, (3, 5)), (True, (4, 7))])
def test_four_launches_each_way_and_traffic_at_the_floor(fused, traffic):
    with recorded_launches() as launches:
        launch_step((32, 64, 56, 56), torch.float16, fused=fused)
    assert [launch.name for launch in launches] == FORWARD + BACKWARD
    assert (sum(map(activations, launches[:4])), sum(map(activations, launches[4:]))) == traffic


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_few_channels_still_fill_a_large_gpu(channels_last):
    with recorded_launches() as launches:
        launch_step((32, 3, 512, 512), torch.float16, channels_last=channels_last)
    assert min(launch.programs for launch in launches if activations(launch)) >= 4 * 132  # an H100 has 132

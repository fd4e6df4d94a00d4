"""The kernels as a GPU would get them: compiled from the launcher's own arguments, and counted."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.layer_common import RESNET50_LAYERS
from sbnconv._sync.cuda.launcher import INTERPRETED, store_kernel
from sbnconv._sync.cuda.tiling import Schedule
from sbnconv._sync.running import UNTRACKED, Running
from tests.sync.cubins import cuobjdump, float64_instructions, launch_step, recorded_launches, resources

pytestmark = pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET is set")

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FUSIONS = ["", "relu", "add relu"]
SMALL = ["welford", "merge_and_normalize"], ["reduce_gradient", "input_gradient"]
LARGE = (
    ["welford", "pack_moments", "merge_moments", "normalize"],
    ["reduce_gradient", "pack_gradient", "input_gradient"],
)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def shape_for_each_schedule(dtype):
    shapes = {}
    for size, batch in itertools.product(range(1, 200), (1, 40, 1500, 2**20)):
        for shape in ((batch, 3, size, 1), (batch, size, 1, 1)):
            schedule = Schedule.of(meta(*shape, dtype=dtype), 2)
            shapes[schedule._replace(splits=schedule.splits > 1, merges_inline=None)] = shape
    return list(shapes.values())


def distinct(launches):
    return {id(launch.compiled): launch for launch in launches}.values()


def activations(launch):
    """Each is read or written exactly once by a kernel that takes it."""
    return sum(
        isinstance(argument, torch.Tensor) and argument.dim() == 4 for argument in launch.arguments.values()
    )


def assert_sound(launches):
    assert launches
    for launch in distinct(launches):
        usage = resources(launch.compiled)
        assert usage["STACK"] == usage["LOCAL"] == 0, f"{launch.name} spills: {usage}"
        assert "atom." not in launch.compiled.asm["ptx"], f"{launch.name} uses atomics"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)  # one of each size
def test_every_schedule_compiles_without_spills_or_atomics(dtype):
    """Fusions and GPUs take turns, and begin elsewhere for each type: all pairs would take too long."""
    turns = itertools.cycle(itertools.product((80, 90), FUSIONS))
    for shape, (capability, fused) in zip(
        shape_for_each_schedule(dtype), itertools.islice(turns, DTYPES.index(dtype), None), strict=False
    ):
        with recorded_launches(capability) as launches:
            launch_step(shape, dtype, fused=fused)
        assert_sound(launches)


@pytest.mark.slow
@pytest.mark.parametrize(("layer_dtype", "capability"), list(zip(DTYPES, [80, 90] * 2, strict=True)), ids=str)
def test_every_kind_of_layer_compiles_without_spills_or_atomics(layer_dtype, capability):
    vector, counter = meta(8, dtype=layer_dtype), meta(dtype=torch.long)
    parameters = [(vector, vector), (vector, None), (None, None)]
    buffers = [Running(vector, vector, counter, None), UNTRACKED, Running(vector, vector, None, 0.1)]
    with recorded_launches(capability) as launches:
        for (weight, bias), running, batch in zip(parameters, buffers, (2, 9999, 2), strict=True):
            launch_step(
                (batch, 8, 4, 4), layer_dtype, weight=weight, bias=bias, running=running, ranks=min(batch, 9)
            )
        store_kernel((layer_dtype,) * 3 + (torch.long,), vector.device)(
            Running(vector, vector, counter, 0.1), vector, vector
        )
    assert_sound(launches)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 8, 1024])
def test_any_number_of_ranks_compiles_without_spills_or_atomics(ranks):
    with recorded_launches(90) as launches:
        launch_step((2, 64, 4, 4), torch.float16, channels_last=True, ranks=ranks)
    assert_sound(launches)


@pytest.mark.slow
def test_one_compiled_form_fits_every_call_of_a_variant():
    """A direct launch reuses the first call's, so Triton must choose the same for all the others."""
    memory = torch.empty(2**16, dtype=torch.float16)
    with recorded_launches(80) as launches:
        for shapes in ([(1, 1, 8, 1), (0, 16, 4, 4), (3, 17, 8, 2)], [(16, 1, 48, 48), (17, 1, 48, 48)]):
            for offset, shape in enumerate(shapes):
                x = memory[offset:][: torch.Size(shape).numel()].view(shape)
                vector, counter = memory[offset:][: shape[1]], torch.zeros(3, dtype=torch.long)[offset]
                running = Running(vector, vector, counter, [0.1, None, 1][offset], increment=offset % 2)
                launch_step(
                    shape,
                    x.dtype,
                    x=x,
                    fused="add relu",
                    ranks=2 if len(shapes) == 3 else 9,
                    weight=vector,
                    bias=vector,
                    running=running,
                )
    owners = {launch.owner for launch in launches}
    assert len(owners) == len(distinct(launches)) == sum(map(len, SMALL + LARGE))


@pytest.mark.slow
def test_once_a_layer_fills_the_gpu_its_size_never_causes_a_compilation():
    with recorded_launches(80) as launches:
        for shape in [(64, 64, 56, 56), (33, 64, 96, 96), (3, 64, 2**14, 2**16)]:
            launch_step(shape, torch.float16)
    assert len(distinct(launches)) == sum(map(len, LARGE))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "capability"), [(torch.float16, 80), (torch.float32, 90)], ids=str)
def test_aligned_resnet_shapes_move_128_bits_at_a_time(capability, dtype):
    with recorded_launches(capability) as launches:
        for shape, channels_last in itertools.product([(2, 512, 28, 28), (32, 64, 112, 112)], (False, True)):
            launch_step(shape, dtype, channels_last=channels_last, fused=FUSIONS[1 + channels_last])
    walkers = [launch for launch in distinct(launches) if "x" in launch.arguments]
    assert {launch.name for launch in walkers} == {*SMALL[0], *SMALL[1], "normalize"}
    for launch in walkers:
        lines = launch.compiled.asm["ptx"].splitlines()
        wide = [line for line in lines if "ld.global.v4.b32" in line or "st.global.v4.b32" in line]
        tile_bytes = launch.arguments["ROWS"] * launch.arguments["COLS"] * dtype.itemsize
        threads = 32 * launch.compiled.metadata.num_warps
        assert len(wide) * 16 * threads >= activations(launch) * tile_bytes, launch.name
    # Disassembly is slow, so only one confirms that the assembler keeps what the PTX asks for.
    assert "LDG.E.128" in cuobjdump(walkers[0].compiled, "--dump-sass")


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "channels_last"), [(2, False), (2, True), (64, True)])
def test_float64_only_converts_packets_and_never_touches_an_activation(batch, channels_last):
    vector = meta(64)
    layer = {
        "weight": vector,
        "bias": vector,
        "running": Running(vector, vector, meta(dtype=torch.long), 0.1),
    }
    with recorded_launches(89) as launches:  # a consumer card
        launch_step((batch, 64, 56, 56), torch.float16, channels_last=channels_last, ranks=8, **layer)
    for launch in launches:
        once, in_loops = float64_instructions(launch.compiled)
        assert in_loops == 0, launch.name
        assert once <= 32, launch.name


@pytest.mark.slow
def test_the_count_of_float64_instructions_sees_them():
    with recorded_launches(89) as launches:
        launch_step((2, 64, 56, 56), torch.float64)
    assert all(float64_instructions(launch.compiled)[1] > 0 for launch in launches if activations(launch))


@pytest.mark.parametrize(("fused", "traffic"), [("", (3, 5)), ("relu", (3, 5)), ("add relu", (4, 7))])
@pytest.mark.parametrize(("batch", "kernels"), [(2, SMALL), (64, LARGE)], ids=["small", "large"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_launches_and_traffic_at_the_floor(fused, traffic, batch, kernels, channels_last):
    with recorded_launches() as launches:
        launch_step((batch, 64, 56, 56), torch.float16, channels_last=channels_last, fused=fused, ranks=8)
    assert [launch.name for launch in launches] == kernels[0] + kernels[1]
    forward, backward = launches[: len(kernels[0])], launches[len(kernels[0]) :]
    assert (sum(map(activations, forward)), sum(map(activations, backward))) == traffic


@pytest.mark.parametrize("ranks", [2, 5, 9, 1024])
@pytest.mark.parametrize("channels_last", [False, True])
def test_no_program_gets_an_empty_tile_and_no_pass_more_than_four_launches(ranks, channels_last):
    for (channels, side), batch in itertools.product(RESNET50_LAYERS, (1, 2, 8, 32, 256)):
        with recorded_launches() as launches:
            launch_step(
                (batch, channels, side, side), torch.float16, channels_last=channels_last, ranks=ranks
            )
        forward = [launch.name for launch in launches].index("reduce_gradient")
        assert max(forward, len(launches) - forward) <= 4
        for arguments in (launch.arguments for launch in launches):
            if "ROWS" in arguments:
                assert (arguments["splits"] - 1) * arguments["ROWS"] < arguments["rows"]
            if "RANKS" in arguments:
                assert ranks <= arguments["RANKS"] < 2 * ranks
            if "SPLITS" in arguments:
                assert arguments["SPLITS"] == launches[0].arguments["splits"] > 1


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_few_channels_still_fill_a_large_gpu(channels_last):
    with recorded_launches() as launches:
        launch_step((32, 3, 512, 512), torch.float16, channels_last=channels_last)
    assert min(launch.programs for launch in launches if activations(launch)) >= 4 * 132  # an H100 has 132

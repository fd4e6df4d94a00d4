import copy
import shutil
import sys
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import sbnconv
from sbnconv import nn as sync
from sbnconv._caller import from_command_line
from sbnconv._checkpoint import count_devices, read_checkpoint
from sbnconv._convert import ConvertOptions, convert_file
from sbnconv._layers import Goal
from sbnconv._source import Source
from tests.checkpoint.files import saved_as
from tests.convert import foreign
from tests.convert.test_live import Tweaked, classes, sample
from tests.equality import assert_same
from tests.helpers import SAMPLES, cli, cli_error, cli_json, load, save

BUILD = f"{SAMPLES / 'shapes.py'}:build"


def double(_module, _args, output):
    return output * 2


@st.composite
def layers(draw):
    timm_layers = pytest.importorskip("timm.layers")
    kinds = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.InstanceNorm2d]
    kinds += [sync.SyncBatchNorm2d, timm_layers.BatchNormAct2d]
    layer = draw(st.sampled_from(kinds))(
        3,
        momentum=draw(st.sampled_from([0.1, None])),
        affine=draw(st.booleans()),
        track_running_stats=draw(st.booleans()),
    )
    extras = [
        lambda: layer.eval(),
        lambda: layer.half(),
        lambda: layer.to("meta"),
        lambda: layer.requires_grad_(False),
        lambda: layer.register_forward_hook(double),
        lambda: layer.register_buffer("mask", torch.ones(2), persistent=False),
        lambda: setattr(layer, "norm_layer", type(layer)),
        lambda: setattr(layer, "callback", layer.zero_grad),
        lambda: layer.affine and prune.identity(layer, "weight"),
    ]
    for index in sorted(draw(st.sets(st.integers(0, len(extras) - 1)))):
        extras[index]()
    return layer


def parents(children):
    return st.one_of(
        st.lists(children, min_size=1, max_size=3).map(lambda modules: nn.Sequential(*modules)),
        children.map(lambda shared: nn.ModuleDict({"a": shared, "b": shared})),
        children.map(nn.DataParallel),
    )


@pytest.mark.slow
@settings(max_examples=50)
@given(
    model=st.recursive(layers(), parents, max_leaves=5),
    to=st.sampled_from(["sync", "plain", "torch-sync"]),
    zipped=st.booleans(),
)
def test_converting_a_file_equals_converting_what_it_loads(tmp_path_factory, model, to, zipped):
    folder = tmp_path_factory.getbasetemp()
    path = save({"model": model, "epoch": 3}, folder / "in.pt", _use_new_zipfile_serialization=zipped)
    request = ConvertOptions(Goal(to), folder / "out.pt", force=True)
    expected = load(path)
    if to == "plain" and nn.SyncBatchNorm in classes(model):
        with from_command_line(), pytest.raises(sbnconv.SbnconvError, match="--input"):
            convert_file(Source(path), request)
        return
    with warnings.catch_warnings(action="ignore"):
        sbnconv.convert(expected["model"], to)
    convert_file(Source(path), request)
    assert_same(expected, load(folder / "out.pt"))
    again = convert_file(Source(folder / "out.pt"), ConvertOptions(Goal(to)))
    assert again.output is None
    assert all(layer.action == "kept" for layer in again.layers)


def test_default_names_report_and_round_trip(tmp_path):
    path = shutil.copy(SAMPLES / "shapes.pt", tmp_path / "model.pth.tar")
    report = cli_json("convert", path)
    assert report["output"] == {"path": str(tmp_path / "model.sync.pth.tar"), "format": "torch-zip"}
    assert report["layers"][-1] == {
        "name": "head.bn",
        "class": "torch.nn.modules.batchnorm.BatchNorm1d",
        "channels": 32,
        "action": "converted",
        "reason": "to sbnconv.nn.SyncBatchNorm1d",
    }
    back = cli_json("convert", report["output"]["path"], "--to", "plain")["output"]["path"]
    assert_same(sample(), load(back))
    assert path.read_bytes() == (SAMPLES / "shapes.pt").read_bytes()


def test_several_models_and_the_rest_of_a_cuda_checkpoint(tmp_path):
    model = sample()
    state = {"model": model, "ema": {"net": sample()}, "optimizer": torch.optim.Adam(model.parameters())}
    path = save(state, tmp_path / "in.pt", "cuda:1")
    report = cli_json("convert", path, "--exclude", "head")
    assert [layer["name"] for layer in report["layers"] if layer["action"] == "kept"] == [
        "model.head.bn",
        "ema.net.head.bn",
    ]
    assert count_devices(read_checkpoint(tmp_path / "in.sync.pt").root) == report["devices"] == {"cuda:1": 52}

    cli_json("convert", path, "--key", "ema", "--device", "cpu", "--force")
    loaded = load(tmp_path / "in.sync.pt")
    assert (classes(loaded["model"])[0], classes(loaded["ema"]["net"])[0]) == (
        nn.BatchNorm2d,
        sync.SyncBatchNorm2d,
    )
    assert loaded["optimizer"].param_groups[0]["params"][0] is next(loaded["model"].parameters())
    assert "Choose one of: model, ema.net" in cli_error("convert", path, "--key", "teacher")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.compile, torch.fx.symbolic_trace])
def test_layers_inside_compiled_and_traced_models(tmp_path, wrap):
    cli_json("convert", save(wrap(sample()), tmp_path / "in.pt"))
    assert classes(load(tmp_path / "in.sync.pt")) == [sync.SyncBatchNorm2d] * 3 + [sync.SyncBatchNorm1d]


def test_a_subclass_is_kept_in_a_file_but_one_converted_live_converts_back(tmp_path):
    [layer] = cli_json("convert", save(Tweaked(3), tmp_path / "a.pt"))["layers"]
    assert layer["action"] == "kept"
    assert "forward" in layer["reason"]
    cli_json("convert", save(sbnconv.convert(Tweaked(3)), tmp_path / "b.pt"), "--to", "plain")
    assert_same(Tweaked(3), load(tmp_path / "b.plain.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("to", ["sync", "plain"])
@pytest.mark.parametrize("family", foreign.LAYERS)
def test_foreign_files_load_without_their_packages(tmp_path, monkeypatch, family, to):
    images = torch.randn(4, 3, 6, 6)
    with foreign.installed() as define:
        model = nn.Sequential(nn.Conv2d(3, 4, 1), foreign.LAYERS[family](define, 4))
        model._norm_layer = type(model[1])
        model(images)
        expected = model.eval()(images)
        path = save(model, tmp_path / "in.pt")
    monkeypatch.setitem(sys.modules, type(model[1]).__module__, None)  # in case it is installed
    with pytest.raises(ModuleNotFoundError):
        load(path)
    cli_json("convert", path, "--to", to, "--input", "1,3,6,6")
    loaded = load(tmp_path / f"in.{to}.pt")
    assert torch.equal(loaded(images), expected)
    assert type(loaded[1]) is (sync.SyncBatchNorm2d if to == "sync" else nn.BatchNorm2d)
    if to == "plain":
        assert vars(loaded[1]).keys() == vars(nn.BatchNorm2d(4)).keys()


def test_synchronized_batchnorm_pytorch_wrapper_and_clamp(tmp_path):
    with foreign.installed() as define:
        wrapper = define("my_project.lib.sync_batchnorm.replicate.DataParallelWithCallback", nn.DataParallel)
        layers = [nn.Conv2d(2, 2, 1), foreign.vacancy(define, 2), foreign.vacancy(define, 2)]
        model = wrapper(nn.Sequential(*layers))
        path = save(foreign.with_attributes(model, device_ids=[0, 1], dim=0), tmp_path / "in.pt", "cuda:0")
    assert "--eps-mode clamp" in cli("convert", path, "--dry-run").stdout
    assert (
        "still needs Synchronized-BatchNorm-PyTorch"
        in cli("convert", path, "--dry-run", "--exclude", "1").stdout
    )
    assert list(tmp_path.iterdir()) == [path]

    cli_json("convert", path, "--eps-mode", "clamp")
    loaded = load(tmp_path / "in.sync.pt", map_location="cpu")
    assert (type(loaded), loaded.device_ids, loaded.module[1].eps_mode) == (
        sync.DataParallel,
        [0, 1],
        "clamp",
    )
    cli_json("convert", path, "--to", "plain", "--device", "cpu")
    on_cpu = load(tmp_path / "in.plain.pt")
    assert type(on_cpu) is nn.DataParallel
    assert on_cpu(torch.randn(2, 2, 2, 2)).shape == (2, 2, 2, 2)


def test_fused_apex_layers_stay_fused(tmp_path):
    with foreign.installed() as define:
        path = save(foreign.apex(define, 3, fuse_relu=True, channel_last=True).eval(), tmp_path / "in.pt")
    assert cli_json("convert", path, "--to", "plain")["layers"][0]["action"] == "kept"
    cli_json("convert", path)
    x = torch.randn(2, 5, 3)
    torch.testing.assert_close(load(tmp_path / "in.sync.pt")(x), (x / (1 + 1e-5) ** 0.5).relu())


def test_layers_from_old_timm_load_in_todays(tmp_path):
    timm_layers = pytest.importorskip("timm.layers")
    with foreign.installed() as define:
        old = define("timm.models.layers.norm_act.BatchNormAct2d", timm_layers.BatchNormAct2d)
        path = save(old(3), tmp_path / "in.pt")
    cli_json("convert", path, "--to", "plain")
    assert_same(timm_layers.BatchNormAct2d(3), load(tmp_path / "in.plain.pt"))


def test_input_gives_ranks_in_a_wrapped_cuda_file(tmp_path):
    model = nn.DataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(sample().train()))
    path = save({"net": foreign.with_attributes(model, device_ids=[0])}, tmp_path / "in.pt", "cuda:0")
    assert "--input" in cli_error("convert", path, "--to", "plain")
    cli_json("convert", path, "--to", "plain", "--input", "1x3x32x32")
    loaded = load(tmp_path / "in.plain.pt", map_location="cpu")["net"]
    assert loaded.device_ids == [0]
    assert_same(sample().train(), loaded.module)


def test_weights_alone_are_explained_and_copied_only_on_request(tmp_path):
    path = shutil.copy(SAMPLES / "shapes_ddp.pt", tmp_path / "in.pt")
    report = cli_json("convert", path)
    assert report["note_codes"] == ["weights-only", "needs-model"]
    assert {layer["action"] for layer in report["layers"]} == {"kept"}
    assert list(tmp_path.iterdir()) == [path]
    cli_json("convert", path, "--device", "cpu")
    assert_same(load(path, map_location="cpu"), torch.load(tmp_path / "in.sync.pt", weights_only=True))


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "cuda"])
def test_model_builds_loads_converts_and_saves_whole(tmp_path, device):
    out = tmp_path / "out.pt"
    moved = ["--device", device] if device else []
    cli_json("convert", SAMPLES / "shapes_ddp.pt", "--model", BUILD, "-o", out, *moved)
    assert list(count_devices(read_checkpoint(out).root)) == ["cuda:0" if device else "cpu"]
    assert_same(sbnconv.convert(sample()), load(out, map_location="cpu").eval())
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("name", ["sharded", "torch-distributed", "torchscript", "pt2"])
def test_formats_that_are_only_read_say_so(tmp_path, name):
    path = saved_as(name, tmp_path)
    assert [layer["action"] for layer in cli_json("convert", path)["layers"]] == ["kept"]
    assert "cannot be rewritten" in cli_error("convert", path, "-o", tmp_path / "out.pt")


class Holder:
    """Like the EMA helpers that are not modules."""

    def __init__(self, model):
        self.average = copy.deepcopy(model)
        self.model = model


def small():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))


def test_key_takes_any_name_of_a_shared_model(tmp_path):
    model = small()
    path = save({"ema": Holder(model), "model": model}, tmp_path / "in.pt")
    report = cli_json("convert", path, "--key", "model")
    assert [layer["name"] for layer in report["layers"]] == ["model.1"]
    result = load(report["output"]["path"])
    assert result["ema"].model is result["model"]
    assert type(result["model"][1]) is sync.SyncBatchNorm2d
    assert type(result["ema"].average[1]) is nn.BatchNorm2d


@pytest.mark.slow
def test_key_goes_on_into_a_whole_model(tmp_path):
    model = load(SAMPLES / "shapes.pt")
    path = save({"ema": torch.optim.swa_utils.AveragedModel(model)}, tmp_path / "in.pt")
    report = cli_json("convert", path, "--model", BUILD, "--key", "ema.module")
    assert_same(model.state_dict(), load(report["output"]["path"]).state_dict())


def test_ranks_are_found_under_a_key_into_a_model(tmp_path):
    model = nn.ModuleDict({"net": nn.SyncBatchNorm.convert_sync_batchnorm(small())})
    path = save(model, tmp_path / "in.pt")
    report = cli_json("convert", path, "--key", "net", "--to", "plain", "--input", "2x3x2x2")
    assert type(load(report["output"]["path"]).net[1]) is nn.BatchNorm2d


def test_layers_inside_other_objects_are_named(tmp_path):
    model = small()
    model.ema = Holder(model)
    report = cli_json("convert", save(model, tmp_path / "in.pt"))
    actions = {layer["name"]: layer["action"] for layer in report["layers"]}
    assert actions == {"1": "converted", "ema.average.1": "kept"}


def test_device_reaches_wrappers_outside_the_key(tmp_path):
    wrapped = nn.DataParallel(small())
    wrapped.device_ids = [0, 1]
    path = save({"model": small(), "ema": wrapped}, tmp_path / "in.pt", "cuda:0")
    report = cli_json("convert", path, "--key", "model", "--device", "cpu")
    assert load(report["output"]["path"])["ema"].device_ids == []


def test_a_whole_ddp_model_from_a_gpu_runs_on_the_cpu(tmp_path):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model, images = nn.parallel.DistributedDataParallel(small()).eval(), torch.randn(2, 3, 2, 2)
        expected = model(images)
        vars(model).update(device_ids=[0], output_device=0, device_type="cuda", device=torch.device("cuda:0"))
        report = cli_json("convert", save(model, tmp_path / "in.pt", "cuda:0"), "--device", "cpu")
        assert torch.equal(load(report["output"]["path"])(images), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_a_program_is_not_called_weights(tmp_path):
    torch.jit.trace(small().eval(), torch.randn(1, 3, 2, 2)).save(tmp_path / "in.pt")
    (layer,) = cli_json("convert", tmp_path / "in.pt")["layers"]
    assert "TorchScript" in layer["reason"]


def test_a_class_from_a_file_with_a_space_in_its_name(tmp_path):
    with foreign.installed() as define:
        path = save(define("my models.Net", nn.Sequential)(nn.BatchNorm1d(2)), tmp_path / "my model.pt")
        result = load(cli_json("convert", path)["output"]["path"])
    assert (type(result).__module__, type(result[0])) == ("my models", sync.SyncBatchNorm1d)


def test_a_path_that_cannot_be_looked_up():
    assert "cannot be read" in cli_error("convert", "x" * 300, "--model", BUILD)


def test_modules_that_share_a_large_registry_are_refused(tmp_path):
    wide = nn.Sequential(*[nn.Identity()] * 1000)
    path = save(nn.Sequential(*(copy.copy(wide) for _ in range(300))), tmp_path / "in.pt")
    assert "limit" in cli_error("convert", path)


def test_models_under_keys_that_read_alike_are_all_converted(tmp_path):
    path = save({("fold", 0): small(), ("fold", 1): small()}, tmp_path / "in.pt")
    result = load(cli_json("convert", path)["output"]["path"])
    assert [type(model[1]) for model in result.values()] == [sync.SyncBatchNorm2d] * 2


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("SYNC", "sync"),
        ("SyncBN", "sync"),
        ("SyncBatchNorm", "sync"),
        ("BatchNorm2d", "plain"),
        ("bn", "plain"),
        ("torch_sync", "torch-sync"),
        ("torch.nn.SyncBatchNorm", "torch-sync"),
        ("Same", "same"),
    ],
)
def test_to_goes_by_its_usual_names(tmp_path, name, to):
    report = cli_json("convert", save(small(), tmp_path / "in.pt"), "--to", name, "--device", "cpu")
    assert report["output"]["path"] == str(tmp_path / f"in.{to}.pt")


def test_a_name_that_could_mean_two_kinds_is_refused():
    assert "Choose sync, plain or torch-sync" in cli_error("convert", SAMPLES / "shapes.pt", "--to", "torch")


def test_to_same_moves_and_unwraps_any_mix_of_layers_and_changes_no_class(tmp_path):
    with foreign.installed() as define:
        layers = [nn.BatchNorm2d(2), nn.SyncBatchNorm(2), sync.SyncBatchNorm1d(2), foreign.apex(define, 2)]
        model = nn.Sequential(*layers, Tweaked(2))
        model.norm_layer = type(model[3])
        path = save(nn.DataParallel(model), tmp_path / "in.pt", "cuda:0")
        assert cli_json("convert", path, "--to", "same")["output"] is None
        report = cli_json("convert", path, "--to", "same", "--device", "cpu", "--strip-prefix")
        assert {layer["action"] for layer in report["layers"]} == {"kept"}
        assert_same(model, load(tmp_path / "in.same.pt"))


def test_to_same_on_weights_gives_no_advice_about_classes(tmp_path):
    out = tmp_path / "out.pt"
    report = cli_json("convert", SAMPLES / "shapes_ddp.pt", "--to", "same", "--strip-prefix", "-o", out)
    assert not any("--model" in note for note in report["notes"])
    assert out.exists()


@pytest.mark.parametrize(
    ("device", "device_ids"), [("cuda:0", [0, 1]), ("cuda:1", []), ("mps", []), ("cpu", [])]
)
def test_a_wrapper_never_demands_another_device_than_its_tensors_have(tmp_path, device, device_ids):
    wrapper = foreign.with_attributes(nn.DataParallel(small()), device_ids=[0, 1])
    report = cli_json("convert", save(wrapper, tmp_path / "in.pt", "cuda:0"), "--device", device)
    assert load(report["output"]["path"], map_location="cpu").device_ids == device_ids


def test_the_input_that_plain_needs_is_asked_for(tmp_path):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(small())
    report = cli_json("convert", save(model, tmp_path / "in.pt"), "--to", "plain", status=2)
    assert report["question"]["options"] == ["--input"]
    assert type(sbnconv.convert(model, "plain", inputs="2x3x2x2")[1]) is nn.BatchNorm2d

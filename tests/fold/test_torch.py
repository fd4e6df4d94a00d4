"""`sbnconv.fold` and `export --torch`: what is folded, and what the copy is like."""

import copy
import io
import pickletools
import shutil
import sys
import zipfile

import onnx
import pytest
import torch
from torch import backends, distributed, nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import sbnconv
from sbnconv import nn as sync
from tests.fold.graphs import Graph
from tests.fold.torch_models import Net, conv, fold, images, left, seasoned
from tests.helpers import SAMPLES, cli_error, cli_json, load


class Frozen(nn.Module):
    """As detectors write it."""

    def __init__(self, channels):
        super().__init__()
        for role in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(role, torch.ones(channels))

    def forward(self, x):
        scale = (self.weight * (self.running_var + 1e-3).rsqrt()).reshape(1, -1, 1, 1)
        return x * scale + (self.bias.reshape(1, -1, 1, 1) - self.running_mean.reshape(1, -1, 1, 1) * scale)


class Permute(nn.Module):
    def __init__(self, *order):
        super().__init__()
        self.order = order

    def forward(self, x):
        return x.permute(self.order)


class Padded(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(functional.pad(x, (0, 1, 0, 1)), self.weight, self.bias)


class PaddedAtOddSizes(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight, self.bias, 2, x.shape[-1] % 2)


FOLDS = {
    "grouped": lambda: [nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(4)],
    "transposed": lambda: [nn.ConvTranspose2d(4, 6, 3, 2, groups=2), nn.BatchNorm2d(6, affine=False)],
    "1-D": lambda: [nn.Flatten(2), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)],
    "3-D": lambda: [nn.Unflatten(2, (2, 3)), nn.Conv3d(4, 4, 2), nn.BatchNorm3d(4)],
    "linear": lambda: [nn.Flatten(), nn.Linear(144, 5, bias=False), nn.BatchNorm1d(5)],
    "tokens": lambda: [nn.Flatten(2), nn.Linear(36, 4), Permute(0, 2, 1), nn.BatchNorm1d(4)],
    "frozen": lambda: [conv(), Frozen(4), nn.ReLU(inplace=True)],
    "two in a row": lambda: [conv(), nn.BatchNorm2d(4), nn.BatchNorm2d(4)],
    "both sides": lambda: [nn.BatchNorm2d(4), conv(), nn.SyncBatchNorm(4)],
    "a convolution with its own forward": lambda: [Padded(4, 4, 2, bias=False), nn.BatchNorm2d(4)],
    "forwards, grouped": lambda: [nn.BatchNorm2d(4), nn.Conv2d(4, 6, 3, groups=2, padding="valid")],
    "forwards, reflected": lambda: [nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")],
    "forwards, flattened": lambda: [nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 3)],
    "forwards, pooled": lambda: [nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)],
    "bundled": lambda: [conv(), sync.SyncBatchNorm2d(4), conv(), sync.SyncBatchNorm(4, frozen=True)],
    "channels last": lambda: [nn.Linear(6, 5), sync.SyncBatchNorm(5, channel_last=True)],
}
STAYS = {
    "padding": lambda: [nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1)],
    "same padding": lambda: [nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding="same")],
    "padding in its own forward": lambda: [nn.BatchNorm2d(4), Padded(4, 4, 2)],
    "padding at other sizes": lambda: [nn.BatchNorm2d(4), PaddedAtOddSizes(4, 4, 2)],
    "transposed, forwards": lambda: [nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 3)],
    "another axis": lambda: [nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(4), nn.Linear(4, 4)],
    "no statistics": lambda: [nn.BatchNorm2d(4, track_running_stats=False), conv()],
    "an activation": lambda: [nn.BatchNorm2d(4), nn.ReLU(inplace=True), conv()],
}


@pytest.mark.parametrize("name", FOLDS)
def test_folds(name):
    model = nn.Sequential(*FOLDS[name]())
    folded = fold(model, images())
    assert [type(each) for each in folded] == [
        nn.Identity if hasattr(each, "running_var") else type(each) for each in model
    ]


@pytest.mark.parametrize("name", STAYS)
def test_stays(name):
    fold(nn.Sequential(*STAYS[name]()), images(), kept=["0"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_types_memory_format_and_frozen_parameters_are_kept(dtype):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4)).requires_grad_(False)
    folded = fold(model.to(dtype, memory_format=torch.channels_last), images().to(dtype))
    assert {(each.dtype, each.requires_grad) for each in folded.parameters()} == {(dtype, False)}
    assert folded[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_a_layer_becomes_the_activation_that_it_held():
    from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d

    layers = {
        nn.SiLU: BatchNormAct2d(4, act_layer=nn.SiLU, drop_layer=nn.Dropout2d),
        nn.PReLU: sync.SyncBatchNormAct2d(4, act_layer=nn.PReLU),
        nn.GELU: FrozenBatchNormAct2d(4, act_layer=nn.GELU),
        nn.ReLU: sync.SyncBatchNorm(4, fuse_relu=True),
        nn.Identity: BatchNormAct2d(4, apply_act=False),
    }
    folded = fold(nn.Sequential(*(each for layer in layers.values() for each in (conv(), layer))), images())
    assert list(map(type, folded[1::2])) == list(layers)
    fold(nn.Sequential(BatchNormAct2d(4), conv()), images(), kept=["0"])


def test_tied_weights_are_untied():
    model = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(), conv(), nn.ReLU(), conv(), nn.BatchNorm2d(4))
    model[3].weight = model[5].weight = model[0].weight
    folded = fold(model, images())
    assert torch.equal(folded[3].weight, model[3].weight)
    assert folded[3].bias is None


class Standardised(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight / self.weight.std(), self.bias)


class WithoutBias(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight)


class Clipped(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).clamp(max=1e3)


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


COMPUTED = {
    "weight norm": lambda: parametrizations.weight_norm(conv()),
    "old weight norm": lambda: nn.utils.weight_norm(conv()),
    "spectral norm": lambda: parametrizations.spectral_norm(conv()),
    "pruned": lambda: prune.l1_unstructured(conv(), "weight", 0.5),
    "standardised": lambda: Standardised(4, 4, 1),
    "ignores its bias": lambda: WithoutBias(4, 4, 1, bias=False),
    "clipped": lambda: Clipped(4, 4, 1),
    "hooked": lambda: hooked(conv()),
    "in a hooked block": lambda: hooked(nn.Sequential(conv())),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", COMPUTED)
def test_convolutions_that_cannot_change(name):
    fold(nn.Sequential(COMPUTED[name](), nn.BatchNorm2d(4)), images(), kept=["1"])


class ClippedNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).clamp(max=1e3)


class FrozenWithSkip(Frozen):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize("layer", [ClippedNorm, FrozenWithSkip, lambda size: hooked(nn.BatchNorm2d(size))])
def test_layers_that_do_more(layer):
    fold(nn.Sequential(conv(), layer(4), conv()), images(), (images() * 1e4,), kept=["1"])


def test_a_view_that_needs_the_layers_memory_layout():
    def forward(m, x, _):
        return m.bn(m.conv(x.flatten(2)).transpose(1, 2)).relu().view(len(x), -1)

    fold(Net(forward, conv=nn.Linear(36, 5), bn=nn.BatchNorm1d(5)), images(), kept=["bn"])


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(), nn.BatchNorm2d(4))
        self.modules = list(self.body)

    def forward(self, x):
        for module in self.modules:
            x = module(x)
        return x


def test_every_reference_to_a_layer_follows():
    assert isinstance(fold(Listed(), images()).modules[1], nn.Identity)


class Kept(nn.Module):
    """Each kind of bundled layer, where none can fold."""

    def __init__(self):
        super().__init__()
        self.plain, self.any = sync.SyncBatchNorm2d(4), sync.SyncBatchNorm(4)
        self.act, self.fused = sync.SyncBatchNormAct2d(4), sync.SyncBatchNorm(4, fuse_relu=True)
        self.last, self.unused = sync.SyncBatchNorm(6, channel_last=True), sync.SyncBatchNorm(4)
        self.wrapped = sync.DataParallel(nn.Sequential(conv(), sync.SyncBatchNorm2d(4)))

    def forward(self, x):
        y = self.act(self.any(self.plain(x).tanh()).tanh())
        return self.wrapped(self.last(self.fused(y, x)).tanh())


def test_the_result_needs_nothing_of_sbnconv_and_scripts_and_exports():
    model, x = sync.DataParallel(Kept()), images()
    folded = fold(model, x, kept=["plain", "any", "act", "fused", "last", "unused"])
    assert (type(folded), type(folded.plain), type(folded.any)) == (Kept, nn.BatchNorm2d, nn.BatchNorm2d)
    torch.save(folded, file := io.BytesIO())
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    assert not [word for _, word, _ in pickletools.genops(pickled) if "sbnconv" in str(word)]
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (loaded, torch.jit.script(folded), torch.export.export(folded, (x,)).module()):
        torch.testing.assert_close(other(x), model(x))


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.use_bn, self.gives_features, self.is_bare = True, False, False
        self.stem, self.first = conv(), nn.BatchNorm2d(4)
        self.convs = nn.ModuleList(conv() for _ in range(2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(4) for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        if self.use_bn:
            x = self.first(x)
        features = self.convs[0](x.relu())
        x = self.norms[0](features).relu()
        x = self.convs[1](x) if self.is_bare else self.norms[1](self.convs[1](x))
        return (x, features) if self.gives_features else x


def test_switches_that_are_set_after_folding():
    model = Switched()
    folded = fold(model, images(), kept=["norms.0", "norms.1"])
    for each in (model, folded):
        each.gives_features = each.is_bare = True
    torch.testing.assert_close(folded(images()), model(images()))


def test_a_detector_with_a_list_of_images():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.ops import FrozenBatchNorm2d

    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), FrozenBatchNorm2d(4), nn.ReLU())
    backbone.out_channels = 4
    sizes = {"min_size": 32, "max_size": 32, "detections_per_img": 5, "score_thresh": 0}
    model = RetinaNet(backbone, 2, anchor_generator=AnchorGenerator(((16,),), ((1,),)), **sizes)
    for layer in model.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.2)
    photos = [torch.rand(3, 32, 32), torch.rand(3, 24, 32)]
    folded = sbnconv.fold(seasoned(model), (photos,))
    assert left(folded) == []
    torch.testing.assert_close(folded(photos[:1]), model.eval()(photos[:1]), rtol=1e-4, atol=1e-4)


def test_data_can_reach_layers_that_the_example_does_not():
    def forward(m, x, _):
        if x.min() > 50:
            return m.bn(m.conv(x))
        return m.other(x)

    fold(Net(forward), images(), (images() + 60,), kept=["bn"])
    fold(Net(forward), images(), (images() + 60,), data=[images() + 60])


def test_a_copy_that_differs_is_not_returned(tmp_path):
    def forward(m, x, _):
        return m.bn(m.conv(x)) * (1 + 0.001 * isinstance(m.bn, nn.BatchNorm2d))

    model = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(), Net(forward), conv(), nn.BatchNorm2d(4))
    with pytest.raises(sbnconv.SbnconvError, match=r"folding 3\.bn") as caught:
        sbnconv.fold(seasoned(model), images())
    assert not caught.value.report.ok
    assert caught.value.report.verification.max_error > caught.value.report.verification.tolerance


class TF32(TorchDispatchMode):
    """Rounds a convolution's factors as a GPU does while that switch is on."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.convolution.default and backends.cudnn.conv.fp32_precision == "tf32":
            factors = (each.contiguous().view(torch.int32) + 0x1000 & ~0x1FFF for each in args[:2])
            args = (*(each.view(torch.float32) for each in factors), *args[2:])
        return operator(*args, **(kwargs or {}))


def test_tf32_is_off_for_the_comparison_only():
    def forward(m, x, flag):
        with backends.cudnn.flags(enabled=False, allow_tf32=backends.cudnn.allow_tf32):
            return m.bn(m.conv(x))

    model = seasoned(Net(forward))
    with TF32():
        folded = sbnconv.fold(model, images())
    assert not left(folded)
    assert backends.cudnn.allow_tf32
    assert backends.cudnn.conv.fp32_precision == "tf32"


def test_a_copy_that_would_call_the_original_is_refused():
    model = Net(lambda _, x, __: model.bn(model.conv(x)))
    with pytest.raises(sbnconv.SbnconvError, match="closure"):
        sbnconv.fold(model, images())
    assert not model.bn.num_batches_tracked


def test_what_the_model_caches_from_our_inputs_is_not_in_the_copy():
    def forward(m, x, _):
        vars(m).setdefault("first", x.mean())
        return m.bn(m.conv(x)) - m.first

    assert not hasattr(sbnconv.fold(Net(forward), images()), "first")


def test_the_command(tmp_path):
    path = shutil.copy(SAMPLES / "shapes.pt", tmp_path / "model.pt")
    report = cli_json("export", "--torch", path)
    assert [(layer["action"], layer["reason"]) for layer in report["layers"]][-1] == (
        "folded",
        "into head.fc",
    )
    assert report["verification"]["max_error"] <= report["verification"]["tolerance"]
    folded, x = load(tmp_path / "model.folded.pt"), torch.randn(3, 3, 32, 32)
    assert (left(folded), folded.training) == ([], False)
    torch.testing.assert_close(folded(x), load(path).eval()(x), rtol=1e-4, atol=1e-4)
    assert "--force" in cli_error("export", "--torch", path)


@pytest.mark.parametrize(
    "flags",
    ["--onnx", "--static", "--opset 17", "--precision float16", "--outputs a", "--no-fold", "-o m.onnx"],
)
def test_options_of_onnx_are_refused(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    assert flags.split()[0] in cli_error(
        "export", "--torch", shutil.copy(SAMPLES / "shapes.pt", "m.pt"), *flags.split()
    )
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


def test_what_has_no_modules_is_refused(tmp_path):
    torch.jit.trace(conv(), images()).save(tmp_path / "traced.pt")
    g = Graph(4)
    onnx.save(g.model(g.relu(g.x)), tmp_path / "graph.onnx")
    for name in ("traced.pt", "graph.onnx"):
        assert "ONNX" in cli_error("export", "--torch", tmp_path / name, "--trust")


def test_a_model_under_ddp_with_a_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        group = distributed.group.WORLD
        layers = nn.SyncBatchNorm(4, process_group=group), nn.ReLU(), conv(), nn.BatchNorm2d(4)
        torch.save(fold(nn.Sequential(*layers), images(), kept=["0"]), io.BytesIO())
        model = sbnconv.convert(nn.Sequential(*layers), process_group=group)
        torch.save(fold(nn.parallel.DistributedDataParallel(model), images(), kept=["0"]), io.BytesIO())
    finally:
        distributed.destroy_process_group()


def test_a_module_that_did_not_run_matters_only_if_it_shares_the_layers():
    def forward(m, x, flag):
        if flag:
            return m.other(x) * len(list(m.children()))
        return m.blocks[0](x)

    block = nn.Sequential(conv(), nn.BatchNorm2d(4))
    parts = {"bn": None, "blocks": nn.ModuleList([block])}
    fold(Net(forward, **parts), images(), (images(), True))
    sharing = nn.Sequential(block[0], nn.ReLU(), block[1])
    fold(Net(forward, **parts, other=sharing), images(), (images(), True), kept=["other.2"])


def test_a_block_may_be_handed_on_but_not_taken_apart():
    def handed_on(m, x, flag):
        if flag:
            return copy.copy(m.other)(x)
        return m.other(x)

    def taken_apart(m, x, flag):
        if flag:
            block = m.other
            return block.conv(x)
        return m.other(x)

    for forward, kept in ((handed_on, []), (taken_apart, ["other.bn"])):
        block = Net(lambda m, x, _: m.bn(m.conv(x)))
        fold(Net(forward, bn=None, other=block), images(), (images(), True), kept=kept)

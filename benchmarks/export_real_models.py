"""Exports detectors, segmenters and others with the command, then compares each file again on real inputs.

python -m benchmarks.export_real_models [NAME ...]

The command gets only the model and its input. The second comparison owes nothing to sbnconv: it runs the
file with onnxruntime's optimisations on, on scikit-image's photographs or on signals taken from them.
DETR's weights are trained. The others are random, with statistics measured on the photographs.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import skimage
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.models import detection, segmentation

from benchmarks.export_common import session, silence

PHOTOGRAPHS = ("astronaut", "coffee", "chelsea", "rocket")
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
UNTRAINED = {"weights": None, "weights_backbone": None}
# Smaller than the detectors' defaults, only to save time.
SMALL = {"min_size": 256, "max_size": 256}


def photograph(name: str, height: int, width: int) -> torch.Tensor:
    pixels = skimage.transform.resize(getattr(skimage.data, name)(), (height, width))
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None].contiguous()


def normalised(name: str, height: int, width: int) -> torch.Tensor:
    return (photograph(name, height, width) - MEAN) / STD


def volume(name: str, depth: int, size: int) -> torch.Tensor:
    """A camera's pan across a photograph."""
    grey = normalised(name, size, size + depth).mean(1, keepdim=True)
    return torch.stack([grey[..., step : step + size] for step in range(depth)], 2)


def signals(name: str, lengths: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of a photograph, as 40 features over time."""
    features = normalised(name, 40, max(lengths))[0, : len(lengths)]
    return features, torch.tensor(lengths)


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), nn.BatchNorm3d(outputs), nn.ReLU())


class UNet3d(nn.Module):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for down in self.down[:-1]:
            skips.append(down(x))
            x = nn.functional.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Speaker(nn.Module):
    """A time-delay network with attentive pooling over each signal's own length."""

    def __init__(self, width=64):
        super().__init__()
        layers = [nn.Conv1d(40, width, 5, padding=2), nn.BatchNorm1d(width), nn.ReLU()]
        layers += [nn.Conv1d(width, width, 3, padding=2, dilation=2), nn.BatchNorm1d(width), nn.ReLU()]
        self.frames, self.attention = nn.Sequential(*layers), nn.Conv1d(width, width, 1)
        self.embed = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 32))

    def forward(self, features, lengths):
        frames = self.frames(features)
        padding = torch.arange(frames.shape[-1]) >= lengths[:, None, None]
        weights = self.attention(frames).masked_fill(padding, float("-inf")).softmax(-1)
        return self.embed((frames * weights).sum(-1))


def ssdlite() -> nn.Module:
    return detection.ssdlite320_mobilenet_v3_large(**UNTRAINED, num_classes=5)


def faster_rcnn() -> nn.Module:
    return detection.fasterrcnn_resnet50_fpn(**UNTRAINED, **SMALL, num_classes=5, rpn_post_nms_top_n_test=100)


def retinanet() -> nn.Module:
    model = detection.retinanet_resnet50_fpn(**UNTRAINED, **SMALL, num_classes=5)
    # Before training every score is 0.01, and nothing is ever found.
    for layer in model.head.classification_head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return model


def lraspp() -> nn.Module:
    return segmentation.lraspp_mobilenet_v3_large(**UNTRAINED)


def deeplabv3() -> nn.Module:
    return segmentation.deeplabv3_mobilenet_v3_large(**UNTRAINED)


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module] | str  # or its name on Hugging Face
    inputs: tuple[str, ...]
    calls: Callable[[], list[tuple[torch.Tensor, ...]]]


def images(make: Callable[..., torch.Tensor], *sizes: tuple[int, int]) -> Callable[[], list]:
    return lambda: [(make(name, *sizes[index % len(sizes)]),) for index, name in enumerate(PHOTOGRAPHS)]


OPEN_SIZES = images(normalised, (192, 256), (301, 451), (97, 130), (256, 256))
LENGTHS = ([200, 120, 31], [57], [333, 400], [90, 1])
MODELS = {
    "SSDlite": Model(ssdlite, ("1x3x320x320",), images(photograph, (320, 320))),
    "Faster R-CNN": Model(faster_rcnn, ("1x3x256x256",), images(photograph, (256, 256))),
    "RetinaNet": Model(retinanet, ("1x3x256x256",), images(photograph, (256, 256))),
    "LR-ASPP": Model(lraspp, ("Nx3xHxW",), OPEN_SIZES),
    "DeepLabV3": Model(deeplabv3, ("Nx3xHxW",), OPEN_SIZES),
    "DETR": Model("facebook/detr-resnet-50", ("1x3x256x320",), images(normalised, (256, 320))),
    "3-D U-Net": Model(UNet3d, ("Nx1xDxHxW",), images(volume, (16, 48), (28, 36))),
    "1-D with lengths": Model(
        Speaker,
        ("features=Nx40xT", "lengths=N:int64"),
        lambda: list(map(signals, PHOTOGRAPHS, LENGTHS)),
    ),
}


def seasoned(model: nn.Module, calls: list[tuple[torch.Tensor, ...]]) -> nn.Module:
    """With scales other than 1, and the statistics that the inputs produce."""
    layers = [layer for layer in model.eval().modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for layer in layers:
        layer.train().momentum = 1.0
        layer.weight.uniform_(0.3, 1.0)
        layer.bias.normal_(0, 0.2)
    model(*(torch.cat([x, x.flip(-1) / 2 if x.is_floating_point() else x]) for x in calls[0]))
    for layer in layers:
        layer.running_var += 0.1 * layer.running_var.mean()
    return model.eval()


def prepare(entry: Model, calls: list, folder: Path) -> tuple[nn.Module, list[str]]:
    """The model, and how to name it to the command."""
    if isinstance(entry.build, str):
        from huggingface_hub import hf_hub_download
        from transformers import AutoModelForObjectDetection

        files = [hf_hub_download(entry.build, file) for file in ("config.json", "model.safetensors")]
        source = Path(files[0]).parent
        return AutoModelForObjectDetection.from_pretrained(source).eval(), [str(source)]
    torch.manual_seed(0)
    model = seasoned(entry.build(), calls)
    torch.save(model.state_dict(), folder / "weights.pt")
    return model, [str(folder / "weights.pt"), "--model", f"{__spec__.name}:{entry.build.__name__}"]


def difference(actual: list[np.ndarray], expected: object) -> tuple[float, int, int]:
    """The largest error as a share of its output's range, and the detections matched and expected."""
    if not isinstance(expected, list):
        tensors = [leaf.numpy() for leaf in tree_leaves(expected) if isinstance(leaf, torch.Tensor)]
        pairs = zip(actual, tensors, strict=True)
        return max(float(abs(got - wanted).max() / abs(wanted).max()) for got, wanted in pairs), 0, 0
    # Detections with nearly equal scores may come in either order.
    wanted, got = (np.column_stack(list(outputs)) for outputs in (expected[0].values(), actual))
    if not len(wanted) or not len(got):
        return 0.0, 0, max(len(wanted), len(got))
    errors = (abs(wanted[:, None] - got[None]) / abs(wanted).max(0).clip(1e-9)).max(2).min(1)
    matched = errors[errors < 1e-3]
    return float(matched.max(initial=0)), len(matched), max(len(wanted), len(got))


def measure(name: str, folder: Path) -> str:
    entry, output = MODELS[name], folder / "model.onnx"
    calls = entry.calls()
    with silence():
        model, arguments = prepare(entry, calls, folder)
    arguments += [word for shape in entry.inputs for word in ("--input", shape)]
    command = [sys.executable, "-m", "sbnconv", "export", "--onnx", *arguments, "-o", str(output), "--json"]
    start = time.perf_counter()
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    print(f"{name}, {time.perf_counter() - start:.0f} s", *report["notes"], sep="\n  ", file=sys.stderr)
    if not report["ok"]:
        return f"| {name} | {report['error']} |"
    graph, results = session(output), []
    for call in calls:
        feed = {value.name: x.numpy() for value, x in zip(graph.get_inputs(), call, strict=True)}
        expected = model(*call)
        results.append(difference(graph.run(None, feed), expected))
    errors, matched, detections = zip(*results, strict=True)
    folded = sum(layer["action"] == "folded" for layer in report["layers"])
    cells = [
        name,
        ", ".join("x".join(map(str, value.shape)) for value in graph.get_inputs()),
        f"{folded} of {len(report['layers'])}",
        ", ".join(report["verification"]["unchecked"]) or "none",
        f"{max(errors):.0e}",
        f"{sum(matched)} of {sum(detections)}" if isinstance(expected, list) else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print("| Model | The file takes | Folded | Unchecked | Error / range | Detections matched |")
    print("| --- | --- | ---: | --- | ---: | ---: |")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            print(measure(name, Path(folder)), flush=True)


if __name__ == "__main__":
    main()

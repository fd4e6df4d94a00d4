"""Layers left and CPU latency after `sbnconv.fold`, beside `torch.fx`'s `fuse`.

    python -m benchmarks.fold_torch [--rounds N] [MODEL ...]

Each result is compared with the model on a photograph that the fold never saw, at another size.
"""

import argparse
import statistics
import time

import timm
import torch
import torchvision
import transformers
from torch.fx.experimental.optimization import fuse
from torch.utils._pytree import tree_leaves

import sbnconv
from benchmarks.export_common import build, silence
from benchmarks.photographs import crops

SIZE = 224


def with_statistics(model: torch.nn.Module) -> torch.nn.Module:
    """Gives a model with random weights the statistics of some photographs."""
    hooks = []

    def measure(layer, inputs):
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance + 0.1 * variance.mean())

    with torch.no_grad():
        for layer in layers(model):
            layer.weight.uniform_(0.3, 1.0)
            layer.bias.normal_(0, 0.2)
            hooks.append(layer.register_forward_pre_hook(measure))
        model.eval()(crops(4, SIZE))
    for hook in hooks:
        hook.remove()
    return model


def from_torchvision(name: str, **options) -> torch.nn.Module:
    torch.manual_seed(0)
    return with_statistics(torchvision.models.get_model(name, weights=None, weights_backbone=None, **options))


MODELS = {
    "ResNet-50": lambda: timm.create_model("resnet50.a1_in1k", pretrained=True),
    "EfficientNet-B0, torchvision": lambda: build("torchvision:efficientnet_b0", SIZE),
    "EfficientNet-B0, timm": lambda: build("timm:tf_efficientnet_b0", SIZE),
    "LR-ASPP": lambda: from_torchvision("lraspp_mobilenet_v3_large"),
    "DETR": lambda: transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50"),
    "Faster R-CNN": lambda: from_torchvision("fasterrcnn_mobilenet_v3_large_320_fpn", box_score_thresh=0),
}


def layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """A traced model may hold a layer's buffers in a bare module."""
    return [each for each in model.modules() if "running_var" in each._buffers]


def error(model: torch.nn.Module, other: torch.nn.Module, images: torch.Tensor) -> float:
    """The largest difference in any output, as a share of its range. Detections may come in any order."""
    outputs = [tree_leaves(each(images)) for each in (model, other)]
    pairs = [(a, b) for a, b in zip(*outputs, strict=True) if a.is_floating_point()]
    if isinstance(model, torchvision.models.detection.FasterRCNN):
        pairs = [(a.sort(0).values, b.sort(0).values) for a, b in pairs]
    return max(float((a - b).abs().max() / a.abs().max()) for a, b in pairs)


def latencies(models: list[torch.nn.Module], images: torch.Tensor, rounds: int) -> list[float]:
    """The median of each model's CPU time over the first one's, in the same round."""
    ratios = []
    for turn in range(rounds + 1):
        times = {}
        for model in models[:: (-1) ** turn]:
            start = time.thread_time()
            model(images)
            times[model] = time.thread_time() - start
        ratios.append([times[model] / times[models[0]] for model in models])
    return list(map(statistics.median, zip(*ratios[1:], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    images = crops(1, SIZE)
    print("| Model | Layers | Left by sbnconv | Left by fuse | Time, sbnconv | Time, fuse | Error / range |")
    print(f"| --- |{' ---: |' * 6}")
    for name in options.models:
        with silence(), torch.no_grad():
            model = MODELS[name]().eval()
            folded = sbnconv.fold(model, images)
            try:
                fused = [fuse(model)]
            except Exception:  # Symbolic tracing raises whatever the model's code does.
                fused = []
            _, ours, *theirs = latencies([model, folded, *fused], images, options.rounds)
            difference = error(model, folded, crops(4, SIZE + 32)[3:])
        left, latency = (len(layers(fused[0])), f"{theirs[0]:.2f}") if fused else ("cannot trace", "")
        cells = (
            name,
            len(layers(model)),
            len(layers(folded)),
            left,
            f"{ours:.2f}",
            latency,
            f"{difference:.0e}",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()

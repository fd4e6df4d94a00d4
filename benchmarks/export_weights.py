"""Does the bare command export a file of weights, and does the result match the model that saved them?

    python -m benchmarks.export_weights [SPEC...]

The two ResNets are pretrained. The others have random weights, and the statistics that those produce.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from typer.testing import CliRunner

from benchmarks.export_common import batchnorms_in, build, run, session
from sbnconv._cli import app

PRETRAINED = ("timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k")
FAMILIES = (
    *("torchvision:mobilenet_v2", "torchvision:mobilenet_v3_small", "torchvision:shufflenet_v2_x0_5"),
    *("torchvision:mnasnet0_5", "torchvision:regnet_x_400mf", "torchvision:efficientnet_b0"),
    *("torchvision:googlenet", "torchvision:densenet121", "timm:lcnet_035", "timm:ghostnet_050"),
    *("timm:repvgg_a0", "timm:dla46_c", "timm:ese_vovnet19b_slim_dw", "timm:selecsls42", "timm:skresnet18"),
    *("timm:resnest14d", "timm:cs3darknet_s", "timm:mobilevit_xxs", "timm:hardcorenas_a", "timm:hgnetv2_b0"),
)
TOLERANCE = 1e-3


def check(spec: str, folder: Path) -> bool:
    is_pretrained = spec in PRETRAINED
    model = (
        timm.create_model(spec.split(":")[1], pretrained=True).eval() if is_pretrained else build(spec, 96)
    )
    weights = folder / "weights.pth"
    torch.save(model.state_dict(), weights)
    weights.with_suffix(".onnx").unlink(missing_ok=True)
    report = json.loads(CliRunner().invoke(app, ["export", "--onnx", str(weights), "--json"]).stdout)
    if not report["ok"]:
        print(f"{spec:34} {report['error']}", flush=True)
        return False
    graph = session(report["output"]["path"])
    images = torch.randn(2, *graph.get_inputs()[0].shape[1:])
    with torch.no_grad():
        expected = model(images).numpy()
    error = np.abs(run(graph, images.numpy()) - expected).max() / np.abs(expected).max()
    taken_for = report["architecture"]["model"]
    left = batchnorms_in(report["output"]["path"])
    print(
        f"{spec:34} as {taken_for:34} at {images.shape[-1]}, error {error:.0e}, {left} BatchNorm left",
        flush=True,
    )
    return bool(error < TOLERANCE)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = [check(spec, Path(folder)) for spec in sys.argv[1:] or (*PRETRAINED, *FAMILIES)]
    print(f"{sum(results)} of {len(results)} match their source to {TOLERANCE:g} of its largest output")
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()

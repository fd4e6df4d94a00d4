"""Exports one small member of many model families, beside torch.onnx.export followed by onnxslim.

    python -m benchmarks.export_sweep [--alone] [timm:NAME | torchvision:NAME ...]

Each file is checked here again, apart from sbnconv's own check: at another batch size, against the model in
float64. Exits with 1 on a wrong output, a refused model, an output left unchecked, or more BatchNorm nodes
left than the peer leaves.
Latency is at batch size 1. Our file has a dynamic batch and torch's has not; the last column shows the noise.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import onnxslim
import torch

import sbnconv
from benchmarks.export_common import batchnorms_in, build, latencies, run, session, silence

# The side of the input: small, unless the family is built for one size.
FAMILIES = {
    "torchvision:resnet18": 96,
    "torchvision:resnext50_32x4d": 96,
    "torchvision:mobilenet_v2": 96,
    "torchvision:mobilenet_v3_small": 96,
    "torchvision:mnasnet0_5": 96,
    "torchvision:shufflenet_v2_x0_5": 96,
    "torchvision:efficientnet_b0": 96,
    "torchvision:regnet_y_400mf": 96,
    "torchvision:googlenet": 96,
    "torchvision:densenet121": 96,
    "timm:levit_128s": 224,
    "timm:repvgg_a0": 224,
    "timm:resnetv2_18": 96,
    "timm:mobileone_s1": 96,
    "timm:repvit_m0_9": 96,
    "timm:fastvit_t8": 96,
    "timm:repghostnet_050": 96,
    "timm:efficientvit_b0": 96,
    "timm:efficientformer_l1": 224,
    "timm:mobilevit_xxs": 128,
    "timm:mobilenetv4_conv_small": 96,
    "timm:lcnet_035": 96,
    "timm:starnet_s050": 96,
    "timm:shvit_s1": 224,
    "timm:ese_vovnet19b_dw": 96,
    "timm:dla46_c": 96,
    "timm:cs3darknet_focus_s": 96,
    "timm:resnest14d": 96,
    "timm:skresnet18": 96,
    "timm:hgnetv2_b0": 96,
    "timm:selecsls42b": 96,
    "timm:inception_next_atto": 96,
}
COLUMNS = (
    "Model",
    "Layers",
    "Left by sbnconv",
    "Left by torch + onnxslim",
    "Error / tolerance",
    "Error / torch's, against float64",
    "Latency / torch's file",
    "Torch's file / itself",
)
# Two correct float32 programs are about equally far from float64.
WRONG = 10


def measure(spec: str, size: int, folder: Path, *, alone: bool) -> tuple[list[str], list[str]]:
    """The table's cells, and what is amiss."""
    model = build(spec, size)
    image, images = torch.randn(1, 3, size, size), torch.randn(2, 3, size, size)
    ours, plain, slim = (folder / f"{name}.onnx" for name in ("ours", "plain", "slim"))
    try:
        report = sbnconv.export_onnx(model, image, ours)
    except sbnconv.SbnconvError as error:
        return [spec, "refused"], [f"refused: {error}"]
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(images.double()).numpy()
        own_error = abs(model(images).numpy() - exact).max()
    error_ratio = abs(run(session(ours), images.numpy()) - exact).max() / own_error
    left = batchnorms_in(ours)
    checks = {
        "wrong output": not error_ratio < WRONG,
        "unchecked output": bool(report.verification.unchecked),
        "the report disagrees with the file": left
        != sum(layer.action == "kept" and "not in the graph" not in layer.reason for layer in report.layers),
    }
    peer_left, speeds = "", ["", ""]
    if not alone:
        with silence():
            torch.onnx.export(model, (image,), plain, dynamo=True, external_data=False, verbose=False)
            onnxslim.slim(str(plain), str(slim))
        peer_left = batchnorms_in(slim)
        checks["more left than the peer"] = left > peer_left
        our_time, their_time, their_time_again = latencies([ours, plain, plain], image.numpy(), seconds=1.2)
        speeds = [f"{our_time / their_time:.2f}", f"{their_time_again / their_time:.2f}"]
    cells = [
        spec,
        len(report.layers),
        left,
        peer_left,
        f"{report.verification.max_error / report.verification.tolerance:.2f}",
        f"{error_ratio:.1f}",
        *speeds,
    ]
    return list(map(str, cells)), [fault for fault, found in checks.items() if found]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(FAMILIES))
    parser.add_argument("--alone", action="store_true", help="skip the peer and the latencies")
    options = parser.parse_args()
    models = options.models
    print(f"| {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * (len(COLUMNS) - 1)}")
    faults = []
    for spec in models:
        with tempfile.TemporaryDirectory() as folder:
            cells, amiss = measure(spec, FAMILIES.get(spec, 224), Path(folder), alone=options.alone)
        print(f"| {' | '.join(cells)} |", flush=True)
        faults += [f"- {spec}: {fault}" for fault in amiss]
    print("", *faults or [f"{len(models)} models: nothing amiss."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

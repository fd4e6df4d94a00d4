"""Runs the command on pretrained Hugging Face folders, which it downloads, and counts what is left.

python -m benchmarks.export_hub [NAME ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.export_common import batchnorms_in

MODELS = ("timm/resnet50.a1_in1k", "microsoft/resnet-50", "facebook/detr-resnet-50")


def export(name: str, output: Path) -> dict:
    files = [hf_hub_download(name, file) for file in ("config.json", "model.safetensors")]
    command = [
        sys.executable,
        "-m",
        "sbnconv",
        "export",
        str(Path(files[0]).parent),
        "-o",
        str(output),
        "--json",
    ]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    print("| Model | Layers | Folded | Nodes left | Largest error | Tolerance |\n| --- |" + " ---: |" * 5)
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "model.onnx"
            report, left = export(name, output), batchnorms_in(output)
        layers, check = report["layers"], report["verification"]
        folded = sum(layer["action"] == "folded" for layer in layers)
        errors = f"{check['max_error']:.1e} | {check['tolerance']:.1e}"
        print(f"| {name} | {len(layers)} | {folded} | {left} | {errors} |", flush=True)


if __name__ == "__main__":
    main()

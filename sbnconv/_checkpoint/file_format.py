"""What a kind of file can do. Code outside this package asks these fields, and never compares names."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Format:
    # As reports give it: `torch-zip`, or inside gzip `gzip+torch-zip`.
    name: str
    # What a script opens it with, once it is uncompressed.
    loader: Literal["torch.load", "pickle.load", "torch.jit.load", "torch.export.load"] | None = None
    # What to call it, if it is a program whose code runs as it loads.
    program: str | None = None
    # It is an ONNX graph, and no checkpoint.
    is_graph: bool = False
    is_gzipped: bool = False
    records_devices: bool = True
    # Its keys are in the order of their names, not of the model's layers.
    sorts_keys: bool = False
    # A rewritten copy is safetensors too. Every other format is rewritten as `torch.save` would.
    is_safetensors: bool = False


TORCH_ZIP = Format("torch-zip", "torch.load")
SAFETENSORS = Format("safetensors", records_devices=False, sorts_keys=True, is_safetensors=True)
ONNX = Format("onnx", is_graph=True, records_devices=False)

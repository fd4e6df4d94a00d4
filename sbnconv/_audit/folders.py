"""Finds the checkpoints in a folder, such as the one that a training run fills."""

import os
import re
from pathlib import Path

from sbnconv._checkpoint import is_onnx_file
from sbnconv._errors import SbnconvError
from sbnconv._text import natural_order

# These are audited whatever is in them, so that a damaged one is not passed over.
_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".onnx", ".pt2", ".ptl", ".pth.tar", ".pdparams")
# Other files are called so too. These count only if they start as a checkpoint does.
_SHARED_SUFFIXES = (".bin", ".pkl", ".pickle", ".tar", ".jit", ".torchscript", ".index.json")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")


def checkpoints_in(path: Path) -> list[Path]:
    """List the checkpoints below a folder, at any depth, in natural order.

    A file, a folder that is itself one checkpoint, and a folder without any are returned as they are.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return [path]
    found: list[Path] = []
    errors: list[OSError] = []
    for name, subfolders, files in os.walk(path, onerror=errors.append):
        folder = Path(name)
        subfolders[:] = [each for each in subfolders if not each.startswith(".")]
        if not (_can_be_opened(folder) or any(file.endswith(".distcp") for file in files)):
            found += [folder / file for file in files if _is_checkpoint(folder / file)]
        elif folder == path:
            return [path]
        else:  # The search goes on: a trainer keeps its earlier checkpoints below its last.
            found.append(folder)
    found += [Path(error.filename) for error in errors]  # Their audits will say why they cannot be listed.
    return sorted(found, key=lambda each: natural_order(str(each))) or [path]


def _is_checkpoint(file: Path) -> bool:
    name = file.name.lower().removesuffix(".gz")
    if name.startswith(".") or _SHARD.search(name):
        return False
    return name.endswith(_SUFFIXES) or (name.endswith(_SHARED_SUFFIXES) and _can_be_opened(file))


def _can_be_opened(path: Path) -> bool:
    try:
        is_onnx_file(path)  # It raises for what is in no known format.
    except SbnconvError:
        return False
    return True

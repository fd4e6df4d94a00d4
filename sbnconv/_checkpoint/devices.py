"""Rewrites the device that tensors were saved on."""

import re
from typing import Any

from sbnconv._checkpoint.tensors import with_device
from sbnconv._checkpoint.traversal import walk
from sbnconv._checkpoint.tree import Storage, Tensor
from sbnconv._errors import SbnconvError

_DEVICE = re.compile(r"cpu|(cuda|mps|xpu|hpu|npu|mtia)(:(0|[1-9][0-9]{0,2}))?")


def parse_device(text: str) -> str:
    """A device as torch tags it in a file: `cpu`, or an accelerator with its index."""
    if not _DEVICE.fullmatch(text):
        raise SbnconvError(f"{text!r} is not a device to save tensors on. Use cpu, cuda:0, mps or the like.")
    return text if text == "cpu" or ":" in text else f"{text}:0"


def move_tensors(root: Any, device: str) -> bool:
    """Tag every tensor that has data with `device`. Returns whether any was elsewhere."""
    moved = False
    for _, node in walk(root):
        if not isinstance(node, Storage | Tensor) or node.device in (device, "meta"):
            continue
        if isinstance(node, Tensor):
            if node.form == "uninitialised":
                continue
            node.args = with_device(node.func, node.args, device)
        node.device = device
        moved = True
    return moved

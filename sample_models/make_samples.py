"""Trains the sample model and writes the files beside this script: `python sample_models/make_samples.py`."""

import copy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from shapes import accuracy, build, make_batch
from torch import nn
from torch.nn.utils import prune

HERE = Path(__file__).parent
STEPS = 600


def train() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    data = torch.Generator().manual_seed(1)
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / STEPS)
        images, labels = make_batch(64, data)
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), optimizer


def save_tagged(value: Any, name: str, device_of: Callable[[Any], str], **options: Any) -> None:
    """Save as if the tensors were on other devices. A file records a device only as a tag."""
    with mock.patch("torch.serialization.location_tag", device_of):
        torch.save(value, HERE / name, **options)


def save_with_a_lost_package(model: nn.Module) -> None:
    """As a run with Synchronized-BatchNorm-PyTorch saved it: its class paths and attributes, on a GPU."""
    package = types.ModuleType("sync_batchnorm")
    bases = {"SynchronizedBatchNorm1d": nn.BatchNorm1d, "SynchronizedBatchNorm2d": nn.BatchNorm2d}
    for name, base in (bases | {"DataParallelWithCallback": nn.DataParallel, "SyncMaster": object}).items():
        setattr(package, name, type(name, (base,), {"__module__": package.__name__}))
    old = package.DataParallelWithCallback(copy.deepcopy(model))
    vars(old).update(dim=0, device_ids=[0, 1], output_device=0)
    for layer in old.modules():
        if type(layer) in bases.values():
            layer.__class__ = getattr(package, f"Synchronized{type(layer).__name__}")
            layer._sync_master = package.SyncMaster()
            vars(layer).update(_is_parallel=False, _parallel_id=None, _slave_pipe=None)
    # The old format embeds each class's source and its path on this machine, unless there is none.
    no_source = mock.patch("torch.serialization.get_source_lines_and_file", return_value=([], 0, None))
    with mock.patch.dict(sys.modules, {package.__name__: package}), no_source:
        state = {"step": STEPS, "model": old}
        save_tagged(state, "shapes_old.pth", lambda _: "cuda:0", _use_new_zipfile_serialization=False)


def save_pruned(model: nn.Module) -> None:
    """Prune one convolution, which leaves the statistics after it stale."""
    pruned = copy.deepcopy(model)
    prune.remove(prune.l1_unstructured(pruned.block2.conv, "weight", 0.7), "weight")
    torch.save(pruned, HERE / "shapes_pruned.pt")


def main() -> None:
    torch.set_num_threads(1)
    model, optimizer = train()
    print(f"accuracy on 2,000 new images: {accuracy(model):.1%}")
    torch.save(model, HERE / "shapes.pt")

    # DataParallel gives the keys that DDP does, and needs no process group.
    state = {"step": STEPS, "model": nn.DataParallel(model).state_dict(), "optimizer": optimizer.state_dict()}
    save_tagged(state, "shapes_ddp.pt", lambda _: "cuda:0")

    save_with_a_lost_package(model)
    save_pruned(model)

    faulty = copy.deepcopy(model).state_dict()
    faulty["block1.bn.running_mean"][[3, 7]] = float("nan")
    faulty["block2.bn.running_var"][5] = -0.02
    left_behind = {tensor.data_ptr() for key, tensor in faulty.items() if key.startswith("head.bn.")}
    save_tagged(
        faulty, "shapes_faulty.pt", lambda storage: "cpu" if storage.data_ptr() in left_behind else "cuda:0"
    )


if __name__ == "__main__":
    main()

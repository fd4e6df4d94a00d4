"""Trains the sample model and writes the files beside this script: `python sample_models/make_samples.py`."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from shapes import build, make_batch
from torch import nn

HERE = Path(__file__).parent
STEPS = 600


def train() -> tuple[nn.Module, torch.optim.Optimizer, float]:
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
    images, labels = make_batch(2000, data)
    return model.eval(), optimizer, (model(images).argmax(1) == labels).float().mean().item()


def save_tagged(value: Any, name: str, device_of: Callable[[torch.UntypedStorage], str]) -> None:
    """Save as if the tensors were on other devices. A file records a device only as a tag."""
    with mock.patch("torch.serialization.location_tag", device_of):
        torch.save(value, HERE / name)


def main() -> None:
    torch.set_num_threads(1)
    model, optimizer, accuracy = train()
    print(f"accuracy on 2,000 new images: {accuracy:.1%}")
    torch.save(model, HERE / "shapes.pt")

    # DataParallel gives the keys that DDP does, and needs no process group.
    state = {"step": STEPS, "model": nn.DataParallel(model).state_dict(), "optimizer": optimizer.state_dict()}
    save_tagged(state, "shapes_ddp.pt", lambda _: "cuda:0")

    faulty = copy.deepcopy(model).state_dict()
    faulty["block1.bn.running_mean"][[3, 7]] = float("nan")
    faulty["block2.bn.running_var"][5] = -0.02
    left_behind = {tensor.data_ptr() for key, tensor in faulty.items() if key.startswith("head.bn.")}
    save_tagged(
        faulty, "shapes_faulty.pt", lambda storage: "cpu" if storage.data_ptr() in left_behind else "cuda:0"
    )


if __name__ == "__main__":
    main()

"""Prunes the sample model, and saves some training inputs: `python sample_models/prune.py IN OUT DATA`."""

import sys

import numpy as np
import torch
from shapes import make_batch
from torch.nn.utils import prune


def main(source: str, destination: str, data: str) -> None:
    model = torch.load(source, weights_only=False)
    prune.remove(prune.l1_unstructured(model.block2.conv, "weight", 0.7), "weight")
    torch.save(model, destination)
    images, _ = make_batch(512, torch.Generator().manual_seed(2))
    np.save(data, images.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])

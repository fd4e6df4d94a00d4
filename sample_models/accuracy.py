"""Prints each saved model's accuracy in eval mode: `python sample_models/accuracy.py MODEL...`."""

import sys

import torch
from shapes import make_batch


def main(paths: list[str]) -> None:
    images, labels = make_batch(2000, torch.Generator().manual_seed(3))
    for path in paths:
        guesses = torch.load(path, weights_only=False).eval()(images).argmax(1)
        print(f"{path}: {(guesses == labels).float().mean():.1%}")


if __name__ == "__main__":
    main(sys.argv[1:])

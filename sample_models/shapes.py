"""A small classifier of drawn shapes, and the generated data that it learns from."""

from collections import OrderedDict

import torch
from torch import nn

CLASSES = ("disc", "square", "cross", "ring")
SIZE = 32


def build(num_classes: int = len(CLASSES)) -> nn.Sequential:
    """Only torch.nn classes, so that the pickled model loads anywhere. It has 2d and 1d BatchNorm."""
    head = OrderedDict(
        fc=nn.Linear(48, 32, bias=False), bn=nn.BatchNorm1d(32), act=nn.ReLU(), out=nn.Linear(32, num_classes)
    )
    return nn.Sequential(
        OrderedDict(
            stem=_block(3, 12),
            block1=_block(12, 24),
            block2=_block(24, 48),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Sequential(head),
        )
    )


def make_batch(size: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images of one shape each, at a random place, size and colour, and their labels."""

    def uniform(low: float, high: float, channels: int = 1) -> torch.Tensor:
        return low + (high - low) * torch.rand(size, channels, 1, 1, generator=generator)

    labels = torch.randint(len(CLASSES), (size,), generator=generator)
    radius = uniform(6, 10)
    pixels = torch.arange(SIZE, dtype=torch.float32)
    x = (pixels[None, :] - uniform(11, 21)).abs() / radius
    y = (pixels[:, None] - uniform(11, 21)).abs() / radius
    distance, square = torch.hypot(x, y), torch.maximum(x, y) < 1
    masks = [distance < 1, square, square & (torch.minimum(x, y) < 0.3), (distance < 1) & (distance > 0.6)]
    drawn = torch.stack(masks)[labels, torch.arange(size)]
    noise = 0.2 * torch.randn(size, 3, SIZE, SIZE, generator=generator)
    return drawn * uniform(0.5, 1.5, channels=3) + noise, labels


def loader() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Give 512 labelled images, for `--data`."""
    generator = torch.Generator().manual_seed(2)
    return [make_batch(64, generator) for _ in range(8)]


def accuracy(model: nn.Module) -> float:
    """Measure the accuracy on 2,000 other images, for `--metric`."""
    images, labels = make_batch(2000, torch.Generator().manual_seed(3))
    return (model(images).argmax(1) == labels).float().mean().item()


def _block(inputs: int, outputs: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), act=nn.ReLU()))

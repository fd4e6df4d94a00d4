"""Small models for the power benchmark, trained on the spot on scikit-learn's digits and photographs.

Training matters: it is what makes a detector find nothing in noise, and an argmax constant on it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torchvision
from sklearn.datasets import load_digits, load_sample_images
from torch import nn
from torch.nn import functional

SIDE, CELL, FRAMES = 48, 8, 40
DIGITS = load_digits()
PHOTOGRAPHS = np.stack(load_sample_images().images).transpose(0, 3, 1, 2) / np.float32(255)


@dataclass(frozen=True)
class Subject:
    """`parts` turns one sample's outputs into arrays that each have one meaning, whatever the row order."""

    model: nn.Module
    real: tuple[torch.Tensor, ...]
    parts: Callable[[list[np.ndarray]], list[np.ndarray]] = list
    is_large: bool = False  # It gets half the faults, and no float16, which is slow on a CPU.


def scenes(count: int, most_digits: int = 3):
    """Digits written on photographs, from 0 to 255; each pixel's class; and (class, x, y, side) by cell."""
    images = np.empty((count, 3, SIDE, SIDE), np.float32)
    pixels = np.zeros((count, SIDE, SIDE), np.int64)
    cells = np.full((count, 4, SIDE // CELL, SIDE // CELL), -1, np.float32)
    for index in range(count):
        top, left = np.random.randint(300), np.random.randint(500)
        images[index] = 0.5 * PHOTOGRAPHS[index % 2, :, top : top + 2 * SIDE : 2, left : left + 2 * SIDE : 2]
        for which in np.random.randint(len(DIGITS.target), size=np.random.randint(most_digits) + 1):
            ink = np.kron(DIGITS.images[which] / 16, np.ones((2, 2)))
            y, x = np.random.randint(SIDE - 16, size=2)
            patch = images[index, :, y : y + 16, x : x + 16]
            patch += ink * (1 - patch)
            pixels[index, y : y + 16, x : x + 16][ink > 0.3] = 1 + DIGITS.target[which] % 3
            cells[index, :, (y + 8) // CELL, (x + 8) // CELL] = DIGITS.target[which] % 3, x + 8, y + 8, 16
    return torch.from_numpy(255 * images), torch.from_numpy(pixels), torch.from_numpy(cells)


def sequences(count: int):
    """A digit's columns, stretched to a random length and padded; the lengths; and the digits."""
    which = np.random.randint(len(DIGITS.target), size=count)
    lengths = np.random.randint(12, FRAMES + 1, count)
    frames = np.zeros((count, 8, FRAMES), np.float32)
    for index, (digit, length) in enumerate(zip(DIGITS.images[which], lengths, strict=True)):
        frames[index, :, :length] = digit[:, np.arange(length) * 8 // length]
    return torch.from_numpy(frames), torch.from_numpy(lengths), torch.from_numpy(DIGITS.target[which])


def unit(inputs, outputs, stride=1, activation=nn.ReLU, dims=2):
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv1d, nn.BatchNorm1d)
    return nn.Sequential(conv(inputs, outputs, 3, stride, 1, bias=False), norm(outputs), activation())


class Classifier(nn.Module):
    """Gives probabilities."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 12, 2), unit(12, 24, 2, nn.Hardswish))
        self.block, self.last, self.head = unit(24, 24), unit(24, 32, 2), nn.Linear(32, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.last(x + self.block(x)).amax((2, 3))).softmax(1)

    def loss(self):
        images, _, cells = scenes(16, most_digits=1)
        return functional.nll_loss((self(images) + 1e-9).log(), cells[:, 0].amax((1, 2)).long())


class DenseDetector(nn.Module):
    """As YOLO does, gives one tensor with boxes in pixels and scores from 0 to 1 for every cell."""

    def __init__(self):
        super().__init__()
        widths = (3, 12, 16, 32)
        layers = (unit(*widths[i : i + 2], 2, nn.SiLU) for i in range(3))
        self.body, self.head = nn.Sequential(*layers, unit(32, 32, 1, nn.SiLU)), nn.Conv2d(32, 7, 1)
        nn.init.constant_(self.head.bias[4:], -4)
        steps = torch.arange(SIDE // CELL) + 0.5
        self.register_buffer("centres", torch.stack(torch.meshgrid(steps, steps, indexing="xy")))

    def dense(self, x):
        y = self.head(self.body(x))
        boxes = torch.cat([y[:, :2].tanh() + self.centres, y[:, 2:4].sigmoid() * 4], 1) * CELL
        return torch.cat([boxes, y[:, 4:].sigmoid()], 1).flatten(2)

    def forward(self, x):
        return self.dense(x)

    def loss(self):
        images, _, cells = scenes(16)
        y, cells = self.dense(images), cells.flatten(2)
        wanted = (cells[:, :1] == torch.arange(3)[:, None]).float()
        boxes = (y[:, :4] - cells[:, [1, 2, 3, 3]]).abs().mean(1)[cells[:, 0] >= 0]
        return 30 * functional.binary_cross_entropy(y[:, 4:], wanted) + 0.1 * boxes.mean()


class Detector(DenseDetector):
    """As torchvision's do, gives the boxes, scores and labels that pass a threshold and suppression."""

    def forward(self, x):
        rows = self.dense(x)[0].T
        scores, labels = rows[:, 4:].max(1)
        found = torch.nonzero(scores > 0.25)[:, 0]
        rows, scores, labels = rows[found], scores[found], labels[found]
        boxes = torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
        kept = torchvision.ops.nms(boxes.float(), scores.float(), 0.5)
        return boxes[kept], scores[kept], labels[kept]


class Segmenter(nn.Module):
    """Gives logits for each pixel."""

    def __init__(self):
        super().__init__()
        self.down, self.middle = unit(3, 8, 2), nn.Sequential(unit(8, 16, 2), unit(16, 16))
        self.up, self.head = unit(24, 12), nn.Conv2d(12, 4, 1)

    def logits(self, x):
        high = self.down(x)
        low = functional.interpolate(self.middle(high), scale_factor=2, mode="bilinear")
        y = self.head(self.up(torch.cat([high, low], 1)))
        return functional.interpolate(y, scale_factor=2, mode="bilinear")

    def forward(self, x):
        return self.logits(x)

    def loss(self):
        images, pixels, _ = scenes(8)
        return functional.cross_entropy(self.logits(images), pixels, torch.tensor([0.3, 1, 1, 1]))


class LabelSegmenter(Segmenter):
    """Gives only a class for each pixel."""

    def forward(self, x):
        return self.logits(x).argmax(1)


class Frames(nn.Module):
    """Attends to the frames within each length, as speaker models do."""

    def __init__(self, features=8):
        super().__init__()
        self.body = nn.Sequential(unit(features, 24, dims=1), unit(24, 24, dims=1))
        self.attention = nn.Sequential(unit(24, 8, activation=nn.Tanh, dims=1), nn.Conv1d(8, 24, 1))
        self.head = nn.Linear(24, 10)

    def pooled(self, x, is_real):
        x = self.body(x)
        weights = self.attention(x).masked_fill(~is_real[:, None], float("-inf")).softmax(2)
        return self.head((weights * x).sum(2))

    def forward(self, frames, lengths):
        return self.pooled(frames, torch.arange(FRAMES) < lengths[:, None])

    def inputs(self, count):
        frames, lengths, digits = sequences(count)
        return (frames, lengths), digits

    def loss(self):
        inputs, digits = self.inputs(32)
        return functional.cross_entropy(self(*inputs), digits)


class Tokens(Frames):
    """Takes token ids and a mask. A token is a column of a digit, read as a byte."""

    def __init__(self):
        super().__init__(16)
        self.table = nn.Embedding(256, 16)

    def forward(self, ids, mask):
        return self.pooled(self.table(ids).transpose(1, 2), mask > 0)

    def inputs(self, count):
        frames, lengths, digits = sequences(count)
        ids = ((frames > 7) * 2 ** torch.arange(8)[:, None]).sum(1)
        return (ids, (torch.arange(FRAMES) < lengths[:, None]).long()), digits


def trained(model: nn.Module, steps: int) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        model.loss().backward()
        optimiser.step()
    return model.eval()


def on_scenes(kind, parts=list):
    return lambda samples, steps: Subject(trained(kind(), steps), scenes(samples)[:1], parts)


def on_sequences(kind):
    def build(samples, steps):
        model = trained(kind(), steps)
        return Subject(model, model.inputs(samples)[0])

    return build


def pretrained_resnet50(samples, steps):
    import timm

    corners = np.random.randint(200, size=(min(samples, 4), 2))
    crops = [PHOTOGRAPHS[i % 2, :, y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    return Subject(model, ((torch.from_numpy(np.stack(crops)) - 0.45) / 0.225,), is_large=True)


SUBJECTS = {
    "classifier": on_scenes(Classifier),
    "dense detector": on_scenes(DenseDetector, lambda outputs: [outputs[0][:, :4], outputs[0][:, 4:]]),
    "detector with NMS": on_scenes(Detector, lambda outputs: [np.sort(each, 0) for each in outputs]),
    "segmenter": on_scenes(Segmenter),
    "segmenter with argmax": on_scenes(LabelSegmenter),
    "frames with lengths": on_sequences(Frames),
    "tokens with a mask": on_sequences(Tokens),
    "pretrained ResNet-50": pretrained_resnet50,
}

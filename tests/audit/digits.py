"""A small network for real digits, and ways to give its data to a command."""

import shlex

import numpy as np
import torch
from torch import nn

from tests.helpers import cli


def digit_net():
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*block(1, 8, 1), *block(8, 16, 2), *block(16, 16, 2), *head)


def train(x, y, seed=0, build=digit_net, *, in_eval=False):
    torch.manual_seed(seed)
    model = build().train(not in_eval)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(4):
        for chosen in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[chosen]), y[chosen]).backward()
            optimizer.step()
    return model.eval()


def array_file(path, values):
    np.save(path, np.asarray(values))
    return path


def run_remedy(finding, **blanks):
    words = [blanks.get(word, word) for word in shlex.split(finding["remedy"].split("\n")[1])]
    assert cli(*words[1:]).exit_code == 0
    return words[-1]

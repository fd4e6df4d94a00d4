import numpy as np
from torch import nn

from sbnconv._inputs import open_inputs
from sbnconv._runtime.torch_runner import TorchRunner
from sbnconv._source import Source


class Echo(nn.Module):
    def forward(self, x):
        return x * 1.0


def conv(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 2, 1), nn.BatchNorm2d(2))


def opened(model, data=None, *, config=None, max_samples=None, example=None, **flags):
    runner = TorchRunner(model, example and (example, {}))
    return open_inputs(Source.of(model, data=data, **flags), runner, config, max_samples=max_samples)


def rows(inputs, size=4):
    """Every sample of the first input, sorted by its first value."""
    found = np.concatenate([next(iter(batch.values())) for batch in inputs.samples.batches(size)])
    return found[np.argsort(found.reshape(len(found), -1)[:, 0])]


def codes(inputs):
    return [note.code for note in inputs.notes]


def proposals(unknowns):
    return {unknown.option: unknown.proposal for unknown in unknowns}

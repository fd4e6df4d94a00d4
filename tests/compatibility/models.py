"""The models in the pinned files. Those files name `OwnBatchNorm` by this module's path, so it stays here."""

import torch
from torch import nn


class OwnBatchNorm(nn.BatchNorm1d):
    def scale(self):
        return self.weight.sum()


def trained(**layers):
    model = nn.ModuleDict(layers)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) * 2 + 1)
    return model.eval()


def outputs(model, inputs):
    """Each layer's output in eval, then in training, which brings in `eps_mode`."""
    layers = getattr(model, "module", model)
    with torch.no_grad():
        return {
            f"{name}, {mode}": layer.train(mode == "train")(inputs[name])
            for mode in ("eval", "train")
            for name, layer in layers.items()
        }

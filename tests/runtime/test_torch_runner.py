"""Running a live model leaves no trace in it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from sbnconv._runtime.state import replace_tensors
from sbnconv._runtime.torch_runner import TorchRunner


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.rnn = nn.GRU(4, 4)
        self.seen, self.cache, self.steps = [], None, torch.zeros(())

    def forward(self, x):
        self.first.weight.data.clamp_(-0.1, 0.1)
        self.seen.append(x)
        self.cache = torch.rand(())
        self.steps += 1
        return self.rnn(self.second(self.norm(self.first(x))))[0]


def test_nothing_of_the_users_is_touched():
    model, x = Restless(), np.ones((3, 4), np.float32)
    reference = copy.deepcopy(model)
    own, random = dict(model.named_parameters()), torch.get_rng_state()
    accumulator = model.first.weight.view(-1).grad_fn.next_functions[0][0]
    runner = TorchRunner(model)
    with runner.opened("cpu"):
        replace_tensors(model, lambda tensor: tensor.double() if tensor.is_floating_point() else None)
        assert model.first.weight is model.second.weight is not own["first.weight"]
        result = runner.run({"x": x.astype(float)})["output"]
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter is own[name] for name, parameter in model.named_parameters())
    assert model.first.weight.view(-1).grad_fn.next_functions[0][0] is accumulator
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert (model.training, model.seen, model.cache, model.steps.item()) == (True, [], None, 0)
    np.testing.assert_allclose(result, reference.eval()(torch.tensor(x)).detach(), atol=1e-6)


def test_a_trial_is_undone_inside_an_open_runner():
    model = Restless()
    with TorchRunner(model).opened() as runner:
        runner.trial({"x": np.ones((3, 4), np.float32)})
        assert (model.training, model.seen, model.cache, model.steps.item()) == (False, [], None, 0)


@pytest.mark.parametrize("compiled", [lambda model: model, torch.jit.script])
def test_weights_are_perturbed_only_for_a_while(compiled):
    model = compiled(nn.Sequential(nn.Linear(4, 2, bias=False), nn.BatchNorm1d(2)))
    batch, weight = {"input": np.ones((3, 4), np.float32)}, model.state_dict()["0.weight"].clone()
    runner = TorchRunner(model)
    before = runner.run(batch)["output"]
    with runner.perturbed(np.zeros_like) as other:
        assert not other.run(batch)["output"].any()
    np.testing.assert_array_equal(runner.run(batch)["output"], before)
    np.testing.assert_allclose(runner.first_layer_fit(batch).mean, weight.sum(1), rtol=1e-5)
    assert model.training


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_inputs_take_the_models_type(dtype):
    model = nn.Linear(4, 2).to(dtype)
    runner = TorchRunner(model)
    result = runner.run({"input": np.ones((1, 4), runner.float_dtype)})["output"]
    np.testing.assert_array_equal(result, model(torch.ones(1, 4, dtype=dtype)).detach().double())

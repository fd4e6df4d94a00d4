import copy

import pytest
import torch
from torch.nn.utils import prune

from tests.audit.digits import train
from tests.audit.support import trained
from tests.helpers import save


@pytest.fixture
def model():
    return trained()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint.pt"


@pytest.fixture(params=["live", "pickled"])
def whole(request, file):
    """Turns a model into something to audit, in each form that keeps its modules."""
    return lambda model: model if request.param == "live" else save(model, file)


@pytest.fixture(params=["live", "pickled", "state_dict"])
def any_form(request, file):
    def give(model):
        if request.param == "live":
            return model
        return save(model if request.param == "pickled" else model.state_dict(), file)

    return give


@pytest.fixture(scope="module")
def digits():
    data = pytest.importorskip("sklearn.datasets").load_digits()
    return torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)


@pytest.fixture(scope="module")
def healthy(digits):
    return train(*digits, seed=0)


@pytest.fixture
def net(healthy):
    return copy.deepcopy(healthy)


@pytest.fixture
def x(digits):
    return digits[0][::4]


@pytest.fixture
def pruned(net):
    prune.remove(prune.l1_unstructured(net[3], "weight", 0.85), "weight")
    return net

import pytest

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

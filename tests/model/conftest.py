import pytest

from sbnconv._caller import from_command_line


@pytest.fixture(autouse=True)
def _as_a_command():
    """Only the commands load models, so messages name flags."""
    with from_command_line():
        yield

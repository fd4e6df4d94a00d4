"""Which backend runs a call."""

from torch import Tensor

from sbnconv._sync.backend import Backend
from sbnconv._sync.portable import Portable

_PORTABLE = Portable()


def choose(name: str, x: Tensor, *rest: object) -> Backend:
    return _PORTABLE

"""A user's BatchNorm subclass, synchronised without losing its own methods.

Pickles record the path of `blank_layer` and its arguments, so neither may ever change.
"""

import functools
from typing import Any


@functools.cache
def blend(subclass: type, synchronised: Any) -> type:
    """A class that is both, with the synchronised `forward`."""

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return blank_layer, (subclass, synchronised), self.__getstate__()

    namespace = {
        "forward": synchronised.forward,
        "__reduce_ex__": reduce,
        "__module__": subclass.__module__,
        "_sbnconv_blend": (subclass, synchronised),
    }
    return type(f"Sync{subclass.__name__}", (subclass, synchronised), namespace)


def blank_layer(subclass: type, synchronised: type) -> Any:
    """What unpickling calls: a blended class has no importable name."""
    return object.__new__(blend(subclass, synchronised))

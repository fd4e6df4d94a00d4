"""Classes that are made as the program runs, so that a converted layer is still an instance of what it was.

Pickles record the path of `blank_layer` and its arguments, so neither may ever change.
"""

import functools
import importlib
import logging
import sys
from types import ModuleType
from typing import Any

_logger = logging.getLogger(__name__)

_TIMM_LAYERS = "timm.layers"


@functools.cache
def blend(subclass: type, synchronised: Any) -> type:
    """A class that is both a user's BatchNorm subclass and `synchronised`, with the latter's `forward`."""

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


def derive_from_timm(cls: type) -> None:
    """Add timm's `BatchNormAct2d` to the bases of `cls`, if timm is installed.

    timm's helpers keep a layer's activation only if `isinstance` says that it is that class. The base cannot
    be declared, since timm is optional and takes seconds to import. Nor can it wait for timm to be imported,
    which may happen after a file is loaded. So call this whenever a layer of `cls` comes into being.
    """
    base = getattr(sys.modules.get(_TIMM_LAYERS) or _import_timm(), "BatchNormAct2d", None)
    if base and not issubclass(cls, base):
        cls.__bases__ = (*cls.__bases__, base)


@functools.cache
def _import_timm() -> ModuleType | None:
    try:
        return importlib.import_module(_TIMM_LAYERS)
    except Exception as error:  # A timm that cannot be imported has no helpers to mislead.
        _logger.debug("timm is not available: %r", error)
        return None

"""Classes that are made as the program runs, so that a converted layer is still an instance of what it was.

Pickles record the path of `blank_layer` and its arguments, so neither may ever change.
"""

import dis
import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, ModuleType
from typing import Any

_logger = logging.getLogger(__name__)

_TIMM_LAYERS = "timm.layers"
# Code that names one of these normalises by itself, at least on some path.
_OWN_ARITHMETIC = {"batch_norm", "running_mean", "running_var", "eps"}


@functools.cache
def blend(subclass: type, synchronised: Any) -> type:
    """Derive a class from a user's BatchNorm subclass and `synchronised`.

    `synchronised` comes between the subclass and its stock base, so `super().forward` reaches it.
    """

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return blank_layer, (subclass, synchronised), self.__getstate__()

    base = synchronised
    timm_class = getattr(sys.modules.get(_TIMM_LAYERS), "BatchNormAct2d", None)
    if timm_class and issubclass(subclass, timm_class) and not issubclass(synchronised, timm_class):
        base = type(synchronised.__name__, (synchronised, timm_class), {})
    namespace = {
        "__reduce_ex__": reduce,
        "__module__": subclass.__module__,
        "_sbnconv_blend": (subclass, synchronised),
    }
    return type(f"Sync{subclass.__name__}", (subclass, base), namespace)


def blank_layer(subclass: type, synchronised: type) -> Any:
    """What unpickling calls: a blended class has no importable name."""
    return object.__new__(blend(subclass, synchronised))


@functools.cache
def delegates_forward(subclass: type, base: type) -> bool:
    """Tell whether each `forward` between `subclass` and `base` leaves normalising to `super().forward`.

    This reads bytecode, since a class from a notebook or a prompt has no source.
    """
    own = subclass.__mro__[: subclass.__mro__.index(base)]
    # Naming a base, as in `nn.BatchNorm1d.forward(self, x)`, skips the class that `blend` puts before it.
    forbidden = _OWN_ARITHMETIC | {cls.__name__ for cls in base.__mro__}
    for cls in (cls for cls in own if "forward" in vars(cls)):
        codes = list(_code_reached(vars(cls)["forward"], own))
        if any(forbidden.intersection(code.co_names) for code in codes):
            return False
        if not any(_calls_super_forward(code, cls) for code in codes):
            return False
    return True


def _code_reached(function: Any, classes: tuple[type, ...]) -> Iterator[CodeType]:
    """Yield the code of `function`, of what it nests, and of the other methods of `classes` that it names."""
    pending, seen = [function], {"forward"}
    while pending:
        item = inspect.unwrap(pending.pop())
        code = getattr(item, "__code__", item)
        if isinstance(code, CodeType):
            yield code
            names = set(code.co_names) - seen
            seen |= names
            pending += [*code.co_consts, *(vars(cls).get(name) for cls in classes for name in names)]


def _calls_super_forward(code: CodeType, owner: type) -> bool:
    """Accept `super()` and `super(Owner, self)`. `super(type(self), self)` would recurse in a blend."""
    return "forward" in code.co_names and any(
        first.argval == "super"
        and (not second.opname.startswith("LOAD") or second.argval in ("__class__", owner.__name__))
        for first, second in pairwise(dis.get_instructions(code))
    )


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

"""Calls what builds a model, whoever wrote it, and reads its parameters."""

import ast
import inspect
import logging
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import unwrap
from sbnconv._load.recorded import Settings
from sbnconv._log import quiet

logger = logging.getLogger(__name__)

Arguments = Mapping[str, object]

# The default of a parameter that has none.
REQUIRED = inspect.Parameter.empty
# The in-place steps of torch's and timm's initialisers.
_INITIALISERS = frozenset(
    {"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "erfinv_", "mul_", "add_", "clamp_"}
)


class BuildFailed(SbnconvError):
    """A constructor raised an error."""


@dataclass(frozen=True)
class Constructor:
    """A module class, a function that returns a module, or a library's model.

    Attributes:
        spec: Its name as `--model` takes it, in full.
        call: Takes keyword arguments.
        defaults: Of each parameter that it is known to have. A library's are None where they vary.
        is_library: Whether it is a library's model, which is built without first values for its weights.
    """

    spec: str
    call: Callable[..., object]
    defaults: Arguments = field(default_factory=dict)
    is_library: bool = False

    @classmethod
    def of(cls, spec: str, target: object) -> "Constructor":
        """Wrap the user's class or function, or a model that their file has built already."""
        if isinstance(target, torch.nn.Module) or not callable(target):
            return cls(spec, lambda: target)
        return cls(spec, target, _defaults(target))

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]

    @property
    def required(self) -> list[str]:
        return [name for name, value in self.defaults.items() if value is REQUIRED]

    def accepts(self, names: Iterable[str]) -> bool:
        return set(names) <= self.defaults.keys() or _takes_any(self.call)

    def with_inner_defaults(self, model: torch.nn.Module) -> "Constructor":
        """Add the parameters that it passes on, as `def small(**more): return Net(width=8, **more)` does."""
        defaults, outer = dict(self.defaults), self.call
        for inner in type(model).__mro__:
            if self.is_library or inner.__module__.startswith("torch.") or not _takes_any(outer):
                break
            source = ast.unparse(syntax_of(outer))
            for name, value in _defaults(inner).items():
                if value is not REQUIRED and not re.search(rf"\b{name}\b", source):
                    defaults.setdefault(name, value)
            for name, text in re.findall(r"\.(?:get|pop)\('(\w+)', ([^()]+)\)", source):
                with suppress(ValueError, SyntaxError):
                    defaults.setdefault(name, ast.literal_eval(text))
            outer = inner
        return replace(self, defaults=defaults)

    def build(self, arguments: Arguments, *, blank: bool = False) -> torch.nn.Module:
        """Build the model, without its wrappers. With `blank`, its parameters are not initialised."""
        logger.debug("Building %s with %s", self.spec, dict(arguments) or "no arguments")
        try:
            with BlankParameters() if blank or self.is_library else nullcontext(), quiet():
                model = self._call(arguments)
        except SbnconvError:
            raise
        except (Exception, SystemExit) as error:
            raise BuildFailed(f"{self.spec} failed to build ({describe(error)}).") from error
        if not isinstance(model, torch.nn.Module):
            raise SbnconvError(
                f"{self.spec} gave a {type(model).__name__}. Name something that returns a torch.nn.Module."
            )
        unwrapped: torch.nn.Module = unwrap(model)
        return unwrapped

    def _call(self, arguments: Arguments) -> object:
        """Pass literals as they are. If it cannot use them so, pass what they stand for."""
        try:
            return self.call(**arguments)
        except (AttributeError, TypeError):
            meant = {name: self._meaning(value) for name, value in arguments.items()}
            if all(meant[name] is value for name, value in arguments.items()):
                raise
        return self.call(**meant)

    def _meaning(self, value: object) -> object:
        """Read a dict as a namespace, and a name such as `nn.GELU` as the constructor's own file would."""
        if isinstance(value, dict):
            return Settings({key: self._meaning(v) if isinstance(v, dict) else v for key, v in value.items()})
        if isinstance(value, str) and not self.is_library:
            function = inspect.unwrap(self.call.__init__ if inspect.isclass(self.call) else self.call)
            first, *rest = value.split(".")
            found = {"torch": torch, "nn": torch.nn, **getattr(function, "__globals__", {})}.get(first)
            for name in rest:
                found = getattr(found, name, None)
            if isinstance(found, type | dict | list | tuple):
                return found
        return value


class BlankParameters(TorchFunctionMode):
    """Skips drawing random weights, which is most of the time that building takes.

    Parameters keep whatever their memory held, and buffers are set as usual. Such a model is good for its
    keys and shapes, or for weights that are then loaded strictly.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _INITIALISERS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, torch.nn.Parameter):
                return target
        return func(*args, **kwargs)


def syntax_of(target: Any) -> ast.Module:
    """Parse the source of a module, class or function. It is empty if there is none to read."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(target)))
    except (OSError, TypeError, SyntaxError):
        return ast.parse("")


def _parameters(target: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        # A class's own signature may be that of a mixin's `__new__`.
        if inspect.isclass(target):
            return list(inspect.signature(target.__init__).parameters.values())[1:]
        return list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        return []


def _defaults(target: Callable[..., object]) -> dict[str, object]:
    parameters = _parameters(target)
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _takes_any(target: Callable[..., object]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _parameters(target))

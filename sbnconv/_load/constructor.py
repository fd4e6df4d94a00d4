"""Something that builds a model, whoever wrote it."""

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from sbnconv._architectures import Shape
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import prefix_remover, unwrap
from sbnconv._load.blank import BlankParameters
from sbnconv._log import quiet

logger = logging.getLogger(__name__)

Arguments = Mapping[str, object]

# The default of a parameter that has none.
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Constructor:
    """A module class, a function that returns a module, or a library's model.

    Attributes:
        spec: Its name as `--model` takes it, in full.
        call: Takes keyword arguments.
        defaults: Of each parameter that it is known to have. A library's are None where they vary.
        takes_more: Whether it has `**kwargs`.
        is_library: Whether it is torchvision's or timm's.
    """

    spec: str
    call: Callable[..., object]
    defaults: Arguments = field(default_factory=dict)
    takes_more: bool = False
    is_library: bool = False

    @classmethod
    def of(cls, spec: str, target: object) -> "Constructor":
        """From the user's class or function, or from a model that their file has built already."""
        if isinstance(target, torch.nn.Module) or not callable(target):
            return cls(spec, lambda: target)
        defaults, takes_more = parameters_of(target)
        return cls(spec, target, defaults, takes_more)

    @property
    def name(self) -> str:
        return self.spec.rpartition(":")[2]

    def required(self, arguments: Arguments) -> list[str]:
        """The parameters that it cannot do without, and that `arguments` lack."""
        return [name for name, value in self.defaults.items() if value is REQUIRED and name not in arguments]

    def build(self, arguments: Arguments, *, blank: bool = False) -> torch.nn.Module:
        """The model without its wrappers. With `blank`, its parameters are not initialised."""
        logger.debug("Building %s with %s", self.spec, dict(arguments) or "no arguments")
        try:
            with BlankParameters() if blank else nullcontext():
                model = self.call(**arguments)
        except (Exception, SystemExit) as error:
            raise SbnconvError(
                f"{self.spec} failed to build ({describe(error)}). Arguments go in as --model-arg NAME=VALUE."
            ) from error
        if not isinstance(model, torch.nn.Module):
            raise SbnconvError(
                f"{self.spec} gave a {type(model).__name__}. Name something that returns a torch.nn.Module."
            )
        unwrapped: torch.nn.Module = unwrap(model)
        return unwrapped

    def sketch(self, arguments: Arguments) -> torch.nn.Module | None:
        """A blank model, to look at its keys and shapes. None if it cannot be built so."""
        try:
            with quiet():
                return self.build(arguments, blank=True)
        except SbnconvError as error:
            logger.debug("%s", error)
            return None


def parameters_of(target: Callable[..., object]) -> tuple[dict[str, object], bool]:
    """The default of each parameter that can be passed by name, and whether it takes any others."""
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return {}, False
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return {each.name: each.default for each in named}, takes_more


def shapes_in(model: torch.nn.Module) -> dict[str, Shape | None]:
    """Each key's shape, without the prefixes of wrappers. None for a lazy tensor, or for other state."""
    state = model.state_dict(keep_vars=True)
    remove = prefix_remover(state)
    return {remove(key): tuple(value.shape) if has_shape(value) else None for key, value in state.items()}


def has_shape(value: object) -> bool:
    return torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value)

"""Adjusts how typer shows and converts the parameters of every command."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sbnconv._caller import user_path

# For these, typer's conversion does no more than this.
_PLAIN_TYPES: dict[object, Callable[[Any], object]] = {
    str: str,
    Path: Path,
    list[str]: list,
    list[Path]: lambda texts: [Path(text) for text in texts],
}


def with_home_expanded(command: Callable[..., None]) -> Callable[..., None]:
    """A shell leaves `~` alone in quotes, after `--output=`, and on Windows."""

    def expanded(value: object) -> object:
        if isinstance(value, list):
            return [expanded(item) for item in value]
        return user_path(value) if isinstance(value, Path) else value

    @functools.wraps(command)
    def run(**arguments: object) -> None:
        command(**{name: expanded(value) for name, value in arguments.items()})

    return run


def adjust(parameter: Any) -> None:
    """Typer's releases differ in these hooks. One that lacks a hook has no need of it."""
    # Otherwise the help shows Python's types: `--force <bool>`, `PATH <list[path]>`.
    if getattr(parameter, "is_flag", False):
        parameter.metavar = ""
    elif parameter.param_type_name == "argument":
        parameter.display_type_rich = lambda ctx: None
    if hasattr(parameter, "get_runtime_param") and hasattr(parameter, "type_descriptor"):
        parameter.get_runtime_param = _PlainConversion


class _PlainConversion:
    """Typer converts with pydantic, whose import takes a quarter of an audit. Most values need none of it."""

    def coerce(self, value: Any, param: Any, ctx: Any) -> object:
        if value is None:
            return () if param.multiple or param.nargs == -1 else None
        if value is param.default:
            return value
        if convert := _PLAIN_TYPES.get(param.type_descriptor.annotation):
            return convert(value)
        return type(param).get_runtime_param(param).coerce(value, param=param, ctx=ctx)

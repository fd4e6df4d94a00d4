"""Models with an attribute such as `self.modules = [...]`, which hides the method of that name."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Those that sbnconv and torch's exporters call.
_METHODS = (
    *("modules", "children", "parameters", "buffers", "train", "eval", "apply", "state_dict"),
    *("named_modules", "named_children", "named_parameters", "named_buffers"),
)


@contextmanager
def unshadowed(model: torch.nn.Module) -> Iterator[None]:
    """For a while such attributes exist only while the model runs, so that others find the methods."""
    shadows = [
        (vars(child), name, value)
        for child in torch.nn.Module.modules(model)
        for name, value in vars(child).items()
        if name in _METHODS and not callable(value)
    ]
    if not shadows:
        yield
        return

    def hide(*_: object) -> None:
        for attributes, name, _value in shadows:
            attributes.pop(name, None)

    def show(*_: object) -> None:
        for attributes, name, value in shadows:
            attributes[name] = value

    hide()
    try:
        with model.register_forward_pre_hook(show), model.register_forward_hook(hide, always_call=True):
            yield
    finally:
        show()

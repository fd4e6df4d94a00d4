"""A file, or `--model`, to a live model. torch is imported only when one of these is called."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sbnconv._inputs import InputSpec
from sbnconv._load.options import LoadOptions

if TYPE_CHECKING:
    from sbnconv._load.model import LoadedModel

__all__ = ["LoadOptions", "example_tensors", "load_model"]


def load_model(path: Path, options: LoadOptions) -> "LoadedModel":
    from sbnconv._load import model

    return model.load_model(path, options)


def example_tensors(
    module: Any, specs: Sequence[InputSpec], seed: int = 0
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    from sbnconv._load import examples

    return examples.example_tensors(module, specs, seed)

"""Every private name of torch's that sbnconv relies on. One that has gone raises, and is never skipped.

The registries of a Module (`_modules`, `_parameters`, `_buffers`) are not here: pickles fix those.
"""

import functools
from typing import Any

import torch
from torch.utils import _pytree

from sbnconv._errors import SbnconvError

pytree = _pytree


def private(owner: object, name: str) -> Any:
    """The attribute `name` of `owner`, which may be dotted."""
    try:
        return functools.reduce(getattr, name.split("."), owner)
    except AttributeError as error:
        raise SbnconvError(
            f"torch {torch.__version__} has no {name}, which sbnconv relies on. "
            "Upgrade sbnconv, or use an earlier torch."
        ) from error


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.storage.TypedStorage:
    """What the functions that rebuild a pickled tensor take."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def validate_loaded_sparse_tensors() -> None:
    private(torch, "_utils._validate_loaded_sparse_tensors")()

"""Gives tensors to a model. Whatever its own strict load accepts is accepted."""

import inspect
import logging
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from sbnconv._architectures import Shape
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import ROLES
from sbnconv._load.constructor import has_shape

logger = logging.getLogger(__name__)

State = Mapping[str, Any]
Versions = dict[str, dict[str, object]]


class UnloadableWeights(SbnconvError):
    """The file's tensors cannot be read, or the model raised an error on being given them."""


def load_strictly(
    model: torch.nn.Module, state: State, versions: list[Versions]
) -> tuple[list[str], list[str], dict[str, tuple[Shape, Shape]]]:
    """Load what fits, and return the keys that are missing, unexpected and misshapen.

    Args:
        model: Changed in place.
        state: By the model's own keys.
        versions: The `_metadata` to try, in turn.
    """
    # The model has the first word: an observer, for one, takes on the shapes that it is given.
    for attempt in versions:
        try:
            result = _call_load(model, state, attempt, strict=True)
        except Exception as error:
            logger.debug("A strict load fails: %s", describe(error))
        else:
            if not getattr(result, "missing_keys", None):
                return [], [], {}
    own = model.state_dict(keep_vars=True)
    wrong = {
        key: (tuple(value.shape), tuple(own[key].shape))
        for key, value in state.items()
        if torch.is_tensor(value) and has_shape(own.get(key)) and not _shape_fits(value, own[key])
    }
    try:
        rest = {key: value for key, value in state.items() if key not in wrong}
        result = _call_load(model, rest, versions[-1], strict=False)
        missing, unexpected = result.missing_keys, result.unexpected_keys
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or describe(error)
        raise UnloadableWeights(f"the model refuses the weights ({cause}). Check --model.") from error
    # safetensors stores a tied weight under one of its names only.
    filled = {id(own[key]) for key in state if key in own}
    return [key for key in missing if key not in own or id(own[key]) not in filled], unexpected, wrong


def _call_load(model: torch.nn.Module, state: State, versions: Versions, *, strict: bool) -> Any:
    copy = OrderedDict(state)
    copy._metadata = {path: dict(entry) for path, entry in versions.items()}  # type: ignore[attr-defined]
    # A model's own `load_state_dict` may take fewer arguments than torch's.
    options = (
        {}
        if strict and "strict" not in inspect.signature(model.load_state_dict).parameters
        else {"strict": strict}
    )
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        options["assign"] = True
    return model.load_state_dict(copy, **options)


def _shape_fits(saved: torch.Tensor, own: torch.Tensor) -> bool:
    # torch itself reads a one-element vector into a scalar, for files from before 0.4.
    return saved.shape == own.shape or (own.dim() == 0 and saved.shape == (1,))


def looks_folded(missing: list[str], unexpected: list[str], state: State) -> bool:
    """Whether whole BatchNorm layers are absent, and the kernels have the biases that folding leaves."""
    layers = [key.removesuffix("running_mean") for key in missing if key.endswith("running_mean")]
    if not layers or any(f"{layer}weight" in state for layer in layers):
        return False
    if any(key.endswith("running_mean") for key in unexpected):  # they are there, under other names
        return False
    if (
        sum(key.endswith("bias") and f"{key[:-4]}weight" not in unexpected for key in unexpected)
        > len(layers) / 2
    ):
        return True
    # The kernels had biases before, and nothing but the layers is missing.
    kernels = [key for key, value in state.items() if has_shape(value) and value.dim() > 2]
    are_biased = bool(kernels) and all(f"{key.removesuffix('weight')}bias" in state for key in kernels)
    are_all_gone = not any(key.endswith("running_mean") for key in state)
    return are_biased and are_all_gone and len(missing) <= len(ROLES) * len(layers) and not unexpected

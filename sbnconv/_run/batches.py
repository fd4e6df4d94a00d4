"""Calls a live model on a batch of real inputs."""

import numpy as np
import torch

from sbnconv._data import Batch
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._run.arguments import parameter_names
from sbnconv._runtime.user_traceback import explain
from sbnconv._text import listing


def leading_weight(model: torch.nn.Module) -> torch.Tensor:
    """The tensor whose device and type the model's inputs should have.

    A half model may keep its norms in float32, so matrices and kernels have the say.
    """
    floats = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    return next((tensor for tensor in floats if tensor.dim() > 1), floats[0] if floats else torch.empty(0))


def input_float_dtype(model: torch.nn.Module) -> np.dtype:
    """The type for floating-point arrays that `run_batch` will give to the model."""
    in_numpy = {torch.float16: np.float16, torch.float64: np.float64}
    return np.dtype(in_numpy.get(leading_weight(model).dtype, np.float32))


def run_batch(model: torch.nn.Module, batch: Batch) -> object:
    """The model's result, for copies of the inputs on its own device. Raises `CannotRun`."""
    weight = leading_weight(model)
    tensors = {name: torch.tensor(array, device=weight.device) for name, array in batch.items()}
    if weight.dtype == torch.bfloat16:  # which numpy lacks
        tensors = {name: x.bfloat16() if x.is_floating_point() else x for name, x in tensors.items()}
    parameters = parameter_names(model)
    in_order = not parameters or list(tensors) == parameters[: len(tensors)]
    try:
        return model(*tensors.values()) if in_order else model(**tensors)
    except SbnconvError:
        raise
    except Exception as error:  # The user's code can raise anything.
        shapes = listing((f"{'x'.join(map(str, x.shape))} {x.dtype}" for x in batch.values()), 8)
        raise CannotRun(f"the model does not run on the data ({shapes}): {explain(error)}.") from error

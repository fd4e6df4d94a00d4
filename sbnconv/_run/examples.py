"""Seeded tensors for `--input`."""

from collections.abc import Sequence

import torch

from sbnconv._data import placeholder
from sbnconv._errors import SbnconvError, describe
from sbnconv._run.batches import leading_weight
from sbnconv._source import InputSpec, usual_sizes


def example_tensors(
    module: torch.nn.Module, specs: Sequence[InputSpec], seed: int = 0
) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    """Positional and keyword inputs. Integers are 0 or 1, which any embedding or mask accepts.

    An open axis gets a usual size.
    """
    generator = torch.Generator().manual_seed(seed)
    default = leading_weight(module).dtype
    args, kwargs = [], {}
    sizes = usual_sizes(specs)
    for spec in specs:
        shape = spec.shape_at(sizes)
        placeholder(shape, float)  # It refuses a size that would exhaust the memory.
        dtype = getattr(torch, spec.dtype) if spec.dtype else default
        try:
            if dtype.is_floating_point:
                tensor = torch.randn(shape, generator=generator).to(dtype)
            else:
                tensor = torch.randint(2, shape, generator=generator).to(dtype)
        except (RuntimeError, TypeError) as error:
            raise SbnconvError(
                f"--input {spec} cannot be made ({describe(error)}). Use a smaller one."
            ) from error
        if spec.name in kwargs:
            raise SbnconvError(f"--input names {spec.name} twice. Give each input once.")
        if spec.name:
            kwargs[spec.name] = tensor
        else:
            args.append(tensor)
    return tuple(args), kwargs

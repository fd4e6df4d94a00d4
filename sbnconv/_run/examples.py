"""Seeded tensors for `--input`."""

from collections.abc import Sequence

import torch

from sbnconv._errors import SbnconvError, describe
from sbnconv._inputs import InputSpec, usual_sizes


def example_tensors(
    module: torch.nn.Module | torch.export.ExportedProgram, specs: Sequence[InputSpec], seed: int = 0
) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    """Positional and keyword inputs. Integers are 0 or 1, which any embedding or mask accepts.

    An open axis gets a usual size.
    """
    generator = torch.Generator().manual_seed(seed)
    floats = (
        tensor.dtype for tensor in module.parameters() if tensor.is_floating_point() and tensor.dim() > 1
    )
    others = (
        tensor.dtype for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()
    )
    # A half model may keep its norms in float32, so matrices and kernels have the say.
    default = next(floats, None) or next(others, torch.float32)
    args, kwargs = [], {}
    sizes = usual_sizes(specs)
    for spec in specs:
        shape = spec.shape_at(sizes)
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

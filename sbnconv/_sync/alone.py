"""Training with nothing to synchronise: torch's own BatchNorm, kept from storing what is not finite."""

import torch
from torch import Tensor
from torch.nn import functional

from sbnconv._sync.running import Running, count_batch, store_if_finite
from sbnconv._torch_compat import in_func_transform


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, eps: float) -> Tensor:
    count_batch(running)
    rate = running.momentum
    if rate is None:
        assert running.batches is not None
        rate = 1 / float(running.batches) if running.increment else 0.0
    # Tools that rewrite an exported graph, as quantization does, look for torch's pattern.
    if running.mean is None or running.var is None or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return functional.batch_norm(x, running.mean, running.var, weight, bias, True, rate, eps)
    # Copies also keep the buffers from autograd, as DDP overwrites them before the next forward.
    mean, var = running.mean.clone(), running.var.clone()
    y = functional.batch_norm(x, mean, var, weight, bias, True, rate, eps)
    store_if_finite(running, mean, var, traced=torch.compiler.is_compiling() or in_func_transform())
    return y

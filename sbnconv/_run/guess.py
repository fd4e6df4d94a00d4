"""Guesses a model's input from its first layer."""

from collections.abc import Iterator

import torch

from sbnconv._source import InputSpec

# By the number of spatial axes, the likeliest first.
_SPATIAL_SIZES: dict[int, list[tuple[int, ...]]] = {
    0: [()],
    1: [(256,), (128,), (1024,), (64,), (32,), (16000,)],
    2: [(size, size) for size in (224, 256, 32, 28, 64, 96, 112, 128, 160, 299, 384, 512)],
    3: [(16, 112, 112), (32, 32, 32), (64, 64, 64)],
}
_TOKENS = 16


def guessed_inputs(module: torch.nn.Module) -> Iterator[InputSpec]:
    """Inputs of batch size 1 that the first layer with weights would take. Later layers decide among them."""
    for layer in module.modules():
        kind = str(getattr(layer, "original_name", "")) or " ".join(
            cls.__name__ for cls in type(layer).__mro__
        )
        weight = getattr(layer, "weight", None)
        if not isinstance(weight, torch.Tensor) or weight.dim() < 2:
            continue
        if "Embedding" in kind:
            yield InputSpec((1, _TOKENS), dtype="int64")
            return
        transposed = "ConvTranspose" in kind
        channels = weight.shape[0] if transposed else weight.shape[1] * getattr(layer, "groups", 1)
        yield from (InputSpec((1, channels, *size)) for size in _SPATIAL_SIZES.get(weight.dim() - 2, ()))
        return

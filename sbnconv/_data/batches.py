"""Picks a model's inputs out of a batch as people's loaders give it, labels and all."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from sbnconv._data.examples import Array
from sbnconv._errors import SbnconvError
from sbnconv._text import count, listing

# A model's inputs by name, in the model's order.
Batch = dict[str, Array]

_USUAL_KEYS = ("image", "images", "img", "input", "inputs", "x", "data", "features", "pixel_values")
_LABELS = ("label", "labels", "target", "targets", "y")


@dataclass(frozen=True)
class ModelInputs:
    """What a model takes, as far as reading data for it needs to know.

    Attributes:
        names: Its inputs, in order.
        required: How many of the first it cannot do without. Later entries of a tuple are labels.
        dtypes: The type of each input for which that is known.
        float_dtype: The type of other floating-point inputs.
        image_shape: Channels, height and width, if its first input can be an image.
        channels_last: It takes images as height x width x channels.
    """

    names: Sequence[str]
    required: int = 1
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    float_dtype: np.dtype = field(default=np.dtype(np.float32))
    image_shape: tuple[int, int, int] | None = None
    channels_last: bool = False


def is_array(value: object) -> bool:
    """A numpy array, a tensor, or a lazy stand-in for either."""
    return hasattr(value, "shape") and hasattr(value, "dtype")


def unpack(batch: object, inputs: ModelInputs) -> Iterator[Batch]:
    """The inputs in `batch`. A detector's list of images, of any sizes, gives a batch for each."""
    needed = inputs.names[: inputs.required]
    if is_array(batch):
        batch = (batch,)
    if isinstance(batch, Mapping):
        yield {name: _as_array(value, name) for name, value in _by_name(batch, inputs).items()}
        return
    if not isinstance(batch, tuple | list) or not batch:
        raise SbnconvError(
            f"the data holds a {type(batch).__name__} where a batch should be. A batch is a tensor, a tuple "
            "that starts with the model's inputs, or a dict of them by name."
        )
    first = batch[0]
    if isinstance(first, tuple | list) and len(needed) == 1:
        yield from ({needed[0]: _as_array(sample, needed[0])[None]} for sample in first)
    elif len(batch) > 1 and all(isinstance(each, Mapping) and each.keys() == first.keys() for each in batch):
        raise SbnconvError(
            "a batch of the data is a list of like dicts, which may be samples or batches. Collate each "
            "batch into one dict of tensors, as a DataLoader does by default."
        )
    elif isinstance(first, Mapping | tuple | list):
        yield from unpack(first, inputs)
    elif len(batch) < len(needed):
        raise SbnconvError(
            f"the model takes {listing(needed, 8)}, but the data has only {count(len(batch), 'tensor')} in a "
            "batch. Give them all: by name in a .npz file, or as a tuple or dict."
        )
    else:
        yield {name: _as_array(value, name) for name, value in zip(needed, batch, strict=False)}


def _by_name(batch: Mapping[object, object], inputs: ModelInputs) -> dict[str, object]:
    needed = inputs.names[: inputs.required]
    arrays = {str(key): value for key, value in batch.items() if is_array(value)}
    named = {
        name: arrays[name]
        for name in inputs.names
        if name in arrays and (name in needed or name not in _LABELS)
    }
    missing = [name for name in needed if name not in named]
    if not missing:
        return named
    others = [key for key in arrays if key not in named and key.lower() not in _LABELS]
    usual = [key for key in others if key.lower() in _USUAL_KEYS]
    if others == [f"arr_{number}" for number in range(len(others))]:  # numpy.savez, without names
        usual = others[: len(missing)]
    elif len(missing) > 1:
        usual = others = []
    chosen = usual or others
    if len(chosen) != len(missing):
        raise SbnconvError(
            f"the data has {listing(arrays, 8) or 'no tensors'}, but the model takes {listing(needed, 8)}. "
            "Give each tensor the name of the model's input."
        )
    named |= {name: arrays[key] for name, key in zip(missing, chosen, strict=True)}
    return {name: named[name] for name in inputs.names if name in named}


def _as_array(value: object, name: str) -> Array:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported torch
    if torch is not None and isinstance(value, torch.Tensor):
        try:
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise SbnconvError(f"the data for {name} is not a dense tensor with values.") from error
    if not is_array(value) or value.dtype.kind in "OSUMm" or value.dtype.names:  # type: ignore[attr-defined]
        kind = getattr(value, "dtype", type(value).__name__)
        raise SbnconvError(f"the data for {name} is of type {kind}, not a tensor of numbers.")
    return value  # type: ignore[return-value]

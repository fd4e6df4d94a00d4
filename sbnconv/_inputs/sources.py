"""Opens `--data`, or Python's `data=`, and picks a model's inputs and their labels out of each batch."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sbnconv import _progress
from sbnconv._caller import option
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._inputs.images import find_images, is_images
from sbnconv._inputs.known import Known
from sbnconv._inputs.store import Store, Stored, read_tensor_file, spool
from sbnconv._question import ask_pending
from sbnconv._report import Note
from sbnconv._source import Source
from sbnconv._text import count, listing
from sbnconv._user_code import import_user_code

_USUAL_KEYS = ("image", "images", "img", "input", "inputs", "x", "data", "features", "pixel_values")
_LABELS = ("label", "labels", "target", "targets", "y")


def open_store(source: Source, known: Known, max_samples: int | None, max_bytes: int | None) -> Store:
    """Open the data. Images stay paths. Only a loader is copied, and only up to the limits."""
    if (path := source.data_path) is None:
        ask_pending()
        data = _call(*source.data_callable) if source.data_callable else source.data
        return _store_of(data, known, max_samples, max_bytes)
    with naming(path):
        if not is_images(path):
            return _store_of(read_tensor_file(path), known, max_samples, max_bytes, is_file=True)
        if len(known.required) > 1:
            other = option("--data a .npz file, or file.py:callable", "batches of tensors")
            raise SbnconvError(
                f"the model takes {listing(known.required, 8)}, and images are one input. Give {other}."
            )
        folder = find_images(path)
    batch = Stored({known.required[0]: np.array(folder.paths, object)}, folder.labels)
    return Store([batch], class_names=folder.class_names, notes=folder.notes)


def _call(code: str, name: str) -> object:
    flag = option("--data", "data=")
    found = getattr(import_user_code(code, flag), name, None)
    if found is None:
        raise SbnconvError(f"{flag}: {code} has nothing called {name}. Check the name.")
    try:
        return found() if callable(found) else found
    except (Exception, SystemExit) as error:
        raise SbnconvError(
            f"{code}:{name} failed ({describe(error)}). It is called without arguments."
        ) from error


def _store_of(
    data: Any, known: Known, max_samples: int | None, max_bytes: int | None, *, is_file: bool = False
) -> Store:
    if _is_one_batch(data, known, is_file):
        [batch] = _unpack(data, known)
        if batch.is_ragged:
            shapes = listing((f"{name} {list(array.shape)}" for name, array in batch.inputs.items()), 8)
            raise SbnconvError(
                f"the data needs equally many samples along each first axis, but has {shapes}."
            )
        return Store([batch], notes=_unused(data, batch))
    if is_file:  # It can be read again, and samples are drawn from all of it.
        return Store([batch for batch in _batches(data, known) if len(batch)], is_batched=True)
    with _progress.task("Reading the data", max_samples):
        return spool(_batches(data, known), max_samples, max_bytes)


def _is_one_batch(data: Any, known: Known, is_file: bool) -> bool:
    """Tell tensors that are inputs and labels from tensors that are batches."""
    if not isinstance(data, tuple | list):
        return _is_array(data) or isinstance(data, Mapping)
    if not data or not all(map(_is_array, data)):
        return False
    first, rest = data[0], data[len(known.required) :]
    alike = [each for each in rest if (each.shape[1:], each.dtype) == (first.shape[1:], first.dtype)]
    if len(known.required) == 1 and len({len(each.shape) for each in data}) == 1:
        is_pair = len(data) == 2 and first.shape[:1] == rest[0].shape[:1]
        # A caller's list is a loader, and `Tensor.split` gives a tuple.
        if not is_pair or (not is_file and (isinstance(data, list) or _are_adjacent(*data))):
            return False
        if not alike and isinstance(data, list):  # batches of different lengths
            return False
        if not alike:  # such as a mask
            return True
        raise SbnconvError(
            "the data is two tensors of one shape, which may be two batches, or inputs and targets. Join the "
            "batches into one tensor, or name the two x and y."
        )
    if len(rest) > 1 and alike:
        raise SbnconvError(
            f"the data is {count(len(data), 'tensor')} that may be several batches with their labels. Join "
            "the batches, or give a list with a tuple for each."
        )
    return True


def _are_adjacent(first: Any, second: Any) -> bool:
    first, second = (_as_array(each, "the model") for each in (first, second))
    return (
        bool(second.ctypes.data - first.ctypes.data == len(first) * first.strides[0]) if first.ndim else False
    )


def _unused(data: Any, batch: Stored) -> list[Note]:
    """Name the arrays that look like more of the same data."""
    if not isinstance(data, Mapping):
        return []
    shape = next(iter(batch.inputs.values())).shape
    arrays = {
        str(key): each for key, each in data.items() if _is_array(each) and str(key).lower() not in _LABELS
    }
    alike = [key for key, each in arrays.items() if tuple(each.shape[1:]) == shape[1:]]
    if len(shape) < 2 or len(alike) <= sum(array.shape[1:] == shape[1:] for array in batch.inputs.values()):
        return []
    used = listing(key for key in alike if key in batch.inputs or key.lower() in _USUAL_KEYS)
    return [Note("left-out", f"Of the arrays {listing(alike, 8)}, the model was given only {used}.")]


def _batches(data: object, known: Known) -> Iterator[Stored]:
    loaders = sys.modules.get("torch.utils.data")
    if loaders is not None and isinstance(data, loaders.Dataset):  # Its items have no axis of samples.
        is_indexed = not isinstance(data, loaders.IterableDataset)
        data = loaders.DataLoader(data, shuffle=is_indexed, generator=sys.modules["torch"].Generator())
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise SbnconvError(
            f"the data is a {type(data).__name__}. Give a tensor, or batches such as a DataLoader's."
        )
    try:
        for batch in data:
            yield from _unpack(batch, known)
    except SbnconvError:
        raise
    except Exception as error:  # A loader runs the user's code.
        raise SbnconvError(f"reading the data failed ({describe(error)}).") from error


def _unpack(batch: Any, known: Known) -> Iterator[Stored]:
    """Pick out the inputs and labels. A detector's list of images, of any sizes, gives a batch for each."""
    needed = known.required
    if _is_array(batch):
        batch = (batch,)
    if isinstance(batch, Mapping):
        inputs = _by_name(batch, known)
        labels = (value for key, value in batch.items() if str(key).lower() in _LABELS and key not in inputs)
        yield _labelled(Stored(inputs), next(labels, None))
        return
    if not isinstance(batch, tuple | list) or not batch:
        raise SbnconvError(
            f"the data holds a {type(batch).__name__} where a batch should be. A batch is a tensor, a tuple "
            "that starts with the model's inputs, or a dict of them by name."
        )
    first = batch[0]
    if isinstance(first, tuple | list) and len(needed) == 1:
        yield from (Stored({needed[0]: _as_array(sample, needed[0])[None]}) for sample in first)
    elif len(batch) > 1 and all(isinstance(each, Mapping) and each.keys() == first.keys() for each in batch):
        raise SbnconvError(
            "a batch of the data is a list of like dicts, which may be samples or batches. Collate each "
            "batch into one dict of tensors, as a DataLoader does by default."
        )
    elif isinstance(first, Mapping | tuple | list):
        yield from (_labelled(each, next(iter(batch[1:]), None)) for each in _unpack(first, known))
    elif len(batch) < len(needed):
        raise SbnconvError(
            f"the model takes {listing(needed, 8)}, but the data has only {count(len(batch), 'tensor')} in a "
            "batch. Give them all: by name in a .npz file, or as a tuple or dict."
        )
    else:
        inputs = {name: _as_array(value, name) for name, value in zip(needed, batch, strict=False)}
        yield _labelled(Stored(inputs), next(iter(batch[len(needed) :]), None))


def _by_name(batch: Mapping[object, object], known: Known) -> dict[str, Any]:
    arrays = {str(key): value for key, value in batch.items() if _is_array(value)}
    names = [*known.required, *(name for name in known.optional if name not in _LABELS)]
    keys = {name: name for name in names if name in arrays}
    if missing := [name for name in known.required if name not in keys]:
        others = [key for key in arrays if key not in keys and key.lower() not in _LABELS]
        chosen = [key for key in others if key.lower() in _USUAL_KEYS] or others
        if not len(chosen) == len(missing) == 1:
            raise SbnconvError(
                f"the data has {listing(arrays, 8) or 'no tensors'}, but the model takes "
                f"{listing(known.required, 8)}. Give each tensor the name of the model's input."
            )
        keys[missing[0]] = chosen[0]
    return {name: _as_array(arrays[keys[name]], name) for name in names if name in keys}


def _labelled(batch: Stored, labels: Any) -> Stored:
    """Add `labels` if they are numbers, with an entry for each sample."""
    if not _is_array(labels) or batch.is_ragged or tuple(labels.shape[:1]) != (len(batch),):
        return batch
    try:
        return replace(batch, labels=_as_array(labels, "the labels"))
    except SbnconvError:
        return batch


def _is_array(value: object) -> bool:
    """A numpy array, a tensor, or a lazy stand-in for either."""
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _as_array(value: Any, name: str) -> Any:
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported torch.
    if torch is not None and isinstance(value, torch.Tensor):
        try:
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise SbnconvError(f"the data for {name} is not a dense tensor with values.") from error
    if not _is_array(value) or value.dtype.kind in "OSUMm" or value.dtype.names:
        kind = getattr(value, "dtype", type(value).__name__)
        raise SbnconvError(f"the data for {name} is of type {kind}, not a tensor of numbers.")
    return value

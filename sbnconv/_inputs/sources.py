"""Opens `--data`, or Python's `data=`, and picks a model's inputs and their labels out of each batch."""

import math
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sbnconv import _progress
from sbnconv._caller import option
from sbnconv._checkpoint import Tensor, entries_of, numpy_dtype, read_array, read_checkpoint
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._inputs.images import is_image
from sbnconv._inputs.samples import LABELS, Store, Stored, length_of
from sbnconv._inputs.signature import Known, Shape
from sbnconv._question import ask_pending
from sbnconv._report import Note
from sbnconv._runtime.drift import Array
from sbnconv._source import Source
from sbnconv._text import count, listing
from sbnconv._user_code import import_user_code

_USUAL_KEYS = ("image", "images", "img", "input", "inputs", "x", "data", "features", "pixel_values")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")
# Labels and the like, which nobody takes for images.
_BESIDE_IMAGES = {".csv", ".db", ".ini", ".json", ".jsonl", ".md", ".txt", ".xml", ".yaml", ".yml"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SPOOL_IN_MEMORY = 64 << 20


def open_store(source: Source, known: Known, max_samples: int | None, max_bytes: int | None) -> Store:
    """Open the data. Images stay paths. Only a loader is copied, and only up to the limits."""
    if (path := source.data_path) is None:
        ask_pending()
        data = _call(*source.data_callable) if source.data_callable else source.data
        if _is_one_batch(data, known, is_file=False):
            return _whole_set(data, known)
        with _progress.task("Reading the data", max_samples):
            return _spool(_batches(data, known), max_samples or math.inf, max_bytes or math.inf)
    with naming(path):
        if not (path.is_dir() or path.is_file()):
            raise SbnconvError("it is not a regular file.")
        if path.is_dir() or is_image(path):
            return _find_images(path, known.required)
        data = _read_tensor_file(path)
        if _is_one_batch(data, known, is_file=True):
            return _whole_set(data, known)
        return Store(list(_batches(data, known)), is_batched=True)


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


def _is_one_batch(data: Any, known: Known, *, is_file: bool) -> bool:
    """Tell tensors that are inputs and labels from tensors that are batches. Refuse what may be either."""
    if not isinstance(data, tuple | list):
        return _is_array(data) or isinstance(data, Mapping)
    if not data or not all(map(_is_array, data)):
        return False
    first, rest = data[0], data[len(known.required) :]
    is_repeated = any((each.shape[1:], each.dtype) == (first.shape[1:], first.dtype) for each in rest)
    if len(known.required) == 1 and len({len(each.shape) for each in data}) == 1:
        is_pair = len(data) == 2 and first.shape[:1] == rest[0].shape[:1]
        if not is_pair or (isinstance(data, list) and not (is_file and is_repeated)):
            return False
    elif len(rest) <= 1:
        return True
    if is_repeated:
        raise SbnconvError(
            f"the data is {len(data)} tensors, which may be several batches, or inputs and targets. Join the "
            "batches into one tensor, give a list with a tuple for each batch, or name the tensors x and y."
        )
    return True


def _whole_set(data: Any, known: Known) -> Store:
    """Hold a data set that is one batch. A note names any arrays that look like more of it."""
    [batch] = _unpack(data, known)
    inputs = {name: tuple(array.shape) for name, array in batch.items() if name != LABELS}
    if length_of(batch) is None:
        shapes = listing((f"{name} {list(shape)}" for name, shape in inputs.items()), 8)
        raise SbnconvError(f"the data needs equally many samples along each first axis, but has {shapes}.")
    sample, notes = next(iter(inputs.values()))[1:], []
    if isinstance(data, Mapping) and sample:
        alike = [str(key) for key, each in data.items() if _is_array(each) and each.shape[1:] == sample]
        alike = [key for key in alike if key.lower() not in _LABEL_KEYS]
        if len(alike) > sum(shape[1:] == sample for shape in inputs.values()):
            used = listing(key for key in alike if key in inputs or key.lower() in _USUAL_KEYS)
            notes = [Note("left-out", f"Of the arrays {listing(alike, 8)}, the model was given only {used}.")]
    return Store([batch] if length_of(batch) else [], notes=notes)


def _batches(data: object, known: Known) -> Iterator[Stored]:
    """Unpack each batch that is not empty."""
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
            for each in _unpack(batch, known):
                if length_of(each) != 0 and any(math.prod(array.shape) for array in each.values()):
                    yield each
    except SbnconvError:
        raise
    except Exception as error:  # A loader runs the user's code.
        raise SbnconvError(f"reading the data failed ({describe(error)}).") from error


def _spool(batches: Iterable[Stored], max_samples: float, max_bytes: float) -> Store:
    """Copy batches that can be read only once, such as a DataLoader's, to memory or a temporary file."""
    layouts: list[dict[str, tuple[Shape, np.dtype, int]]] = []
    samples, is_cut_short = 0, False
    try:
        with tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, prefix="sbnconv-") as file:
            for batch in batches:
                layouts.append(layout := {})
                for name, array in batch.items():
                    layout[name] = (array.shape, array.dtype, file.tell())
                    file.write(np.asarray(array).tobytes())
                samples += length_of(batch) or 1
                if is_cut_short := samples >= max_samples or file.tell() >= max_bytes:
                    break
            is_small = file.tell() <= _SPOOL_IN_MEMORY
            file.seek(0)
            contents = file.read() if is_small else np.memmap(file, mode="r")
    except OSError as error:
        raise SbnconvError(
            f"the data does not fit in {tempfile.tempdir or 'TMPDIR'} ({error.strerror}). Use fewer "
            "samples, or set TMPDIR to a larger folder."
        ) from error
    mapped: list[Stored] = [
        {name: np.ndarray(shape, dtype, contents, start) for name, (shape, dtype, start) in layout.items()}
        for layout in layouts
    ]
    return Store(mapped, is_batched=True, is_cut_short=is_cut_short)


def _unpack(batch: Any, known: Known) -> Iterator[Stored]:
    """Pick out the inputs and labels. A detector's list of images, of any sizes, gives a batch for each."""
    needed = known.required
    if _is_array(batch):
        batch = (batch,)
    if isinstance(batch, Mapping):
        inputs = _by_name(batch, known)
        labels = [
            value for key, value in batch.items() if str(key).lower() in _LABEL_KEYS and key not in inputs
        ]
        yield _labelled(inputs, labels)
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
        yield from (_labelled(each, batch[1:]) for each in _unpack(first, known))
    elif len(batch) < len(needed):
        raise SbnconvError(
            f"the model takes {listing(needed, 8)}, but the data has only {count(len(batch), 'tensor')} in a "
            "batch. Give them all: by name in a .npz file, or as a tuple or dict."
        )
    else:
        inputs = {name: _as_array(value, name) for name, value in zip(needed, batch, strict=False)}
        yield _labelled(inputs, batch[len(needed) :])


def _by_name(batch: Mapping[object, object], known: Known) -> Stored:
    arrays = {str(key): value for key, value in batch.items() if _is_array(value)}
    names = [*known.required, *(name for name in known.optional if name not in _LABEL_KEYS)]
    keys = {name: name for name in names if name in arrays}
    if missing := [name for name in known.required if name not in keys]:
        others = [key for key in arrays if key not in keys and key.lower() not in _LABEL_KEYS]
        chosen = [key for key in others if key.lower() in _USUAL_KEYS] or others
        if not len(chosen) == len(missing) == 1:
            raise SbnconvError(
                f"the data has {listing(arrays, 8) or 'no tensors'}, but the model takes "
                f"{listing(known.required, 8)}. Give each tensor the name of the model's input."
            )
        keys[missing[0]] = chosen[0]
    return {name: _as_array(arrays[keys[name]], name) for name in names if name in keys}


def _labelled(batch: Stored, others: Sequence[Any]) -> Stored:
    """Add the first of `others` as labels, if it is numbers, with an entry for each sample."""
    if others and _is_array(others[0]) and tuple(others[0].shape[:1]) == (length_of(batch),):
        with suppress(SbnconvError):
            return batch | {LABELS: _as_array(others[0], "the labels")}
    return batch


def _is_array(value: object) -> bool:
    """Tell whether it is a numpy array, a tensor, or a lazy stand-in for either."""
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


def _read_tensor_file(path: Path) -> object:
    """Read an array, or a tuple, list or dict of them, lazily where the format allows. Nothing is run."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return _with_lazy_arrays(read_checkpoint(path).root)
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return content
        with content:
            is_unnamed = list(content) == [f"arr_{number}" for number in range(len(content))]
            return tuple(content.values()) if is_unnamed else dict(content)
    except Exception as error:  # numpy, zipfile and zlib each have errors of their own.
        raise SbnconvError(
            f"numpy cannot read it as arrays of numbers ({describe(error)}). Save it with numpy.save or "
            "numpy.savez, without Python objects."
        ) from error


def _with_lazy_arrays(node: object, depth: int = 3) -> object:
    if isinstance(node, Tensor):
        return _LazyArray(node)
    if depth and (entries := entries_of(node)) is not None:
        return {key: _with_lazy_arrays(value, depth - 1) for key, value in entries.items()}
    if depth and isinstance(node, tuple | list):
        return type(node)(_with_lazy_arrays(item, depth - 1) for item in node)
    return node


class _LazyArray:
    """A checkpoint's tensor, of which only the rows that are asked for are read."""

    def __init__(self, tensor: Tensor) -> None:
        dtype = numpy_dtype(tensor.dtype)
        if tensor.form != "dense" or dtype is None:
            raise SbnconvError(
                f"it holds a {tensor.form} {tensor.dtype} tensor. Save dense tensors of numbers."
            )
        self._tensor = tensor
        self.shape = tensor.shape
        self.dtype = np.dtype(np.float32) if dtype.kind == "V" else dtype  # numpy has no bfloat16 of its own

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return np.asarray(read_array(self._tensor), self.dtype)

    def __getitem__(self, rows: list[int] | None) -> Array:
        if rows is None:  # to add an axis
            return np.asarray(self)[None]
        view = self._tensor.view
        assert view is not None
        row = replace(view, shape=view.shape[1:], stride=view.stride[1:])
        views = (replace(row, offset=view.offset + number * view.stride[0]) for number in rows)
        return np.array([read_array(replace(self._tensor, view=each)) for each in views], self.dtype)


def _find_images(root: Path, inputs: Sequence[str]) -> Store:
    """List the images in a fixed order. If each is inside a class's folder, those are the labels."""
    if len(inputs) > 1:
        other = option("--data a .npz file, or file.py:callable", "batches of tensors")
        raise SbnconvError(f"the model takes {listing(inputs, 8)}, and images are one input. Give {other}.")
    if root.is_file():
        return Store([{inputs[0]: np.array([root], object)}])
    paths: list[Path] = []
    others: Counter[str] = Counter()
    for path in _walk(root, set()):
        if is_image(path) and path.is_file():
            paths.append(path)
        elif path.suffix.lower() not in _BESIDE_IMAGES:
            others[f"*{path.suffix}" if path.suffix and path.is_file() else path.name] += 1
    skipped = listing(name for name, _ in others.most_common())
    if not paths:
        raise SbnconvError(f"the folder holds no images{f', only {skipped}' if others else ''}.")
    text = f"Passed over {count(others.total(), 'file')} that Pillow does not read: {skipped}."
    notes = [Note("left-out", text)] if others else []
    batch = {inputs[0]: np.array(paths, object)}
    classes = {path.name: number for number, path in enumerate(filter(Path.is_dir, _listed(root)))}
    labels = [classes.get(path.relative_to(root).parts[0]) for path in paths]
    if len(classes) < 2 or None in labels or {name.lower() for name in classes} <= _SPLITS:
        return Store([batch], notes=notes)
    return Store([batch | {LABELS: np.array(labels)}], class_names=list(classes), notes=notes)


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Find the files at any depth and through links, but enter no folder twice."""
    visited.add(folder.resolve())
    for path in _listed(folder):
        if not path.exists():
            raise SbnconvError(
                f"{path} is a link to {path.readlink()}, which does not exist. Mend or remove it."
            )
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, visited)


def _listed(folder: Path) -> list[Path]:
    """List a folder in sorted order. Hidden files, such as macOS's `._a.jpg`, are no images."""
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise SbnconvError(f"{folder} cannot be read ({error.strerror}).") from error
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]

"""Opens `--data`, or Python's `data=`, in any of its forms."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sbnconv import _progress
from sbnconv._data.batches import Batch, ModelInputs, is_array, unpack
from sbnconv._data.images import SUFFIXES, ImageStore, find_images
from sbnconv._data.normalization import IMAGENET, Normalization, parse_normalization
from sbnconv._data.samples import Samples
from sbnconv._data.stores import ArrayStore, SpooledStore, Store
from sbnconv._data.tensor_files import read_tensor_file
from sbnconv._errors import SbnconvError, describe, naming
from sbnconv._user_code import import_user_code

_CALLABLE = re.compile(r"(.+\.py|[A-Za-z_][\w.]+)::?([A-Za-z_]\w*)")


@dataclass(frozen=True)
class DataOptions:
    """What the user gave as real inputs.

    Attributes:
        source: The text of `--data`, a path, a tensor or array, a tuple or dict of them, a Dataset, or any
            iterable of batches.
        normalize: The text of `--normalize`.
    """

    source: object
    normalize: str | None = None

    @classmethod
    def of(cls, source: object, normalize: str | None = None) -> "DataOptions | None":
        """None without a source. What is plainly wrong is refused here, before a model is loaded."""
        if source is None:
            if normalize is not None:
                raise SbnconvError("--normalize has no images to apply to. Pass --data too.")
            return None
        options = cls(source, normalize)
        if normalize is not None:
            parse_normalization(normalize)
        if options.path is not None and not os.path.exists(options.path):  # noqa: PTH110 (never raises)
            raise SbnconvError(f"the data {source} does not exist. Check the path.")
        if options.path is not None and options.path.suffix == ".py":
            raise SbnconvError(f"--data {source} does not say what to call. Write {source}:NAME.")
        return options

    @property
    def path(self) -> Path | None:
        if not isinstance(self.source, str | os.PathLike):
            return None
        path = Path(self.source).expanduser()
        return None if _CALLABLE.fullmatch(str(self.source)) and not path.exists() else path

    @property
    def is_images(self) -> bool:
        """Whether it is image files, which need `ModelInputs.image_shape`."""
        return self.path is not None and (self.path.is_dir() or self.path.suffix.lower() in SUFFIXES)


def open_data(
    options: DataOptions,
    inputs: ModelInputs,
    *,
    limit: int | None = None,
    limit_bytes: int | None = None,
    configured: Normalization | None = None,
) -> Samples:
    """The samples for a model that takes `inputs`.

    Args:
        limit: The most to use. They are drawn from the whole of a file or folder, but are a loader's first.
        limit_bytes: Reading a loader stops at this size too. Files are not copied, and need no such limit.
        configured: The scaling of pixels in the model's config. If neither that nor `--normalize` gives one,
            `Samples.with_best_normalization` should choose.
    """
    store = _open_store(options, inputs, limit, limit_bytes)
    random = np.random.default_rng(0)
    groups = [random.permutation(np.asarray(group))[:limit].tolist() for group in store.groups if len(group)]
    samples = Samples(store, inputs, groups)
    is_bytes = (
        bool(groups) and not options.is_images and _holds_image_bytes(store.read(groups[0][:1]), inputs)
    )
    takes_bytes = inputs.dtypes.get(inputs.names[0], inputs.float_dtype).kind != "f"
    if takes_bytes or not (options.is_images or is_bytes):
        if options.normalize is not None:
            raise SbnconvError(
                "--normalize applies to images and uint8 pixels for a model that takes floats. Other data "
                "goes in as it is, so scale it first."
            )
        return samples
    samples = replace(samples, rearranges=is_bytes)
    if options.normalize is not None:
        return samples.normalized(parse_normalization(options.normalize), "as asked")
    if configured is not None:
        return samples.normalized(configured, "as in the model's config")
    return samples.normalized(IMAGENET, "")


def _holds_image_bytes(batch: Batch, inputs: ModelInputs) -> bool:
    first = next(iter(batch.values()))
    return inputs.image_shape is not None and first.dtype == np.uint8 and first.ndim in (3, 4)


def _open_store(
    options: DataOptions, inputs: ModelInputs, limit: int | None, limit_bytes: int | None
) -> Store:
    path = options.path
    if path is None:
        source = _call(options.source) if isinstance(options.source, str) else options.source
        return _store_of(source, inputs, limit, limit_bytes)
    with naming(path):
        if not options.is_images:
            return _store_of(read_tensor_file(path), inputs, limit, limit_bytes)
        images = find_images(path) if path.is_dir() else [path]
        if not images:
            raise SbnconvError(f"the folder holds no images ({', '.join(SUFFIXES[:4])} and the like).")
        return ImageStore(images, inputs)


def _call(spec: str) -> object:
    parts = _CALLABLE.fullmatch(spec)
    assert parts is not None
    found = getattr(import_user_code(parts[1], "--data"), parts[2], None)
    if found is None:
        raise SbnconvError(f"--data: {parts[1]} has nothing called {parts[2]}. Check the name.")
    try:
        return found() if callable(found) else found
    except (Exception, SystemExit) as error:
        raise SbnconvError(
            f"--data {spec} failed ({describe(error)}). It is called without arguments."
        ) from error


def _store_of(source: object, inputs: ModelInputs, limit: int | None, limit_bytes: int | None) -> Store:
    if _is_one_batch(source, inputs):
        [arrays] = unpack(source, inputs)
        return ArrayStore(arrays)
    with _progress.task("Reading the data", limit):
        store = SpooledStore(_batches(source, inputs), limit, limit_bytes)
    store.may_hold_labels = _is_even_pair(source)
    return store


def _is_one_batch(source: object, inputs: ModelInputs) -> bool:
    """A sequence of tensors is several batches, unless it is plainly inputs and labels."""
    if not isinstance(source, tuple | list):
        return is_array(source) or isinstance(source, Mapping)
    if not source or not all(map(is_array, source)):
        return False
    if inputs.required > 1 or len({len(each.shape) for each in source}) > 1:
        return True
    # Such as a mask. In a list, the two may be batches of different lengths.
    return isinstance(source, tuple) and _is_even_pair(source) and source[0].shape != source[1].shape


def _is_even_pair(source: object) -> bool:
    """Two tensors of as many samples, which may be two batches, or inputs and labels."""
    if not isinstance(source, tuple | list) or len(source) != 2 or not all(map(is_array, source)):
        return False
    return bool(source[0].shape[:1] == source[1].shape[:1])


def _batches(source: object, inputs: ModelInputs) -> Iterator[Batch]:
    data = sys.modules.get("torch.utils.data")
    if data is not None and isinstance(source, data.Dataset):  # Its items have no axis of samples.
        is_indexed = not isinstance(source, data.IterableDataset)
        source = data.DataLoader(source, shuffle=is_indexed, generator=sys.modules["torch"].Generator())
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise SbnconvError(
            f"the data is a {type(source).__name__}. Give a tensor, or batches such as a DataLoader's."
        )
    try:
        for batch in source:
            yield from unpack(batch, inputs)
    except SbnconvError:
        raise
    except Exception as error:  # A loader runs the user's code.
        raise SbnconvError(f"reading the data failed ({describe(error)}).") from error

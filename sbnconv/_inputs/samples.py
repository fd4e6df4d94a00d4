"""Holds real samples, mostly on disk, and gives them in whatever batches a job wants."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sbnconv._errors import SbnconvError, describe
from sbnconv._inputs.images import ImageFormat, ImageLayout, open_image, rearranged
from sbnconv._report import Note
from sbnconv._runtime import Batch
from sbnconv._runtime.drift import Array
from sbnconv._source import Normalization
from sbnconv._text import count, listing

# One of the user's batches: the inputs by name, and then any labels under `LABELS`. An array may be on disk,
# and need only have a shape and a type, and give the rows in a list.
Stored = dict[str, Any]
LABELS = "<labels>"


class Labelled(NamedTuple):
    batch: Batch
    # One entry for each sample, as the data has them. They may not be what the model predicts.
    labels: Array | None


def length_of(batch: Stored) -> int | None:
    """Count a batch's samples. None if its inputs differ in length, as a graph's nodes and edges do."""
    lengths = {int(array.shape[0]) for array in batch.values() if array.shape}
    return lengths.pop() if len(lengths) == 1 else None


@dataclass(frozen=True)
class Store:
    """Batches, whose samples are numbered from 0 through all of them. One without a length is one sample.

    Attributes:
        is_batched: The user made these batches. Otherwise there is one, which holds a whole data set.
        is_cut_short: Reading a loader stopped at a limit, so there may have been more.
        class_names: The class folders, if the labels index those.
        nonfinite, undecoded, animated: The numbers of the samples that could not be read whole, so far.
    """

    batches: Sequence[Stored] = ()
    is_batched: bool = False
    is_cut_short: bool = False
    class_names: Sequence[str] = ()
    notes: Sequence[Note] = ()
    nonfinite: set[int] = field(default_factory=set)
    undecoded: dict[int, str] = field(default_factory=dict)
    animated: set[int] = field(default_factory=set)

    @property
    def holds_files(self) -> bool:
        """Whether the first input is the paths of images."""
        return bool(next(iter(self.batches[0].values())).dtype == object)

    @property
    def has_labels(self) -> bool:
        return any(LABELS in batch for batch in self.batches)

    @cached_property
    def starts(self) -> Array:
        """The number of each batch's first sample, and then the total."""
        return np.cumsum([0, *(length_of(batch) or 1 for batch in self.batches)])

    @cached_property
    def kinds(self) -> Array:
        """For each batch, a number that it shares with those whose samples it can mix with."""

        def kind_of(batch: Stored) -> object:
            return tuple(
                (name, array.dtype, array.shape[1:] if array.shape else np.asarray(array).tobytes())
                for name, array in batch.items()
            )

        seen: dict[object, int] = {}
        keys = (kind_of(batch) if length_of(batch) else index for index, batch in enumerate(self.batches))
        return np.array([seen.setdefault(key, len(seen)) for key in keys], int)

    def batch_of(self, numbers: Array) -> Array:
        return np.searchsorted(self.starts, numbers, "right") - 1

    def read(self, numbers: Array, names: Iterable[str] | None = None) -> Batch:
        """Read samples of one kind, in this order. By default all their arrays are read."""
        order = np.argsort(numbers)
        indices, firsts = np.unique(self.batch_of(numbers[order]), return_index=True)
        rows = np.split(numbers[order] - self.starts[self.batch_of(numbers[order])], firsts[1:])
        first = self.batches[indices[0]]

        def column(name: str) -> Array:
            if not (length_of(first) and first[name].shape):
                return np.array(first[name])
            parts = [
                self.batches[index][name][own.tolist()] for index, own in zip(indices, rows, strict=True)
            ]
            return np.concatenate(parts)[np.argsort(order)]

        return {name: column(name) for name in names or first}


@dataclass(frozen=True, eq=False)
class Samples:
    """Samples that can be read any number of times, always in the same shuffled order.

    Those with NaN or Inf, and images that cannot be decoded, are left out as they are met.

    Attributes:
        numbers: The samples of `store` to use, in order.
        dtypes: The type of each input for which that is known.
        float_dtype: The type of other floating-point inputs.
        image: Set if the first input is image files or pixels.
        layouts: How the first input is stored, and how the model takes it.
        is_divisible: Samples may be regrouped. Otherwise the user's batches are kept as they are.
        rows: The only number of samples that the model takes at once, if there is one. The last batch may
            be short.
        is_unbatched: The model takes one sample without a batch axis.
    """

    store: Store = field(default_factory=Store)
    numbers: Array = field(default_factory=lambda: np.zeros(0, int))
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    float_dtype: np.dtype = field(default=np.dtype(np.float32))
    image: ImageFormat | None = None
    layouts: tuple[ImageLayout, ImageLayout] = ("NCHW", "NCHW")
    is_divisible: bool = True
    rows: int | None = None
    is_unbatched: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def used(self) -> int:
        """How many are not left out, once all have been read."""
        left_out = [*self.store.nonfinite, *self.store.undecoded]
        return len(self) - int(np.isin(self.numbers, left_out).sum())

    @property
    def is_cut_short(self) -> bool:
        """Whether these are from only the first of a loader's batches."""
        return self.store.is_cut_short

    @property
    def notes(self) -> list[Note]:
        """What has been left out so far."""
        store, texts = self.store, []
        if store.nonfinite:
            texts.append(f"Left out {count(len(store.nonfinite), 'sample')} because of NaN or Inf.")
        if failures := store.undecoded.values():
            texts.append(f"Left out {count(len(failures), 'undecodable file')}: {listing(failures)}.")
        if store.animated:
            texts.append(f"Only the first frame was read of {count(len(store.animated), 'file')}.")
        return [*store.notes, *(Note("left-out", text) for text in texts)]

    def subset(self, most: int | None) -> "Samples":
        """Draw at most this many. If batches are kept whole, there is at least one."""
        if most is None or most >= len(self):
            return self
        if not self.is_divisible:
            ends = np.flatnonzero(np.diff(self.store.batch_of(self.numbers), append=-1)) + 1
            most = int(ends[ends <= most].max(initial=ends[0]))
        return replace(self, numbers=self.numbers[:most])

    def in_whole_batches(self) -> "Samples":
        """Keep the user's batches as they are, in a shuffled order."""
        starts = self.store.starts
        order = np.random.default_rng(0).permutation(len(self.store.batches))
        numbers = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in order])
        return replace(self, numbers=numbers, is_divisible=False)

    def with_normalization(self, normalization: Normalization) -> "Samples":
        """Scale the pixels another way. Only for samples that have an `image`."""
        assert self.image is not None
        return replace(self, image=replace(self.image, normalization=normalization))

    def batches(self, size: int) -> Iterator[Batch]:
        """Give all the samples, in even batches of at most `size` if they may be regrouped."""
        return (each.batch for each in self.labelled_batches(size))

    def labelled_batches(self, size: int) -> Iterator[Labelled]:
        for group in self.groups():
            if not self.is_divisible:
                parts = [group]
            elif self.rows:
                parts = np.split(group, range(self.rows, len(group), self.rows))
            else:
                parts = np.array_split(group, math.ceil(len(group) / size))
            for numbers in parts:
                yield from self.read(numbers)

    def first(self, size: int = 1) -> Batch:
        """Give the first batch, or raise SbnconvError if no sample can be used."""
        for batch in self.batches(size):
            return batch
        raise SbnconvError(" ".join(["the data has no sample that can be used.", *self.notes]))

    def groups(self) -> list[Array]:
        """Sort the numbers into groups that can share a batch: the user's own, or else largest first."""
        keys = self.store.batch_of(self.numbers)
        if not self.is_divisible:
            return np.split(self.numbers, np.flatnonzero(np.diff(keys)) + 1)
        order = np.argsort(kinds := self.store.kinds[keys], kind="stable")
        groups = np.split(self.numbers[order], np.flatnonzero(np.diff(kinds[order])) + 1)
        return sorted(filter(len, groups), key=len, reverse=True)

    def read(self, numbers: Array) -> Iterator[Labelled]:
        """Read samples of one group as the model takes them. A processor may give them several sizes."""
        inputs = self.store.read(numbers)
        labels = inputs.pop(LABELS, None)
        name, first = next(iter(inputs.items()))
        source, target = self.layouts
        if first.dtype == object:
            parts = self._decoded(first, numbers)
        else:
            first = rearranged(first, source, "NCHW")
            parts = [(np.arange(len(numbers)), self.image.normalize(first) if self.image else first)]
        for rows, first in parts:
            batch = self._cast(inputs | {name: rearranged(first, "NCHW", target)})
            batch, rows = self._finite(batch, rows, numbers)
            if self.is_unbatched:
                batch = {key: x[0, ...] if x.shape[:1] == (1,) else x for key, x in batch.items()}
            if len(rows) and any(array.size for array in batch.values()):
                yield Labelled(batch, None if labels is None else labels[rows])

    def _decoded(self, paths: Array, numbers: Array) -> list[tuple[Array, Array]]:
        """Decode the images, and give those of each size after their positions among `paths`."""
        assert self.image is not None
        by_shape: dict[tuple[int, ...], dict[int, Array]] = {}
        for row, (path, number) in enumerate(zip(paths, numbers.tolist(), strict=True)):
            try:
                with open_image(path) as file:
                    image = self.image.decode(file)
                    # An MPO is a photograph and its preview.
                    if getattr(file, "is_animated", False) and file.format != "MPO":
                        self.store.animated.add(number)
            except (SbnconvError, MemoryError):
                raise
            except Exception as error:  # Each of Pillow's decoders has errors of its own.
                self.store.undecoded[number] = f"{path} ({describe(error)})"
            else:
                by_shape.setdefault(image.shape, {})[row] = image
        return [(np.array(list(images)), np.stack(list(images.values()))) for images in by_shape.values()]

    def _cast(self, batch: Batch) -> Batch:
        def dtype_of(name: str, array: Array) -> np.dtype:
            is_float = array.dtype.kind not in "biuc"
            return self.dtypes.get(name, self.float_dtype if is_float else array.dtype.newbyteorder("="))

        with np.errstate(over="ignore"):
            return {name: np.asarray(x, dtype_of(name, x), order="C") for name, x in batch.items()}

    def _finite(self, batch: Batch, rows: Array, numbers: Array) -> tuple[Batch, Array]:
        """Leave out each sample with NaN or Inf, or the whole batch if it cannot be cut."""
        if all(np.isfinite(array).all() for array in batch.values()):
            return batch, rows
        sound = np.full(len(rows), self.is_divisible)
        for array in batch.values() if self.is_divisible else ():
            sound &= np.isfinite(array).all(tuple(range(1, array.ndim)))
        self.store.nonfinite.update(numbers[rows[~sound]].tolist())
        if not sound.any():
            return batch, rows[sound]
        return {name: array[sound] if array.ndim else array for name, array in batch.items()}, rows[sound]

"""Real inputs, in whatever batches a job wants them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sbnconv._caller import option
from sbnconv._data.batches import Batch, ModelInputs
from sbnconv._data.examples import Array
from sbnconv._data.images import ImageStore
from sbnconv._data.normalization import IMAGENET, USUAL_NORMALIZATIONS, Normalization
from sbnconv._data.stores import SpooledStore, Store
from sbnconv._errors import SbnconvError
from sbnconv._text import count, listing

_SAMPLES_TO_CHOOSE_BY = 16


@dataclass(frozen=True)
class Samples:
    """Samples that can be read any number of times, always in the same shuffled order.

    Those with NaN or Inf, and images that cannot be decoded, are left out as they are met.
    """

    store: Store
    inputs: ModelInputs
    # The numbers in `store`, shuffled, in groups that can share a batch.
    groups: Sequence[Sequence[int]]
    # None unless the first input is pixels.
    normalization: Normalization | None = None
    # Where `normalization` came from, to complete "Images were normalised as imagenet, ...".
    origin: str = ""
    # The first input holds images whose channel axis may be last or absent.
    rearranges: bool = False
    nonfinite: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    @property
    def used(self) -> int:
        """How many are not left out, once all have been read."""
        return len(self) - len(self.nonfinite) - len(self._unreadable)

    @property
    def is_cut_short(self) -> bool:
        """Whether these are only the first of a loader's samples."""
        return isinstance(self.store, SpooledStore) and self.store.is_cut_short

    def batches(self, size: int) -> Iterator[Batch]:
        """All the samples, in even batches of at most `size`."""
        for group in self.groups:
            for numbers in np.array_split(np.asarray(group), math.ceil(len(group) / size)):
                if (batch := self.read(numbers.tolist())) is not None:
                    yield batch

    def first(self, size: int = 1) -> Batch:
        """One batch of at most `size`. Raises SbnconvError if no sample can be used."""
        for batch in self.batches(size):
            return batch
        raise SbnconvError(" ".join(["the data has no sample that can be used.", *self._omissions()]))

    def read(self, numbers: Sequence[int]) -> Batch | None:
        """These samples of one group, as the model takes them. None if all of them are left out."""
        if not numbers:
            return None
        batch = self.store.read(numbers)
        name = next(iter(batch))
        if self.rearranges:
            batch[name] = self._channels_first(batch[name])
        if self.normalization is not None:
            batch[name] = self.normalization.apply(batch[name])
        if self.inputs.channels_last and (self.rearranges or isinstance(self.store, ImageStore)):
            batch[name] = np.moveaxis(batch[name], 1, -1)
        with np.errstate(over="ignore"):
            batch = {
                name: np.asarray(array, self._dtype(name, array), order="C") for name, array in batch.items()
            }
        return self._finite(batch, numbers)

    def normalized(self, normalization: Normalization, origin: str) -> "Samples":
        return replace(self, normalization=normalization, origin=origin)

    def with_best_normalization(self, misfit: Callable[[Batch], float]) -> "Samples":
        """For pixels whose scaling nobody has named: the usual one for which `misfit` is least.

        `misfit` says how far the first BatchNorm's input is from its statistics, or NaN if it cannot tell.
        """
        if self.normalization is None or self.origin:
            return self
        options = [
            self.normalized(each, "which fits the first BatchNorm best") for each in USUAL_NORMALIZATIONS
        ]
        scores = np.array([misfit(each.first(_SAMPLES_TO_CHOOSE_BY)) for each in options])
        if not np.isfinite(scores).any():
            return self.normalized(IMAGENET, "as a guess, since no BatchNorm statistics could tell")
        return options[int(np.nanargmin(scores))]

    def notes(self) -> list[str]:
        """What was assumed, and what has been left out so far."""
        notes = []
        if self.normalization is not None:
            origin = self.origin or "as a guess"
            notes.append(f"Images were normalised as {self.normalization}, {origin}.")
            notes[-1] += option(" --normalize sets that.", "")
        if isinstance(self.store, ImageStore) and self.inputs.image_shape:
            _, height, width = self.inputs.image_shape
            notes.append(f"Images were scaled and cropped to {height}x{width}.")
            notes[-1] += option(" --input sets another size.", "")
        if isinstance(self.store, SpooledStore) and self.store.may_hold_labels:
            notes.append(
                "The data's two tensors were taken for two batches. If the second holds labels, give the "
                "first alone."
            )
        return notes + self._omissions()

    @property
    def _unreadable(self) -> dict[str, str]:
        failures = self.store.unreadable if isinstance(self.store, ImageStore) else {}
        return {str(path): reason for path, reason in failures.items()}

    def _omissions(self) -> list[str]:
        notes = []
        if self.nonfinite:
            notes.append(f"Left out {count(len(self.nonfinite), 'sample')} with NaN or Inf.")
        if failures := self._unreadable:
            notes.append(
                f"Left out {count(len(failures), 'file')} that could not be decoded: {listing(failures)} "
                f"({next(iter(failures.values()))})."
            )
        return notes

    def _channels_first(self, images: Array) -> Array:
        if images.ndim == 3:
            return images[:, None]
        channels = self.inputs.image_shape[0] if self.inputs.image_shape else None
        return np.moveaxis(images, -1, 1) if images.shape[1] != channels == images.shape[-1] else images

    def _dtype(self, name: str, array: Array) -> np.dtype:
        is_whole = array.dtype.kind in "biuc"
        return self.inputs.dtypes.get(name, array.dtype if is_whole else self.inputs.float_dtype)

    def _finite(self, batch: Batch, numbers: Sequence[int]) -> Batch | None:
        arrays = [array for array in batch.values() if array.ndim]
        if not any(array.size for array in batch.values()):
            return None
        if any(len(array) != len(numbers) for array in arrays):  # It is one whole, or has lost an image.
            if all(np.isfinite(array).all() for array in arrays):
                return batch
            self.nonfinite.update(numbers)
            return None
        sound = np.ones(len(numbers), bool)
        for array in arrays:
            sound &= np.isfinite(array).reshape(len(array), -1).all(axis=1)
        if sound.all():
            return batch
        self.nonfinite.update(np.asarray(numbers)[~sound].tolist())
        return (
            {name: array[sound] if array.ndim else array for name, array in batch.items()}
            if sound.any()
            else None
        )

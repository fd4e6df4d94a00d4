"""Holds samples so that any of them can be read again, without holding them all in memory."""

import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from sbnconv._data.batches import Batch
from sbnconv._errors import SbnconvError
from sbnconv._text import listing

_SPOOL_IN_MEMORY = 64 << 20


class Store(Protocol):
    @property
    def groups(self) -> Sequence[Sequence[int]]:
        """The numbers of the samples, in groups that have one shape and so can share a batch."""

    def read(self, numbers: Sequence[int]) -> Batch:
        """Samples of one group, as a batch."""


class ArrayStore:
    """Arrays with samples along their first axis. They may be mapped from a file."""

    def __init__(self, arrays: Batch) -> None:
        lengths = _lengths(arrays)
        if len(lengths) != 1:
            shapes = listing((f"{name} {list(array.shape)}" for name, array in arrays.items()), 8)
            raise SbnconvError(
                f"the data needs equally many samples along each first axis, but has {shapes}."
            )
        self._arrays = arrays
        self.groups = [range(lengths.pop())]

    def read(self, numbers: Sequence[int]) -> Batch:
        return {
            name: np.asarray(array[list(numbers) if array.shape else ()])
            for name, array in self._arrays.items()
        }


class SpooledStore:
    """Batches that can be read only once, such as a DataLoader's, copied to a temporary file.

    A batch whose tensors differ in length, such as a graph's nodes and edges, counts as one sample.
    """

    def __init__(self, batches: Iterable[Batch], limit: int | None, limit_bytes: int | None = None) -> None:
        # Reading stopped at a limit, so there may have been more.
        self.is_cut_short = False
        # The batches were two bare tensors, of which the second might as well be the first's labels.
        self.may_hold_labels = False
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY, prefix="sbnconv-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # By where it starts in the file, which is also its number: each sample's group.
        self._layouts: dict[int, _Layout] = {}
        self._groups: dict[object, tuple[_Layout, list[int]]] = {}
        for batch in batches:
            arrays = {name: np.asarray(array) for name, array in batch.items()}
            self._add(arrays, None if limit is None else limit - len(self._layouts))
            has_enough = limit is not None and len(self._layouts) >= limit
            if has_enough or (limit_bytes is not None and self._file.tell() >= limit_bytes):
                self.is_cut_short = True
                break

    @property
    def groups(self) -> list[list[int]]:
        return [numbers for _, numbers in self._groups.values()]

    def read(self, numbers: Sequence[int]) -> Batch:
        layout = self._layouts[numbers[0]]
        records = np.empty(len(numbers), layout.record)
        for row, number in enumerate(numbers):
            self._file.seek(number)
            records[row] = np.frombuffer(self._file.read(layout.record.itemsize), layout.record)[0]
        return {
            name: np.array(records[name][0] if name in layout.whole else records[name])
            for name in layout.names
        }

    def _add(self, batch: Batch, most: int | None) -> None:
        if not any(array.size for array in batch.values()):
            return
        layout = _Layout(batch)
        layout, numbers = self._groups.setdefault(layout.key, (layout, []))
        length = 1 if len(layout.whole) == len(batch) else _lengths(batch).pop()
        records = np.empty(length, layout.record)
        for name, array in batch.items():
            records[name] = array
        for record in records[:most]:
            numbers.append(self._file.tell())
            self._layouts[numbers[-1]] = layout
            try:
                self._file.write(record.tobytes())
            except OSError as error:
                raise SbnconvError(
                    f"the data does not fit in {tempfile.gettempdir()} ({error.strerror}). Use fewer "
                    "samples, or set TMPDIR to a larger folder."
                ) from error


class _Layout:
    """How the samples of one group lie in the file."""

    def __init__(self, batch: Batch) -> None:
        divisible = len(_lengths(batch)) == 1
        self.names = list(batch)
        # The inputs that have no axis of samples.
        self.whole = {name for name, array in batch.items() if not (divisible and array.shape)}
        self.record = np.dtype(
            [
                (name, array.dtype, array.shape if name in self.whole else array.shape[1:])
                for name, array in batch.items()
            ]
        )
        # Samples share a batch only if they agree on those.
        self.key: object = (
            (self.record, *(batch[name].tobytes() for name in sorted(self.whole))) if divisible else self
        )


def _lengths(batch: Batch) -> set[int]:
    return {array.shape[0] for array in batch.values() if array.shape}

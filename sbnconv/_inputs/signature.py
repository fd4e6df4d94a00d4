"""What a model takes: the names, types and shapes of its inputs, and which of their axes are dynamic."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._inputs.images import ImageFormat
from sbnconv._runtime import Batch, Runner
from sbnconv._runtime.drift import Array
from sbnconv._source import InputSpec, default_axis_name
from sbnconv._text import listing

BATCH = "batch"

Shape = tuple[int, ...]
# By the name of a dynamic axis.
Sizes = dict[str, int]
# Where the sizes are from. A graph or a caller's example declares them.
Origin = Literal["flags", "declared", "data", "config", "proposal"]


@dataclass(frozen=True)
class Signature:
    """The inputs of one call, in the model's order.

    Attributes:
        specs: Each has a name and a type. A dynamic axis has a name for its size, and the batch is `BATCH`.
        sizes: The example's size along each dynamic axis. Axes of one name always have one size.
        origin: Where those sizes are from.
        requested: The dynamic axes that the user named. Each must work.
        proposed: Those that are dynamic because nobody gave their size. See `settle_sizes`.
        batch_name: What the user calls `BATCH`.
        image: How an image becomes the first input, as far as that is known or was assumed.
    """

    specs: tuple[InputSpec, ...]
    sizes: Mapping[str, int]
    origin: Origin
    requested: frozenset[str] = frozenset()
    proposed: frozenset[str] = frozenset()
    batch_name: str = BATCH
    image: ImageFormat | None = None

    def __str__(self) -> str:
        return listing((str(spec.at(self.sizes)) for spec in self.specs), 8)

    @property
    def names(self) -> list[str]:
        return [str(spec.name) for spec in self.specs]

    @property
    def axes(self) -> dict[str, dict[int, str]]:
        """By input, the name of each dynamic axis."""
        return {str(spec.name): spec.dynamic_axes for spec in self.specs}

    @property
    def batched(self) -> list[str]:
        """The inputs whose first axis is a dynamic batch."""
        return [str(spec.name) for spec in self.specs if spec.shape[:1] == (BATCH,)]

    @property
    def batch_size(self) -> int:
        """The size of the dynamic batch, or else of the first axis that there is."""
        return self.sizes.get(BATCH) or next((shape[0] for shape in self.shapes_at().values() if shape), 1)

    def shapes_at(self, sizes: Mapping[str, int] | None = None) -> dict[str, Shape]:
        """Give each input's shape. A dynamic axis that `sizes` leaves out keeps the example's size."""
        return {str(spec.name): spec.shape_at({**self.sizes, **(sizes or {})}) for spec in self.specs}

    def sizes_of(self, batch: Batch) -> Sizes:
        """Read the size of each dynamic axis from another call of the same model."""
        sizes: Sizes = {}
        for name, axes in self.axes.items():
            for axis, label in axes.items():
                sizes.setdefault(label, batch[name].shape[axis])
        return sizes

    def fits(self, batch: Batch) -> bool:
        """Tell whether `batch` has these inputs and shapes, but for its number of samples."""
        if {name: array.ndim for name, array in batch.items()} != {s.name: len(s.shape) for s in self.specs}:
            return False
        shapes = self.shapes_at(self.sizes_of(batch))
        return all(batch[name].shape[1:] == shape[1:] for name, shape in shapes.items())

    def resized(self, batch: Batch, sizes: Mapping[str, int] | None = None) -> Batch:
        """Repeat or cut the arrays to `shapes_at(sizes)`."""
        return {name: repeat_to(batch[name], shape) for name, shape in self.shapes_at(sizes).items()}

    def fixed(self, *names: str) -> "Signature":
        """Fix the axes of these names at the example's size."""
        specs = tuple(
            replace(spec, shape=tuple(self.sizes[str(n)] if n in names else n for n in spec.shape))
            for spec in self.specs
        )
        sizes = {name: size for name, size in self.sizes.items() if name not in names}
        return replace(
            self,
            specs=specs,
            sizes=sizes,
            requested=self.requested - set(names),
            proposed=self.proposed - set(names),
        )

    def with_batch(self, inputs: Iterable[str]) -> "Signature":
        """Make the first axis of just these inputs the dynamic batch. Other dynamic axes stay."""
        inputs, plain = list(inputs), self.fixed(BATCH)
        specs = tuple(replace(s, shape=(BATCH, *s.shape[1:])) if s.name in inputs else s for s in plain.specs)
        sizes = {BATCH: self.shapes_at()[inputs[0]][0]} if inputs else {}
        return replace(plain, specs=specs, sizes={**sizes, **plain.sizes})

    def with_proposed_axes(self, axes: Mapping[int, str]) -> "Signature":
        """Make these axes of the first input dynamic, since nobody gave their size."""
        first, *others = self.specs
        sizes = {name: int(first.shape[axis]) for axis, name in axes.items()}
        first = replace(first, shape=tuple(axes.get(axis, size) for axis, size in enumerate(first.shape)))
        return replace(self, specs=(first, *others), sizes={**self.sizes, **sizes}, proposed=frozenset(sizes))

    def does_not_run(self, cause: object) -> SbnconvError:
        how = option("with --input", "as example_inputs or inputs=")
        return SbnconvError(
            f"the model does not run on {self}: {cause}. Give the inputs that it takes, {how}."
        )


def repeat_to(array: Array, shape: Sequence[int]) -> Array:
    """Repeat or cut `array` along each axis to this shape."""
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def agree(shape: Sequence[int | str | None], other: Sequence[int | str | None]) -> bool:
    """Tell whether two shapes can be the same one."""
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(
        a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int)
    )


def flags_from_dynamic_axes(
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]], runner: Runner, example: Batch
) -> tuple[InputSpec, ...]:
    """Turn `dynamic_axes`, as `torch.onnx.export` takes them, into `--input`.

    Entries for outputs are ignored, as their sizes follow.
    """
    if not isinstance(dynamic_axes, Mapping):
        raise SbnconvError('dynamic_axes must be a dict, as in {"x": {2: "height", 3: "width"}}.')
    others = [name for name in dynamic_axes if name not in example]
    if others and (unknown := set(others) - set(runner.trial(example))):
        raise SbnconvError(
            f"dynamic_axes names {min(unknown)!r}, but the model's inputs are {listing(example, 8)}."
        )
    specs, sizes = [], Sizes()
    for name, array in example.items():
        shape: list[int | str] = list(array.shape)
        axes = dynamic_axes.get(name, ())
        for axis in [axes] if isinstance(axes, int) else axes:
            if not isinstance(axis, int) or not -array.ndim <= axis < array.ndim:
                raise SbnconvError(f"dynamic_axes has axis {axis!r} for {name}, which has {array.ndim} axes.")
            label = axes[axis] if isinstance(axes, Mapping) else default_axis_name(name, axis % array.ndim)
            if not isinstance(label, str) or not re.fullmatch(r"[A-Za-z_]\w*", label):
                raise SbnconvError(f'dynamic_axes calls an axis {label!r}. Use one word, such as "height".')
            if sizes.setdefault(label, array.shape[axis]) != array.shape[axis]:
                raise SbnconvError(
                    f"dynamic_axes calls two axes {label!r}, but their sizes in the example are "
                    f"{sizes[label]} and {array.shape[axis]}. Give them different names."
                )
            shape[axis] = label
        specs.append(InputSpec(tuple(shape), name))
    return tuple(specs)

"""What a model takes: the names, types and shapes of its inputs, and which of their axes are dynamic."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._inputs.images import ImageFormat
from sbnconv._runtime import Batch, Parameter, Runner
from sbnconv._runtime.drift import Array
from sbnconv._source import InputConfig, InputSpec, batch_axis_name, default_axis_name
from sbnconv._text import count, listing

BATCH = "batch"

Shape = tuple[int, ...]
# By the name of a dynamic axis.
Sizes = dict[str, int]
# By the name of an input. A size that is not known yet has a name.
Specs = dict[str, InputSpec]
# Where the sizes are from. A graph or a caller's example declares them.
Origin = Literal["flags", "declared", "data", "config", "proposal"]

_AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
# By the number of an input's axes, the likeliest first. They only ever propose.
_USUAL_SIZES: dict[int, list[Shape]] = {
    4: [(size, size) for size in (224, 256, 32, 28, 64, 96, 112, 128, 160, 299, 384, 512)],
    5: [(32, 32, 32), (16, 112, 112), (64, 64, 64)],
}
_USUAL_LENGTHS: list[Shape] = [(size,) for size in (128, 256, 1024, 64, 32, 16, 16000)]
_BEFORE_UPSAMPLING = 8
_COLOURS = 3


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


def declares_inputs(runner: Runner) -> bool:
    """Tell whether the model is a graph, or came with a caller's example."""
    return all(each.dtype is not None for each in runner.parameters) and bool(runner.parameters)


def match_flags(flags: Sequence[InputSpec], runner: Runner) -> Specs:
    """Give each `--input` to an input of the model: by its name, and the others in order.

    Where none of the names is a torch model's own, they are what a graph's inputs are to be called.
    """
    names = [each.name for each in runner.parameters]
    given = [spec.name for spec in flags if spec.name]
    flag = option("--input", "inputs=")
    if twice := next((name for name in given if given.count(name) > 1), None):
        raise SbnconvError(f"{flag} names {twice} twice. Give each input once.")
    if declares_inputs(runner):
        offered = f"the model has {count(len(names), 'input')}: {listing(names, 8)}"
        if unknown := next((name for name in given if name not in names), None):
            raise SbnconvError(f"{flag} names {unknown!r}, but {offered}.")
        if len(flags) > len(names):
            raise SbnconvError(f"{flag} gives {count(len(flags), 'input')}, but {offered}.")
    names += [f"input_{index}" for index in range(len(names), len(flags))]
    free = (name for name in names if name not in given)
    matched = {spec.name or next(free): spec for spec in flags}
    return {name: matched[name] for name in (*names, *matched) if name in matched}


def known_specs(flags: Specs, runner: Runner) -> Specs:
    """Combine `--input` with what the model declares. An input of which neither speaks is left out."""
    if not declares_inputs(runner):
        return flags
    by_axis_name = {
        declared: size
        for each in runner.parameters
        if each.name in flags
        for declared, size in zip(each.shape or (), flags[each.name].shape, strict=False)
        if isinstance(declared, str) and isinstance(size, int)
    }
    specs = {}
    for each in runner.parameters:
        flag = flags.get(each.name)
        if flag is not None:
            _check_flag(flag, each)
        if each.shape is None:
            shape = None if flag is None else list(flag.shape)
        else:
            # Unknown sizes are named by their place, so that an image and its mask get the same ones.
            shape = [
                next(
                    (
                        n
                        for n in (size, flag and flag.shape[axis], by_axis_name.get(str(size)))
                        if isinstance(n, int)
                    ),
                    f"axis{axis - len(each.shape)}" if axis else BATCH,
                )
                for axis, size in enumerate(each.shape)
            ]
        if shape is not None:
            specs[each.name] = InputSpec(tuple(shape), each.name, str(each.dtype))
    return specs


def _check_flag(flag: InputSpec, declared: Parameter) -> None:
    fits = declared.shape is None or agree(flag.shape, declared.shape)
    if not fits or flag.dtype not in (None, str(declared.dtype)):
        own = InputSpec(
            tuple("?" if n is None else n for n in declared.shape or ()), None, str(declared.dtype)
        )
        raise SbnconvError(
            f"{option('--input', 'inputs')} {flag} does not fit the input {declared.name}, which is {own}. "
            "A fixed size can be made dynamic, with a name, but not changed."
        )


def proposed_spec(runner: Runner, config: InputConfig) -> InputSpec | None:
    """Describe the first input from a config or the first weights. Only a saved config fixes its sizes."""
    first = runner.first_weights()
    if config.shape is not None and config.is_saved:
        return InputSpec(config.shape)
    if config.shape is not None:
        return InputSpec((*config.shape[:2], *_AXIS_NAMES.get(len(config.shape) - 2, ())))
    if first is None:
        return None
    known = [size for size in first.shape if size is not None]
    names = _AXIS_NAMES.get(len(first.shape) - len(known), ())
    return InputSpec((1, *known, *names), dtype="int64" if first.takes_indices else None)


def likely_sizes(specs: Specs, runner: Runner, preferred: Iterable[Shape | None] = ()) -> Iterator[Sizes]:
    """Propose a size for each named axis, the likeliest first.

    Args:
        preferred: Shapes of the first input to try before the usual ones.
    """
    first, weights = next(iter(specs.values())), runner.first_weights()
    batch = batch_axis_name(specs.values())
    given: Sizes = {batch: 1} if batch else {}
    channels = weights.shape[0] if weights and len(weights.shape) + 1 == len(first.shape) else None
    # With its last size fixed, the input may have its channels there.
    if channels is not None and {1, len(first.shape) - 1} <= first.dynamic_axes.keys():
        given[first.dynamic_axes[1]] = channels

    def usual(attempt: int) -> Sizes:
        sizes = dict(given)
        for spec in specs.values():
            ndim = len(spec.shape)
            choices = _USUAL_SIZES.get(ndim, _USUAL_LENGTHS)
            choice = list(choices[attempt % len(choices)])
            if ndim in _USUAL_SIZES and {1, ndim - 1} <= spec.dynamic_axes.keys():
                sizes.setdefault(spec.dynamic_axes[1], _COLOURS)
            for name in reversed(spec.dynamic_axes.values()):
                sizes.setdefault(name, choice.pop() if len(choice) > 1 else choice[0])
        return sizes

    proposals = [
        usual(0) | {name: shape[axis] for axis, name in first.dynamic_axes.items() if name != batch}
        for shape in preferred
        if shape is not None and len(shape) == len(first.shape)
    ]
    if weights is not None and weights.upsamples:
        proposals += [dict.fromkeys(usual(0), size) | given for size in (_BEFORE_UPSAMPLING, 1)]
    proposals += map(usual, range(len(_USUAL_SIZES[4])))
    return (sizes for index, sizes in enumerate(proposals) if sizes not in proposals[:index])


def signature_of(example: Batch, flags: Specs, runner: Runner, origin: Origin) -> Signature:
    """Describe `example`, with the dynamic axes that `--input` names or the model declares.

    Exporters give an image and its mask different names, or none, for sizes that have to be equal. So
    declared axes of one place and size change together, whatever the file calls them.
    """
    declared = {each.name: each.shape for each in runner.parameters if each.dtype is not None}
    batch_name = batch_axis_name(flags.values())
    by_place: dict[tuple[int, int], str] = {}
    sizes: Sizes = {}
    specs, requested = [], set()
    for name, array in example.items():
        flag = flags.get(name)
        asked = flag.dynamic_axes if flag and len(flag.shape) == array.ndim else {}
        # A graph that declares no shape is taken to have a batch.
        own = (
            (None, *array.shape[1:]) if declared.get(name, ()) is None else declared.get(name) or array.shape
        )
        shape: list[int | str] = list(array.shape)
        for axis, (size, written) in enumerate(zip(array.shape, own, strict=False)):
            place = (axis - array.ndim if axis else 0, size)
            if axis in asked and (axis or isinstance(written, int)):
                label = BATCH if asked[axis] == batch_name else asked[axis]
            elif not isinstance(written, int):
                label = by_place.get(place) or (written if axis else BATCH) or ""
            else:
                continue
            if not label or sizes.get(label, size) != size or (label == BATCH and axis and axis not in asked):
                label = default_axis_name(name, axis or array.ndim)
            shape[axis], sizes[label] = label, size
            by_place.setdefault(place, label)
            if axis in asked:
                requested.add(label)
        specs.append(InputSpec(tuple(shape), name, array.dtype.name))
    return Signature(tuple(specs), sizes, origin, frozenset(requested), batch_name=batch_name or BATCH)


def with_proposed_axes(signature: Signature, spec: InputSpec) -> Signature:
    """Make dynamic those axes of the first input that have a name in `spec`."""
    first, *others = signature.specs
    sizes = {name: int(first.shape[axis]) for axis, name in spec.dynamic_axes.items()}
    shape = tuple(spec.dynamic_axes.get(axis, size) for axis, size in enumerate(first.shape))
    specs = (replace(first, shape=shape), *others)
    return replace(signature, specs=specs, sizes={**signature.sizes, **sizes}, proposed=frozenset(sizes))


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

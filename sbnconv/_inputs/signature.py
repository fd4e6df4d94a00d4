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
from sbnconv._source import InputConfig, InputSpec, Source, batch_axis_name, default_axis_name
from sbnconv._text import count, listing

BATCH = "batch"

Shape = tuple[int, ...]
# By the name of a dynamic axis.
Sizes = dict[str, int]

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
        origin: A graph or a caller's example declares the inputs. Otherwise they are inferred.
        requested: The dynamic axes that the user named. Each must work.
        proposed: Those that are dynamic because nobody gave their size. See `settle_sizes`.
        batch_name: What the user calls `BATCH`.
        image: How an image becomes the first input, as far as that is known or was assumed.
    """

    specs: tuple[InputSpec, ...]
    sizes: Mapping[str, int]
    origin: Literal["declared", "inferred"] = "inferred"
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
        requested, proposed = self.requested - set(names), self.proposed - set(names)
        return replace(self, specs=specs, sizes=sizes, requested=requested, proposed=proposed)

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


class Known:
    """What the flags, the model and its config say.

    Attributes:
        is_declared: The model is a graph, or came with a caller's example, so it declares its inputs.
        flags: Each `--input`, by the name of the input that it describes.
        specs: Those, combined with what is declared. A size that neither gives has a name.
        required: The inputs that a call must have, in order.
        optional: The others.
        scaling: The normalization or the processor for pixels. It has neither if none is known.
        saved_shape: Of the first input, in a config that was saved with the weights.
    """

    def __init__(self, source: Source, runner: Runner, config: InputConfig | None = None) -> None:
        config = config or InputConfig()
        self.runner, self.config, self.first_weights = runner, config, runner.first_weights()
        self._declared = {each.name: each for each in runner.parameters if each.dtype is not None}
        self.is_declared = bool(self._declared)
        self.flags = self._match(source.inputs)
        self.specs = self._combine() if self.is_declared else self.flags
        names = [each.name for each in runner.parameters]
        if not self.flags.keys() & set(names):  # They are what a graph's inputs are to be called.
            names[: len(self.flags)] = self.flags
        needed = {each.name for each in runner.parameters if each.is_required} | set(self.flags)
        names = list(dict.fromkeys([*names, *self.flags])) or ["input_0"]
        self.required = [name for name in names if name in needed] or names[:1]
        self.optional = [name for name in names if name not in self.required]
        self.scaling = ImageFormat(0, None, source.normalize)
        if config.is_saved and source.normalize is None:
            self.scaling = ImageFormat(0, None, config.normalization, config.processor)
        self.saved_shape = config.shape if config.is_saved else None

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        """The type of each input for which that is known."""
        given = {name: self.dtype_of(spec) for name, spec in self.flags.items() if spec.dtype}
        return given | {name: np.dtype(each.dtype) for name, each in self._declared.items()}

    def dtype_of(self, spec: InputSpec) -> np.dtype:
        return self.runner.float_dtype if spec.dtype in (None, "bfloat16") else np.dtype(spec.dtype)

    def proposed_spec(self) -> InputSpec | None:
        """Describe the first input from a config or the first weights. Only a saved one fixes sizes."""
        shape, weights = self.config.shape, self.first_weights
        if shape is not None:
            return InputSpec(self.saved_shape or (*shape[:2], *_AXIS_NAMES.get(len(shape) - 2, ())))
        if weights is None:
            return None
        known = [size for size in weights.shape if size is not None]
        names = _AXIS_NAMES.get(len(weights.shape) - len(known), ())
        return InputSpec((1, *known, *names), dtype="int64" if weights.takes_indices else None)

    def likely_sizes(self, specs: Sequence[InputSpec], preferred: Shape | None = None) -> Iterator[Sizes]:
        """Propose a size for each named axis: as in the `preferred` shape, the config's, or a usual one."""
        first, weights, batch = specs[0], self.first_weights, batch_axis_name(specs)
        given: Sizes = {batch: 1} if batch else {}
        for spec in specs:
            ndim = len(spec.shape)
            is_shown = spec is first and weights is not None and len(weights.shape) + 1 == ndim
            channels = weights.shape[0] if weights and is_shown else _COLOURS * (ndim in _USUAL_SIZES)
            # With its last size fixed, an input may have its channels there.
            if channels and {1, ndim - 1} <= spec.dynamic_axes.keys():
                given.setdefault(spec.dynamic_axes[1], channels)
        proposals = [_usual_sizes(specs, given, attempt) for attempt in range(len(_USUAL_SIZES[4]))]
        usual = proposals[0]
        if weights is not None and weights.upsamples:
            proposals[:0] = [dict.fromkeys(usual, size) | given for size in (_BEFORE_UPSAMPLING, 1)]
        proposals[:0] = [
            usual | {name: shape[axis] for axis, name in first.dynamic_axes.items() if name != batch}
            for shape in (preferred, self.config.shape)
            if shape is not None and len(shape) == len(first.shape)
        ]
        return (sizes for index, sizes in enumerate(proposals) if sizes not in proposals[:index])

    def signature_of(self, example: Batch, image: ImageFormat | None) -> Signature:
        """Describe `example`, with the dynamic axes that `--input` names or the model declares.

        Exporters give an image and its mask different names, or none, for sizes that have to be equal. So
        declared axes of one place and size change together, whatever the file calls them.
        """
        batch_name = batch_axis_name(self.flags.values())
        by_place: dict[tuple[int, int], str] = {}
        sizes: Sizes = {}
        specs, requested = [], set()
        for name, array in example.items():
            flag = self.flags.get(name)
            asked = flag.dynamic_axes if flag and len(flag.shape) == array.ndim else {}
            declared = self._declared[name].shape if name in self._declared else array.shape
            if declared is None:  # A graph that declares no shape is taken to have a batch.
                declared = (None, *array.shape[1:])
            shape: list[int | str] = list(array.shape)
            for axis, (size, written) in enumerate(zip(array.shape, declared, strict=False)):
                place = (axis - array.ndim if axis else 0, size)
                if axis in asked and (axis or isinstance(written, int)):
                    label = BATCH if asked[axis] == batch_name else asked[axis]
                elif not isinstance(written, int):
                    label = by_place.get(place) or (written if axis else BATCH) or ""
                else:
                    continue
                is_taken = sizes.get(label, size) != size or (label == BATCH and axis and axis not in asked)
                if is_taken or not label:
                    label = default_axis_name(name, axis or array.ndim)
                shape[axis], sizes[label] = label, size
                by_place.setdefault(place, label)
                if axis in asked:
                    requested.add(label)
            specs.append(InputSpec(tuple(shape), name, array.dtype.name))
        signature = Signature(tuple(specs), sizes, "declared" if self.is_declared else "inferred")
        return replace(signature, requested=frozenset(requested), batch_name=batch_name or BATCH, image=image)

    def _match(self, flags: Sequence[InputSpec]) -> dict[str, InputSpec]:
        """Give each `--input` to an input of the model: by its name, and the others in order."""
        names = [each.name for each in self.runner.parameters]
        given = [spec.name for spec in flags if spec.name]
        flag = option("--input", "inputs=")
        if twice := next((name for name in given if given.count(name) > 1), None):
            raise SbnconvError(f"{flag} names {twice} twice. Give each input once.")
        if self.is_declared:
            offered = f"the model has {count(len(names), 'input')}: {listing(names, 8)}"
            if unknown := next((name for name in given if name not in names), None):
                raise SbnconvError(f"{flag} names {unknown!r}, but {offered}.")
            if len(flags) > len(names):
                raise SbnconvError(f"{flag} gives {count(len(flags), 'input')}, but {offered}.")
        names += [f"input_{index}" for index in range(len(names), len(flags))]
        free = (name for name in names if name not in given)
        matched = {spec.name or next(free): spec for spec in flags}
        return {name: matched[name] for name in (*names, *matched) if name in matched}

    def _combine(self) -> dict[str, InputSpec]:
        """Put the sizes in `--input` into the declared shapes, also by way of another input's axis."""
        by_axis_name: dict[object, int] = {}
        for name, flag in self.flags.items():
            _check_flag(flag, self._declared[name])
            pairs = zip(self._declared[name].shape or (), flag.shape, strict=False)
            by_axis_name |= {
                own: size for own, size in pairs if isinstance(own, str) and isinstance(size, int)
            }
        specs = {}
        for name, each in self._declared.items():
            given = self.flags[name].shape if name in self.flags else each.shape
            if given is None:
                continue
            shape: list[int | str] = []
            for axis, (own, size) in enumerate(zip(each.shape or given, given, strict=True)):
                # An unknown size is named by its place, so that an image and its mask get the same one.
                place = f"axis{axis - len(given)}" if axis else BATCH
                fixed = (each for each in (own, size, by_axis_name.get(own)) if isinstance(each, int))
                shape.append(next(fixed, place))
            specs[name] = InputSpec(tuple(shape), name, str(each.dtype))
        return specs


def _check_flag(flag: InputSpec, declared: Parameter) -> None:
    fits = declared.shape is None or agree(flag.shape, declared.shape)
    if not fits or flag.dtype not in (None, str(declared.dtype)):
        shape = tuple("?" if size is None else size for size in declared.shape or ())
        own = InputSpec(shape, None, str(declared.dtype))
        raise SbnconvError(
            f"{option('--input', 'inputs')} {flag} does not fit the input {declared.name}, which is {own}. "
            "A fixed size can be made dynamic, with a name, but not changed."
        )


def _usual_sizes(specs: Iterable[InputSpec], given: Sizes, attempt: int) -> Sizes:
    sizes = dict(given)
    for spec in specs:
        choices = _USUAL_SIZES.get(len(spec.shape), _USUAL_LENGTHS)
        choice = list(choices[attempt % len(choices)])
        for name in reversed(spec.dynamic_axes.values()):
            sizes.setdefault(name, choice.pop() if len(choice) > 1 else choice[0])
    return sizes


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

"""What is known of a model's inputs before any data is read, and the likeliest sizes where nothing is."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sbnconv._caller import option
from sbnconv._errors import SbnconvError
from sbnconv._inputs.images import ImageFormat
from sbnconv._inputs.signature import BATCH, Origin, Shape, Signature, Sizes, agree
from sbnconv._runtime import Batch, Parameter, Runner
from sbnconv._source import InputConfig, InputSpec, Source, batch_axis_name, default_axis_name
from sbnconv._text import count, listing

_AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
# By the number of an input's axes, the likeliest first. They only ever propose.
_USUAL_SIZES: dict[int, list[Shape]] = {
    4: [(size, size) for size in (224, 256, 32, 28, 64, 96, 112, 128, 160, 299, 384, 512)],
    5: [(32, 32, 32), (16, 112, 112), (64, 64, 64)],
}
_USUAL_LENGTHS: list[Shape] = [(size,) for size in (128, 256, 1024, 64, 32, 16, 16000)]
_BEFORE_UPSAMPLING = 8
_COLOURS = 3


class Known:
    """What the flags, the model and its config say.

    Attributes:
        is_declared: The model is a graph, or came with a caller's example, so it declares its inputs.
        flags: Each `--input`, by the name of the input that it describes.
        specs: Those, combined with what is declared. A size that neither gives has a name.
        required: The inputs that a call must have, in order.
        optional: The others.
        scaling: The normalization or the processor for pixels. It has neither if none is known.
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
        saved = (
            config if config.is_saved and source.normalize is None else InputConfig(None, source.normalize)
        )
        self.scaling = ImageFormat(0, None, saved.normalization, saved.processor)

    @property
    def saved_shape(self) -> Shape | None:
        return self.config.shape if self.config.is_saved else None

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

    def signature_of(self, example: Batch, origin: Origin) -> Signature:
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
                if (
                    not label
                    or sizes.get(label, size) != size
                    or (label == BATCH and axis and axis not in asked)
                ):
                    label = default_axis_name(name, axis or array.ndim)
                shape[axis], sizes[label] = label, size
                by_place.setdefault(place, label)
                if axis in asked:
                    requested.add(label)
            specs.append(InputSpec(tuple(shape), name, array.dtype.name))
        return Signature(tuple(specs), sizes, origin, frozenset(requested), batch_name=batch_name or BATCH)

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
                shape.append(
                    next((n for n in (own, size, by_axis_name.get(own)) if isinstance(n, int)), place)
                )
            specs[name] = InputSpec(tuple(shape), name, str(each.dtype))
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


def _usual_sizes(specs: Iterable[InputSpec], given: Sizes, attempt: int) -> Sizes:
    sizes = dict(given)
    for spec in specs:
        choices = _USUAL_SIZES.get(len(spec.shape), _USUAL_LENGTHS)
        choice = list(choices[attempt % len(choices)])
        for name in reversed(spec.dynamic_axes.values()):
            sizes.setdefault(name, choice.pop() if len(choice) > 1 else choice[0])
    return sizes

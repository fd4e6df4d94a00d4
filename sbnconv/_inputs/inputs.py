"""Settles a model's inputs for a job: from the flags, the data, a saved config, or else a proposal."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs.arrange import arrange, propose_normalization
from sbnconv._inputs.images import ImageFormat
from sbnconv._inputs.samples import Samples
from sbnconv._inputs.signature import (
    Origin,
    Signature,
    Specs,
    agree,
    declares_inputs,
    known_specs,
    likely_sizes,
    match_flags,
    proposed_spec,
    repeat_to,
    signature_of,
    with_proposed_axes,
)
from sbnconv._inputs.sources import Wanted, open_store
from sbnconv._inputs.synthetic import placeholder
from sbnconv._progress import task
from sbnconv._question import Question, Unknown
from sbnconv._report import Note
from sbnconv._runtime import Batch, Runner
from sbnconv._source import IMAGENET, InputConfig, InputSpec, Source
from sbnconv._text import listing

# Trials after the first stay below this many numbers in an input.
_MAX_TRIED = 2**22


@dataclass(frozen=True, eq=False)
class Inputs:
    """A model's signature, one call that fits it, and any real data.

    Attributes:
        example: Has the signature's shapes and types.
        example_is_real: Its values are the caller's or the data's, rather than placeholders.
        samples: Empty without data.
        unknowns: What was only proposed about images. A job that rewrites statistics asks for them.
        assumptions: The same as notes, for a job that goes on.
    """

    signature: Signature
    example: Batch
    example_is_real: bool = False
    samples: Samples = field(default_factory=Samples)
    unknowns: Sequence[Unknown] = ()
    assumptions: Sequence[Note] = ()

    @property
    def notes(self) -> list[Note]:
        """What was assumed, and what has been left out so far."""
        return [*self.assumptions, *self.samples.notes]

    def example_at(self, sizes: Mapping[str, int]) -> Batch:
        """Repeat or cut the example to these sizes of its dynamic axes."""
        return self.signature.resized(self.example, sizes)

    def fitting_batches(self, size: int) -> Iterator[Batch]:
        """Give the real batches that fit the signature, but for their number of samples."""
        fitting = filter(self.signature.fits, self.samples.batches(size))
        if (first := next(fitting, None)) is not None:
            yield first
            yield from fitting
        elif self.samples:
            found = listing((str(InputSpec(x.shape, name)) for name, x in self.samples.first().items()), 8)
            raise SbnconvError(
                f"the data has {found}, but the graph will take {self.signature}. Give data of that size, or "
                f"name the dynamic axes in {option('--input', 'dynamic_axes')}."
            )

    def size_question(self, cause: str) -> Question:
        """Ask for the sizes that were proposed, because of `cause`."""
        reason = f"Nothing records the size that the model is used at, and {cause}."
        return Question([Unknown("--input", _as_flag(self.example), reason)])


def open_inputs(
    source: Source,
    runner: Runner,
    config: InputConfig | None = None,
    *,
    max_samples: int | None = None,
    max_bytes: int | None = None,
    may_be_empty: bool = False,
) -> Inputs:
    """Work out what the model takes, and open `source.data` for it. A loader is read once.

    Args:
        max_samples: The most to use. They are drawn from all of a file or folder, but are a loader's first.
        max_bytes: Reading a loader stops at this size too.
        may_be_empty: Data without samples gives empty `Inputs`, as one rank's share may be.

    Raises:
        Question: Nothing shows the inputs' shapes.
        SbnconvError: The data cannot be read, or the model does not run on it.
    """
    config = config or InputConfig()
    flags = match_flags(source.inputs, runner)
    specs = known_specs(flags, runner)
    # With --normalize the user has taken the preparation over.
    processor = config.processor if config.is_saved and source.normalize is None else None
    scaling = ImageFormat(
        0, None, source.normalize or (config.normalization if config.is_saved else None), processor
    )
    if source.data is None:
        return _without_data(flags, specs, runner, config, scaling)

    store = open_store(source, _wanted(flags, runner), max_samples, max_bytes)
    total = int(store.starts[-1])
    numbers = np.random.default_rng(0).permutation(
        min(total, max_samples or total) if store.is_cut_short else total
    )
    dtypes = {each.name: each.dtype for each in runner.parameters if each.dtype is not None}
    dtypes = {name: _dtype(spec, runner) for name, spec in flags.items() if spec.dtype} | dtypes
    samples = Samples(store, numbers, dtypes, runner.float_dtype)
    if not samples and may_be_empty:
        return Inputs(Signature((), {}, "data"), {})
    if not samples:
        raise SbnconvError("the data has no sample that can be used.")
    takes_floats = dtypes.get(next(iter(store.batches[0].inputs)), runner.float_dtype).kind == "f"
    is_scaled = scaling.normalization is not None or processor is not None
    if not takes_floats:
        scaling = ImageFormat(0)
    elif not is_scaled:
        scaling = replace(scaling, normalization=IMAGENET)
    with task("Trying the data"):
        samples = arrange(samples, specs, runner, config, scaling)
    if source.normalize is not None and not (samples.image and takes_floats):
        raise SbnconvError(
            f"{option('--normalize', 'normalize=')} applies to images and uint8 pixels, for a model that "
            "takes floats. Other data goes in as it is, so scale it first."
        )
    origin = None
    if samples.image and takes_floats and not is_scaled:
        normalization, origin = propose_normalization(samples, runner, config.normalization)
        samples = samples.with_normalization(normalization)
    inputs = _from_samples(samples.subset(max_samples), flags, specs, runner, config)
    if origin is None:
        return inputs
    reason = f"Nothing records how pixels were scaled in training. This is {origin}."
    note = f"Images were normalised as {normalization}, {origin}."
    return replace(
        inputs,
        unknowns=[*inputs.unknowns, Unknown("--normalize", str(normalization), reason)],
        assumptions=[
            *inputs.assumptions,
            Note("assumed-normalization", f"{note} {option('--normalize', 'normalize=')} sets that."),
        ],
    )


def settle_sizes(inputs: Inputs, runner: Runner) -> Inputs:
    """Decide about the axes whose size nobody gave, for a job that writes them into a file.

    They stay dynamic if the model runs at a far larger size, and are fixed if it runs at no other.

    Raises:
        Question: It takes some other sizes, so the one that it is used at matters.
    """
    signature = inputs.signature
    sizes = {name: size for name, size in signature.sizes.items() if name in signature.proposed}
    if not sizes:
        return inputs

    def runs_at(*others: dict[str, int]) -> bool:
        usable = (each for each in others if each != sizes and min(each.values()) > 0)
        return any(
            _failure(runner, inputs.example_at(each), inputs.example_is_real) is None for each in usable
        )

    with task("Trying other sizes"):
        if runs_at(
            {name: 2 * size for name, size in sizes.items()},
            {name: size // 2 for name, size in sizes.items()},
        ):
            return inputs
        near = [sizes | {name: size + step} for name, size in sizes.items() for step in (-1, 1)]
        # A layer after a flatten knows only the area.
        first, last = next(iter(sizes)), next(reversed(sizes))
        if runs_at(*near, sizes | {first: sizes[first] // 2} | {last: sizes[last] * 2}):
            raise inputs.size_question("it takes several sizes but not all")
    return replace(inputs, signature=signature.fixed(*sizes))


def _wanted(flags: Specs, runner: Runner) -> Wanted:
    names = [each.name for each in runner.parameters]
    if flags and not flags.keys() & set(names):  # They rename the first inputs.
        names[: len(flags)] = flags
    required = {each.name for each in runner.parameters if each.is_required} | set(flags)
    needed = (
        [name for name in dict.fromkeys([*names, *flags]) if name in required] or names[:1] or ["input_0"]
    )
    return Wanted(needed, [name for name in names if name not in needed])


def _dtype(spec: InputSpec, runner: Runner) -> np.dtype:
    return runner.float_dtype if spec.dtype in (None, "bfloat16") else np.dtype(spec.dtype)


def _as_flag(example: Batch) -> str:
    """Spell the first input as `--input` takes it."""
    first = next(iter(example.values()))
    return str(InputSpec(first.shape, dtype=None if first.dtype.kind == "f" else first.dtype.name))


def _failure(runner: Runner, batch: Batch, is_real: bool = False) -> CannotRun | None:
    if not is_real:  # As a length, 0 may be refused.
        batch = {name: x if x.dtype.kind == "f" else np.ones_like(x) for name, x in batch.items()}
    try:
        runner.trial(batch)
    except CannotRun as error:
        return error
    return None


def _without_data(
    flags: Specs, specs: Specs, runner: Runner, config: InputConfig, scaling: ImageFormat
) -> Inputs:
    example: Batch | None = getattr(runner, "example", None)
    if example is not None:
        signature = signature_of(example, flags, runner, "declared")
        return Inputs(_with_image(signature, scaling), example, example_is_real=True)
    origin: Origin = "flags" if flags else "declared"
    proposal = None
    required = _wanted(flags, runner).required
    if not specs and len(required) == 1 and (proposal := proposed_spec(runner, config)):
        specs = {required[0]: proposal}
        origin = "config" if config.is_saved and config.shape else "proposal"
    if not specs or (declares_inputs(runner) and len(specs) < len(required)):
        reason = (
            f"Nothing shows the shape of {listing(required, 8)}. Write it like 1x3x224x224 or 1x128:int64."
        )
        raise Question(
            Unknown("--input", None, reason if len(required) == 1 else f"{name}: {reason}")
            for name in required
        )
    # Where the user or the file gave every size, the job's own first run will show any fault.
    has_choice = origin == "proposal" or any(set(spec.dynamic_axes) - {0} for spec in specs.values())
    first_failure = None
    for example in _placeholders(specs, runner, config):
        signature = signature_of(example, flags, runner, origin)
        if not has_choice or (failure := _failure(runner, example)) is None:
            signature = with_proposed_axes(signature, proposal) if proposal else signature
            notes = []
            if origin == "proposal" and not signature.proposed:
                text = f"The input was taken to be {_as_flag(example)}, as the first layer is. "
                notes = [Note("assumed-input", f"{text}{option('--input', 'inputs=')} sets another.")]
            return Inputs(_with_image(signature, scaling), example, assumptions=notes)
        first_failure = first_failure or (signature, failure)
    assert first_failure is not None
    signature, failure = first_failure
    if origin == "flags":
        raise signature.does_not_run(failure)
    reason = f"Nothing records the input's shape, and no usual one runs. With {signature} it gives {failure}."
    raise Question([Unknown("--input", None, reason)])


def _placeholders(specs: Specs, runner: Runner, config: InputConfig) -> Iterator[Batch]:
    """Calls at each likely size. Then with two samples, which a BatchNorm without statistics may need."""
    likely = list(likely_sizes(specs, runner, [config.shape]))
    for rows in (1, 2):
        for index, sizes in enumerate(likely):
            shapes = {name: spec.shape_at(sizes) for name, spec in specs.items()}
            if rows > 1 and not all(shape[:1] == (1,) for shape in shapes.values()):
                return
            if not index or max(map(math.prod, shapes.values())) <= _MAX_TRIED:
                yield {
                    name: placeholder((rows, *shape[1:]) if rows > 1 else shape, _dtype(specs[name], runner))
                    for name, shape in shapes.items()
                }


def _with_image(signature: Signature, scaling: ImageFormat) -> Signature:
    """Record what the flags or a saved config say about the pixels, if anything."""
    shape = next(iter(signature.shapes_at().values()))
    if len(shape) != 4 or not (scaling.normalization or scaling.processor):
        return signature
    return replace(signature, image=replace(scaling, channels=shape[1], size=(shape[2], shape[3])))


def _from_samples(
    samples: Samples, flags: Specs, specs: Specs, runner: Runner, config: InputConfig
) -> Inputs:
    example: Batch | None = getattr(runner, "example", None)
    if example is not None:
        signature = replace(signature_of(example, flags, runner, "declared"), image=samples.image)
        return Inputs(signature, example, example_is_real=True, samples=samples)
    example, is_real = samples.first(), True
    name, is_files = next(iter(example)), next(iter(samples.store.batches[0].inputs.values())).dtype == object
    for key, spec in specs.items():
        array = example.get(key)
        if array is None or not array.ndim or (is_files and len(spec.shape) != array.ndim):
            continue
        if not agree(array.shape[1:], spec.shape[1:]):
            if array.ndim != len(spec.shape) or len(specs) == len(set(samples.store.kinds)) == 1:
                raise SbnconvError(
                    f"{option('--input', 'inputs')} {spec} does not fit the data, in which a batch is "
                    f"{InputSpec(array.shape)}. Arrays are not resized, so correct it or leave it out."
                )
            is_real = False
        rows = spec.shape[0] if samples.is_divisible else len(array)
        wanted = zip((rows, *spec.shape[1:]), array.shape, strict=True)
        example[key] = repeat_to(array, [size if isinstance(size, int) else own for size, own in wanted])
    signature = signature_of(example, flags, runner, "flags" if flags else "data")
    inputs = Inputs(replace(signature, image=samples.image), example, is_real, samples)
    if not is_files or (name not in specs and config.is_saved and config.shape):
        return inputs
    if name not in specs:
        layout = samples.layouts[1]
        axes = InputSpec(tuple({"H": "height", "W": "width"}.get(axis, 0) for axis in layout))
        inputs = replace(
            inputs, signature=replace(with_proposed_axes(inputs.signature, axes), origin="proposal")
        )
    elif not set(specs[name].dynamic_axes) - {0} or (config.is_saved and config.shape):
        return inputs
    assert samples.image is not None
    if samples.image.size is None:  # The processor knows.
        return inputs
    height, width = samples.image.size
    is_default = config.shape is not None and config.shape[-2:] == (height, width)
    origin = "its library's default" if is_default else "the images' own size, or a usual one"
    reason = f"Nothing records the size of the images that it was trained on. This is {origin}."
    note = f"Images were scaled and cropped to {height}x{width}, {origin}. "
    note += f"{option('--input', 'inputs=')} sets that."
    return replace(
        inputs,
        unknowns=[Unknown("--input", _as_flag(example), reason)],
        assumptions=[Note("assumed-size", note)],
    )

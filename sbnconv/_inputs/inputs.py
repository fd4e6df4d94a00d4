"""Settles a model's inputs for a job: from the flags, the data, a saved config, or else a proposal."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sbnconv._caller import option
from sbnconv._errors import CannotRun, SbnconvError
from sbnconv._inputs.arrange import arrange, propose_normalization
from sbnconv._inputs.samples import Samples
from sbnconv._inputs.signature import Known, Signature, agree, repeat_to
from sbnconv._inputs.sources import open_store
from sbnconv._inputs.synthetic import placeholder
from sbnconv._progress import task
from sbnconv._question import Question, Unknown
from sbnconv._report import Note
from sbnconv._runtime import Batch, Runner
from sbnconv._source import InputConfig, InputSpec, Source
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

    def assuming(self, unknown: Unknown, note: Note) -> "Inputs":
        return replace(self, unknowns=[*self.unknowns, unknown], assumptions=[*self.assumptions, note])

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
    known = Known(source, runner, config)
    if source.data is None:
        return _without_data(known)
    store = open_store(source, known, max_samples, max_bytes)
    if not store.batches and may_be_empty:
        return Inputs(Signature((), {}), {})
    if not store.batches:
        raise SbnconvError("the data has no sample that can be used.")
    total = int(store.starts[-1])
    total = min(total, max_samples) if max_samples and store.is_cut_short else total
    samples = Samples(store, np.random.default_rng(0).permutation(total), known.dtypes, runner.float_dtype)
    with task("Trying the data"):
        samples = arrange(samples, known).subset(max_samples)
    is_scaled = samples.image is not None and samples.image.is_scaled
    if source.normalize is not None and not is_scaled:
        raise SbnconvError(
            f"{option('--normalize', 'normalize=')} applies to images and uint8 pixels, for a model that "
            "takes floats. Other data goes in as it is, so scale it first."
        )
    if known.scaling.is_scaled or not is_scaled:
        return _from_samples(samples, known)
    normalization, origin = propose_normalization(samples, known)
    reason = f"Nothing records how pixels were scaled in training. This is {origin}."
    note = f"Images were normalised as {normalization}, {origin}."
    return _from_samples(samples.with_normalization(normalization), known).assuming(
        Unknown("--normalize", str(normalization), reason),
        Note("assumed-normalization", f"{note} {option('--normalize', 'normalize=')} sets that."),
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
        batches = (signature.resized(inputs.example, each) for each in usable)
        return any(_failure(runner, batch, inputs.example_is_real) is None for batch in batches)

    with task("Trying other sizes"):
        if runs_at(*({name: int(size * factor) for name, size in sizes.items()} for factor in (2, 0.5))):
            return inputs
        near = [sizes | {name: size + step} for name, size in sizes.items() for step in (-1, 1)]
        # A layer after a flatten knows only the area.
        first, last = next(iter(sizes)), next(reversed(sizes))
        if runs_at(*near, sizes | {first: sizes[first] // 2} | {last: sizes[last] * 2}):
            raise inputs.size_question("it takes several sizes but not all")
    return replace(inputs, signature=signature.fixed(*sizes))


def _without_data(known: Known) -> Inputs:
    image = known.scaling if known.scaling.is_scaled else None
    if (example := known.runner.example) is not None:
        return Inputs(known.signature_of(example, image), example, True)
    specs, required = known.specs, known.required
    proposal = known.proposed_spec() if not specs and len(required) == 1 else None
    if proposal is not None:
        specs = {required[0]: proposal}
    if not specs or (known.is_declared and len(specs) < len(required)):
        reason = "Nothing shows the shape of {}. Write it like 1x3x224x224 or 1x128:int64."
        raise Question(Unknown("--input", None, reason.format(name)) for name in required)
    is_guessed = proposal is not None and not known.saved_shape
    # Where the user or the file gave every size, the job's own first run will show any fault.
    has_choice = is_guessed or any(set(spec.dynamic_axes) - {0} for spec in specs.values())
    failures = []
    for example in _placeholders(specs, known):
        signature = known.signature_of(example, image)
        if has_choice and (failure := _failure(known.runner, example)) is not None:
            failures.append((signature, str(failure)))
        elif proposal and proposal.dynamic_axes:
            return Inputs(signature.with_proposed_axes(proposal.dynamic_axes), example)
        else:
            note = f"The input was taken to be {_as_flag(example)}, as the first layer's is."
            note += f" {option('--input', 'inputs=')} sets another."
            return Inputs(signature, example, assumptions=[Note("assumed-input", note)] if is_guessed else [])
    signature, cause = failures[0]
    if known.flags:
        raise signature.does_not_run(cause)
    reason = f"Nothing records the input's shape, and no usual one runs. With {signature} it gives {cause}."
    raise Question([Unknown("--input", None, reason)])


def _placeholders(specs: Mapping[str, InputSpec], known: Known) -> Iterator[Batch]:
    """Make a call at each likely size, and then with the two samples that untracked BatchNorm may need."""
    likely = list(known.likely_sizes(list(specs.values())))
    for rows in (1, 2):
        for index, sizes in enumerate(likely):
            shapes = {name: spec.shape_at(sizes) for name, spec in specs.items()}
            if rows > 1 and not all(shape[:1] == (1,) for shape in shapes.values()):
                return
            if not index or max(map(math.prod, shapes.values())) <= _MAX_TRIED:
                yield {
                    name: placeholder((rows, *shape[1:]) if rows > 1 else shape, known.dtype_of(specs[name]))
                    for name, shape in shapes.items()
                }


def _from_samples(samples: Samples, known: Known) -> Inputs:
    if (example := known.runner.example) is not None:
        return Inputs(known.signature_of(example, samples.image), example, True, samples)
    example, is_real = samples.first(), True
    for name, spec in known.specs.items():
        array = example.get(name)
        if array is None or not array.ndim or agree(array.shape[1:], spec.shape):  # It may lack the batch.
            continue
        if not agree(array.shape[1:], spec.shape[1:]):
            # Where there are several, `--input` may only be naming the inputs of data that varies in size.
            if array.ndim != len(spec.shape) or len(known.specs) == len(set(samples.store.kinds)) == 1:
                raise SbnconvError(
                    f"{option('--input', 'inputs')} {spec} does not fit the data, in which a batch is "
                    f"{InputSpec(array.shape)}. Arrays are not resized, so correct it or leave it out."
                )
            is_real = False
        rows = spec.shape[0] if samples.is_divisible else len(array)
        wanted = zip((rows, *spec.shape[1:]), array.shape, strict=True)
        example[name] = repeat_to(array, [size if isinstance(size, int) else own for size, own in wanted])
    inputs = Inputs(known.signature_of(example, samples.image), example, is_real, samples)
    return _assuming_size(inputs, known) if samples.store.holds_files and not known.saved_shape else inputs


def _assuming_size(inputs: Inputs, known: Known) -> Inputs:
    """Record what was only proposed about the size of image files."""
    spec, image = known.specs.get(known.required[0]), inputs.samples.image
    if spec is None:
        layout = inputs.samples.layouts[1]
        axes = {layout.index("H"): "height", layout.index("W"): "width"}
        inputs = replace(inputs, signature=inputs.signature.with_proposed_axes(axes))
    if image is None or image.size is None or (spec is not None and not set(spec.dynamic_axes) - {0}):
        return inputs
    is_default = known.config.shape is not None and known.config.shape[-2:] == image.size
    origin = "its library's default" if is_default else "the images' own size, or a usual one"
    reason = f"Nothing records the size of the images that it was trained on. This is {origin}."
    note = f"Images were scaled and cropped to {InputSpec(image.size)}, {origin}."
    return inputs.assuming(
        Unknown("--input", _as_flag(inputs.example), reason),
        Note("assumed-size", f"{note} {option('--input', 'inputs=')} sets that."),
    )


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

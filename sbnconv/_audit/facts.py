"""What is known about the thing being audited. A file, a live model and an ONNX graph all come to this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from sbnconv._audit.scan import Scan, Spread
from sbnconv._checkpoint import STATISTICS, Format, Tensor, belongs_on_cpu
from sbnconv._errors import SbnconvError
from sbnconv._layers import COUNTER, Contents, FoundModule, Layer, prefix_remover
from sbnconv._model import Model
from sbnconv._model.recognition import Part, Recognition
from sbnconv._model.recognition.keys import is_average
from sbnconv._question import Unknown
from sbnconv._report import Finding, Note
from sbnconv._source import Source

if TYPE_CHECKING:  # These are imported only with data.
    from sbnconv._audit.scaling import Rescaling
    from sbnconv._runtime.drift import LayerDrift
    from sbnconv._statistics import Comparison

# The default of torch and of ONNX.
USUAL_EPS = 1e-5
_INITIAL = [Spread(low=value, median=value, high=value, all_finite=True) for value in (0, 1)]

# What the data says that new statistics would bring.
Outlook = Literal["no change", "no gain", "likely loss", "unknown", "likely gain", "gain"]


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """Which checks an audit was asked for."""

    ignored_rules: frozenset[str] = frozenset()
    # Warnings fail the audit too.
    strict: bool = False
    # As a file would tag it, or without an index for any device of that type.
    expected_device: str | None = None


@dataclass(slots=True, eq=False)
class Entry:
    """A tensor under one name: its dotted path from the top of the file."""

    name: str
    tensor: Tensor
    # None where nothing records it, as in a state_dict.
    is_parameter: bool | None = None

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def device(self) -> str:
        return self.tensor.device

    @property
    def is_placed(self) -> bool:
        """Whether it has values, on a real device."""
        return self.device != "meta" and self.tensor.form != "uninitialised"


@dataclass(eq=False)
class LayerFacts:
    """A BatchNorm layer, and what the rules need to know about it."""

    layer: Layer
    channels: int | None
    # By role, the tensors that it has.
    entries: dict[str, Entry]
    # Roles that it lacks on purpose, or that a graph gets only as it runs.
    waived: frozenset[str] = frozenset()
    # It normalises by the batch's own statistics in eval too.
    untracked: bool = False
    # It has tensors that BatchNorm has not, so it may be something else with like names.
    doubtful: bool = False
    # The version in `_metadata` makes a strict load demand its counter.
    counter_promised: bool = False
    # Why it cannot take the input that it gets, where a graph or a Sequential shows that.
    misfit: str | None = None
    # In a graph: `spatial=0` asks for parameters for each position, and it has them for each channel.
    wrongly_per_position: bool = False
    eps: float | None = None
    # In torch's sense: the weight of the newest batch.
    momentum: float | None = None
    training: bool | None = None
    # It is in eval mode while its model trains.
    held_in_eval: bool = False
    # By role, for the statistics whose values could be read.
    spreads: dict[str, Spread] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return self.layer.name

    @property
    def has_statistics(self) -> bool:
        return all(role in self.entries for role in STATISTICS)

    @property
    def is_initial(self) -> bool:
        """Whether its statistics are still mean 0 and variance 1."""
        return [self.spreads.get(role) for role in STATISTICS] == _INITIAL

    @property
    def is_left_alone(self) -> bool:
        """Whether training leaves its statistics alone, as recalibrate does too unless it is named."""
        return self.layer.is_frozen or self.held_in_eval


class WrongScaling(NamedTuple):
    """Data that is scaled differently from the training data, as the first layer shows."""

    layer: LayerFacts
    rescaling: "Rescaling"
    # What the rescaling does to the model's answers.
    effect: "Comparison"
    # The run on the rescaled data, which shows any other fault.
    rerun: "DataRun"


@dataclass(kw_only=True)
class DataRun:
    """What a set of weights did on real inputs."""

    samples: int
    # The layers that could be compared with the data, in the order in which they ran.
    drifts: "dict[LayerFacts, LayerDrift]"
    idle: list[LayerFacts]
    # What recalibrating on this data would do. Rules quote the effect, and go by the outlook.
    effect: "Comparison"
    outlook: Outlook
    # What was only proposed about the model and the images.
    unknowns: Sequence[Unknown]
    # The layers in which a fault begins, and those whose drift is explained by dropout.
    stale: list[LayerFacts]
    behind_dropout: Sequence[LayerFacts] = ()
    mismatch: WrongScaling | None = None
    # Why no running statistics can serve the model.
    dependence: Finding | None = None

    @cached_property
    def at_fault(self) -> set[LayerFacts]:
        return {*self.stale, self.mismatch.layer} if self.mismatch else set(self.stale)


class TensorGroup(NamedTuple):
    """Tensors that run together, and so must agree on device and precision."""

    entries: list[Entry]
    # An averaged copy of other weights, which may well be kept on the CPU or in another precision.
    is_copy: bool


@dataclass(eq=False)
class WeightFacts:
    """One set of weights. Each is judged on its own."""

    name: str
    kind: Literal["model", "state_dict", "graph", "tensors"]
    entries: list[Entry] = field(default_factory=list)
    layers: list[LayerFacts] = field(default_factory=list)
    # Those of a whole model.
    modules: list[FoundModule] = field(default_factory=list)
    # Its name says that it is an averaged copy, and the file has other weights too.
    is_copy: bool = False
    # What `.to()` and `state_dict()` miss: plain attributes, and the tensors of modules in those.
    unregistered_tensors: list[Entry] = field(default_factory=list)
    in_unregistered_modules: list[Entry] = field(default_factory=list)
    # The library model whose keys and shapes it has, in whole or in part.
    recognition: Recognition | Part | None = None
    run: DataRun | None = None

    @property
    def all_entries(self) -> list[Entry]:
        return [*self.entries, *self.unregistered_tensors, *self.in_unregistered_modules]

    def key(self, name: str) -> str:
        """Turn a path from the top of the file into a key within these weights."""
        return name[len(self.name) + 1 :] if self.name else name

    @cached_property
    def groups(self) -> list[TensorGroup]:
        """The entries without bookkeeping, and with any averaged copy held as a child set apart."""
        entries = [entry for entry in self.entries if entry.is_placed and not self._is_bookkeeping(entry)]
        own: list[Entry] = []
        averaged: list[Entry] = []
        for entry, key in self.bare_keys(entries).items():
            child = key.rpartition(".")[0].partition(".")[0]
            (averaged if is_average(child) else own).append(entry)
        shapes = {entry.tensor.shape for entry in own}
        # The name is not enough: EMA is also an attention block.
        if sum(entry.tensor.shape in shapes for entry in averaged) > 0.75 * len(averaged):
            return [TensorGroup(own, self.is_copy), TensorGroup(averaged, True)]
        return [TensorGroup(entries, self.is_copy)]

    def bare_keys(self, entries: list[Entry]) -> dict[Entry, str]:
        """Give each entry its key without the prefixes of DataParallel, DDP and `torch.compile`."""
        keys = [self.key(entry.name) for entry in entries]
        return dict(zip(entries, map(prefix_remover(keys), keys), strict=True))

    def _is_bookkeeping(self, entry: Entry) -> bool:
        # A step or a metric that a script has put in beside the layers.
        added = self.kind == "state_dict" and entry.owner == self.name and not entry.tensor.shape
        return (added and entry.leaf != COUNTER) or belongs_on_cpu(entry.name, entry.tensor)


@dataclass(eq=False)
class OptimizerFacts:
    name: str
    # For each parameter its state, and its device if the file ties the two together.
    states: list[tuple[list[Entry], str | None]]
    # Its other tensors, such as those in `param_groups`.
    extras: list[Entry]

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries, _ in self.states for entry in entries]


@dataclass(eq=False)
class Facts:
    """All that the rules see. A live model has no path and no format."""

    path: Path | None
    format: Format | None
    weights: list[WeightFacts]
    # Every tensor once, in the file's order, whatever `--key` chose.
    tensors: list[Entry]
    optimizers: list[OptimizerFacts] = field(default_factory=list)
    # Tensors that belong to no weights and no optimizer: metrics, random state, data.
    others: list[Entry] = field(default_factory=list)
    # Where the numpy arrays are, if they may be weights. Nothing in them is checked.
    arrays: list[str] = field(default_factory=list)
    # The open checkpoint. None for a live model and for an ONNX file.
    contents: Contents | None = None
    # Another rank's file, to compare with.
    reference: "Facts | None" = None
    # What the user said about the model, the data and the checks.
    source: Source = field(default_factory=lambda: Source(None))
    options: AuditOptions = field(default_factory=AuditOptions)
    # What was loaded for `--model` or `--data`. Of several sets, the first that fits.
    model: Model | None = None
    # Why the model could not be loaded, or run on the data.
    run_failure: SbnconvError | None = None
    scan: Scan = field(default_factory=Scan)
    notes: list[Note] = field(default_factory=list)

    @property
    def is_graph(self) -> bool:
        return self.format is not None and self.format.is_graph

    @property
    def records_devices(self) -> bool:
        return self.format is None or self.format.records_devices

    @property
    def rewritable(self) -> bool:
        return self.contents is not None and self.contents.checkpoint.unwritable is None

    @property
    def layers(self) -> Iterator[LayerFacts]:
        return (layer for weights in self.weights for layer in weights.layers)

    def reason(self, failure: SbnconvError) -> str:
        """Give a failure's message without the file's name in front."""
        return str(failure).removeprefix(f"{self.path}: ")

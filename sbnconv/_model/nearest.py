"""For weights that fit no library model: names the nearest, what differs, and a builder to start from."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sbnconv._caller import option
from sbnconv._checkpoint import MISSING_RANK, WeightSet
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._model.constructor import BuildFailed
from sbnconv._model.libraries import library_model
from sbnconv._model.mismatch import FOLDED, Mismatch
from sbnconv._model.recognition import Candidate, Part, Recognition
from sbnconv._model.recognition.index import Layout, LibraryModel
from sbnconv._model.recognition.keys import Shape, model_shapes, shapes_of, state_tensors, unwrapper
from sbnconv._model.recognition.matching import Holding, similar_layouts
from sbnconv._model.recognition.record import Record, read_record
from sbnconv._model.weights import key_option, shapes_in
from sbnconv._question import Question, Unknown
from sbnconv._text import count, join_path, listing, printable
from sbnconv._user_code import is_installed

_MAX_BUILT = 16
_MAX_MODULES = 12
# The nearest model has at least this share of the file's kernels, and the file of the model's.
_MIN_SHARED = 0.7
_STATISTICS = ("running_mean", "running_var")

_RESIZE = """\
for name, shape in shapes.items():
    layer = model.get_submodule(name)
    for tensor in layer.state_dict(keep_vars=True).values():
        tensor.data = tensor.new_zeros(shape[: tensor.dim()] + tensor.shape[2:])
    if hasattr(layer, "num_features"):
        layer.num_features = shape[0]
    if getattr(layer, "groups", 1) > 1 and shape[1] == 1:
        layer.groups = shape[0]"""
_GROUP_NORM = """\
for name, layer in list(model.named_modules()):
    if isinstance(layer, torch.nn.BatchNorm2d):
        groups = ...  # often 32; the weights do not show it
        model.set_submodule(name, torch.nn.GroupNorm(groups, layer.num_features))"""


@dataclass(frozen=True)
class Nearest:
    """A library's model, built without values, beside the shapes that a file has under `path`."""

    candidate: Candidate
    model: torch.nn.Module
    shapes: Mapping[str, Shape]
    path: str

    @property
    def mismatch(self) -> Mismatch:
        return Mismatch.between(self.shapes, shapes_in(self.model))

    @property
    def distance(self) -> tuple[int, float]:
        """How many keys differ, and then by what factors the shapes do."""
        mismatch = self.mismatch
        keys = [key for key in (*mismatch.missing, *mismatch.unexpected) if not key.endswith(_STATISTICS)]
        pairs = (pair for shapes in mismatch.misshapen.values() for pair in zip(*shapes, strict=False))
        return len(keys), sum(abs(math.log(max(saved, 1) / max(own, 1))) for saved, own in pairs)

    @property
    def shared(self) -> float:
        ours, theirs = (
            {k for k, v in each.items() if v and v[1:]} for each in (self.shapes, shapes_in(self.model))
        )
        return len(ours & theirs) / max(len(ours), len(theirs))

    def changes(self) -> Iterator[tuple[str, list[str]]]:
        """Describe each change, and give the lines that make it."""
        mismatch = self.mismatch
        resized = {}
        for key, (saved, own) in mismatch.misshapen.items():
            path, _, role = key.rpartition(".")
            layer: Any = self.model.get_submodule(path)
            if role == "weight" and saved[2:] != own[2:] and len(saved) == len(own):
                call = f"torch.nn.Conv{len(saved) - 2}d({saved[1] * layer.groups}, {saved[0]}, {saved[2:]}"
                rest = (
                    f"stride=..., padding=..., groups={layer.groups}, bias={f'{path}.bias' in self.shapes})"
                )
                lines = [_assignment("model", path, f"{call}, {rest}")]
                if hasattr(self.model, "maxpool") and saved[2:] < own[2:]:
                    lines.append("model.maxpool = ...  # for small images, usually torch.nn.Identity()")
                yield f"{path} has a kernel of {_size(saved[2:])}, not {_size(own[2:])}", lines
            elif role == "weight":
                resized[path] = saved[:2]
        if resized:
            table = textwrap.wrap(
                f"shapes = {resized}", 100, subsequent_indent="    ", break_long_words=False
            )
            text = f"{count(len(resized), 'layer has', 'layers have')} other channels ({listing(resized)})"
            yield text, [*table, *_RESIZE.splitlines()]
        lost = {key.rpartition(".")[0] for key in mismatch.missing if key.endswith(_STATISTICS)}
        if lost := {path for path in lost if f"{path}.weight" in self.shapes}:
            text = f"{count(len(lost), 'norm has', 'norms have')} no statistics, like GroupNorm"
            yield text, _GROUP_NORM.splitlines()
        missing = [key for key in mismatch.missing if key.rpartition(".")[0] not in lost]
        if missing or mismatch.unexpected:
            added = {key: self.shapes[key] for key in mismatch.unexpected}
            tops = {key.partition(".")[0] for key in self.shapes}
            gone = dict.fromkeys(top for key in missing if (top := key.partition(".")[0]) not in tops)
            lines = [_assignment("model", top, "torch.nn.Identity()") for top in gone]
            kept = {path for path, _ in self.model.named_modules()} - {k.rpartition(".")[0] for k in missing}
            yield Mismatch(missing, mismatch.unexpected).summary, [*lines, *_modules("model", added, kept)]


def question(contents: Contents, part: Recognition | Part | None) -> SbnconvError:
    """Ask for the model, saying what is known of it."""
    weights = contents.weights
    shapes = model_shapes(shapes_of(weights))
    builder = ""
    if isinstance(part, Part):
        reason = f"The file holds {part.summary}. Keys cannot show what the rest does."
        if part.match.holding is Holding.ITSELF and (key := _key_of(part.match.path, weights)):
            reason += f" For that part alone, pass {key_option(key)}."
        builder = part_builder(part)
    elif contents.checkpoint.may_be_incomplete:
        reason = f"The keys and shapes are not those of any library model. {MISSING_RANK}"
    elif found := nearest_model(shapes, read_record(contents)):
        if found.mismatch.looks_folded(found.shapes):
            return SbnconvError(f"it holds the kernels of {found.candidate.spec}. {FOLDED}")
        changes = dict(found.changes())
        under = f" under {found.path}" if found.path else ""
        reason = (
            f"No library model fits. The nearest is {found.candidate.spec}{under}, but {'; '.join(changes)}."
        )
        lines = [f"model = {_call(found.candidate)}", *(line for each in changes.values() for line in each)]
        rest = {key: shape for key, shape in shapes.items() if under and not key.startswith(f"{found.path}.")}
        builder = _builder(found.candidate, lines, found.path, rest)
    else:
        reason = (
            "The file holds weights alone, and they are not those of a torchvision or timm model with "
            f"BatchNorm. Name the code that builds the model, as in {option('--model ', 'model=')}net.py."
        )
    if builder:
        reason += " Complete the builder below, save it as FILE.py, and give FILE.py:build as the model."
    return Question([Unknown("--model", None, reason, builder)])


def nearest_model(shapes: Mapping[str, Shape], record: Record) -> Nearest | None:
    """Build the likeliest models with the file's names for layers, and take the one that differs least."""
    places: dict[str, tuple[Layout, LibraryModel, str]] = {}
    for layout, path in similar_layouts(shapes):
        models = [each for each in layout.variants[0] if is_installed(each.spec.partition(":")[0])]
        if models and "num_classes" not in models[0].arguments:
            places.setdefault(models[0].spec, (layout, models[0], path))
    found = []
    for layout, model, path in list(places.values())[:_MAX_BUILT]:
        prefix = f"{path}." if path else ""
        own = {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}
        arguments = dict(model.arguments)
        for key, template in layout.variable.items():
            if template[0] == [1, "num_classes"] and own.get(key):
                arguments["num_classes"] = own[key][0]
        candidate = Candidate(model.spec, arguments)
        try:
            built = library_model(candidate.library, candidate.name, record).build(arguments)
        except BuildFailed:
            continue
        found.append(Nearest(candidate, built.to("meta"), own, path))
    near = [each for each in found if each.shared >= _MIN_SHARED and each.mismatch]
    return min(near, key=lambda each: (each.distance, each.candidate.library != "torchvision"), default=None)


def part_builder(part: Part) -> str:
    """Write the builder for a known model inside an unknown one."""
    candidate, layout, holding = part.candidate, part.match.layout, part.match.holding
    arguments, lines = dict(candidate.arguments), []
    if candidate.library == "torchvision":  # It has no arguments for these.
        if candidate.is_headless:
            arguments = {k: v for k, v in arguments.items() if k not in ("num_classes", "classifier")}
        if candidate.is_headless and holding is Holding.ITSELF:
            head = layout.children[-1]
            lines.append(f"model.{head}{'[-1]' if head in layout.holders else ''} = torch.nn.Identity()")
        for name in sorted(arguments.keys() & {"in_chans", "aux_classes"}):
            lines.append(f"...  # replace a layer, so that {name} is {arguments.pop(name)}")
    if holding is Holding.CHILD:
        lines.append(f"model = model.{layout.anchor}")
    elif holding is Holding.NUMBERED:
        number = max(map(layout.children.index, layout.holders)) + 1
        lines.append(
            f"model = torch.nn.Sequential(*list(model.children())[:{number}])  # more, if yours pooled"
        )
    rest = {key: part.shapes.get(key, ()) for key in part.match.rest}
    first = f"model = {_call(Candidate(candidate.spec, arguments))}"
    return _builder(candidate, [first, *lines], part.match.path, rest)


def _builder(candidate: Candidate, lines: list[str], path: str, rest: Mapping[str, Shape]) -> str:
    """Write a file whose `build` puts the `model` of `lines` at `path`, beside modules for the other keys.

    It has `...` wherever keys do not say enough.
    """
    names = path.split(".")
    parents = {".".join(names[:depth]) for depth in range(1, len(names) + 1)}
    source = ["import torch", f"import {candidate.library}", "", ""]
    if path:
        body = ["super().__init__()"]
        body += (_assignment("self", each, "torch.nn.Module()") for each in sorted(parents - {path}))
        body += [_assignment("self", path, "model"), *_modules("self", rest, parents)]
        methods = ["def __init__(self, model):", *_indented(body), "", "def forward(self, x):", "    ..."]
        source += ["class Whole(torch.nn.Module):", *_indented(methods), "", ""]
        lines = [*lines, "return Whole(model)"]
    else:
        lines = [*lines, *_modules("model", rest, parents), "return model"]
    return "\n".join(map(printable, [*source, "def build():", *_indented(lines)]))


def _modules(owner: str, shapes: Mapping[str, Shape], parents: set[str]) -> Iterator[str]:
    """Write a line for each module that holds some of these keys. `parents` are there already."""
    modules: dict[str, dict[str, Shape]] = defaultdict(dict)
    for key, shape in shapes.items():
        parts = key.split(".")
        depth = 1
        while depth < len(parts) and ".".join(parts[:depth]) in parents:
            depth += 1
        modules[".".join(parts[:depth])][".".join(parts[depth:])] = shape
    for path, own in list(modules.items())[:_MAX_MODULES]:
        value = _layer(own)
        held = listing((f"{key} {list(shape)}".strip() for key, shape in own.items()), 6)
        comment = held if value == "..." else "each ... has no weights, as Dropout or ReLU"
        yield _assignment(owner, path, value) + (f"  # {comment}" if "..." in value else "")
    if len(modules) > _MAX_MODULES:
        yield f"...  # and {count(len(modules) - _MAX_MODULES, 'more module')}"


def _layer(shapes: Mapping[str, Shape]) -> str:
    """Write the Linear, BatchNorm1d, or short Sequential of those, that has these keys. Otherwise `...`."""
    weight = shapes.get("weight", ())
    if len(weight) == 2 and shapes.keys() <= {"weight", "bias"}:
        return f"torch.nn.Linear({weight[1]}, {weight[0]}{'' if 'bias' in shapes else ', bias=False'})"
    numbered: dict[str, dict[str, Shape]] = defaultdict(dict)
    for key, shape in shapes.items():
        numbered[key.partition(".")[0]][key.partition(".")[2]] = shape
    if not numbered.keys() <= set(map(str, range(_MAX_MODULES))):
        return "..."
    layers = {
        int(number): f"torch.nn.BatchNorm1d({own['running_mean'][0]})"
        if own.get("running_mean")
        else _layer(own)
        for number, own in numbered.items()
    }
    if "..." in layers.values():
        return "..."
    return f"torch.nn.Sequential({', '.join(layers.get(index, '...') for index in range(max(layers) + 1))})"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def _assignment(owner: str, path: str, value: str) -> str:
    if all(name.isidentifier() for name in path.split(".")):
        return f"{owner}.{path} = {value}"
    return f"{owner}.set_submodule({path!r}, {value})"


def _call(candidate: Candidate) -> str:
    function = "timm.create_model" if candidate.library == "timm" else "torchvision.models.get_model"
    words = [f'"{candidate.name}"', *(f"{key}={value!r}" for key, value in candidate.arguments.items())]
    return f"{function}({', '.join(words)})"


def _size(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _key_of(path: str, weights: WeightSet) -> str | None:
    """Spell the `--key` for the module at `path`, with the prefixes of wrappers that the file has."""
    keys = state_tensors(weights)
    unwrap = unwrapper(keys)
    for key in keys:
        inside = unwrap(key).removeprefix(path)
        if path and inside.startswith(".") and key.endswith(inside):
            return join_path(weights.name, key.removesuffix(inside))
    return None

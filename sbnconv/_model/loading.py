"""Takes a file to a `Model`: picks the weights, and lets the user, the file or its keys name the model."""

import importlib.util
import re
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from sbnconv._caller import option
from sbnconv._checkpoint import candidates
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._model import nearest
from sbnconv._model.arguments import Attempt, LoadContext
from sbnconv._model.hub import library_of
from sbnconv._model.libraries import (
    LIBRARIES,
    default_input,
    find_name,
    library_model,
    model_names,
    no_such_model,
    specs_named,
)
from sbnconv._model.model import Model
from sbnconv._model.own_code import OwnCode
from sbnconv._model.pickled import load_pickled, load_program
from sbnconv._model.recognition import Recognition, copy_keys, wrapper_reason
from sbnconv._model.recognition.keys import is_average
from sbnconv._model.recognition.record import CONFIG, hub_config
from sbnconv._question import Question, Unknown
from sbnconv._report import Note
from sbnconv._source import AUTO, Source
from sbnconv._text import listing
from sbnconv._user_code import is_installed

# `torchvision:resnet18`, `torchvision.models.video.r3d_18`, `timm/resnet18.a1_in1k`, `hf-hub:timm/resnet18`.
_IN_LIBRARY = re.compile(r"(?:hf[-_]hub:)?((?:torchvision|timm)(?:\.models(?:\.\w+)*)?)(?::+|[./])([\w.-]+)")
# A drive's colon is followed by a path, never by a plain name.
_WITH_CALLABLE = re.compile(r"(.+?)::?([^\W\d][\w.]*)")

# What `--model` names: the user's code, or a model in each library that has the name. `auto` has none.
Named = OwnCode | list[str]


def load_file(source: Source, contents: Contents, *, strict: bool) -> Model:
    """Load the one set of weights in `contents`. Of several, propose one, so that all is asked at once."""
    if contents.checkpoint.format.program and source.model is None:
        _refuse_arguments(source)
        return Model(load_program(contents.checkpoint, trust=source.trust), contents)
    keys = sorted((found.name for found in candidates(contents.sets)), key=is_average, reverse=True)
    if len(keys) < 2:
        keys, context = copy_keys(contents.weights), LoadContext(source, contents)
        named = _resolve(context)
        if not keys or contents.key in keys or _holds_every_copy(named):
            return _load(context, named, strict=strict)
    names = listing((key or "'' (the top of the file)" for key in keys), 20)
    unknown = Unknown("--key", keys[0], f"The file holds several sets of weights: {names}.")
    context = LoadContext(source, contents.part(keys[0]))
    try:
        model = _load(context, _resolve(context), strict=True)
    except SbnconvError as error:  # The proposed key may be the cause.
        raise Question([unknown, *(error.unknowns if isinstance(error, Question) else ())]) from error
    model.unknowns.insert(0, unknown)
    return model


def _holds_every_copy(named: Named) -> bool:
    """Whether the user's model has more of a state_dict's keys than one of its copies could."""
    return isinstance(named, OwnCode) and any(each.first.overlap > 0.6 for each in named.attempts)


def _resolve(context: LoadContext) -> Named:
    """Find what `--model` names, in the forms that the help gives and in those that people type."""
    spec = (context.source.model or AUTO).strip().removesuffix("()")
    if spec == AUTO:
        return []
    if found := _IN_LIBRARY.fullmatch(spec):
        module, name = found.groups()
        library = module.partition(".")[0]
        if module == library or find_name(library, name):  # `torchvision.models:ResNet` is a plain callable.
            return [f"{library}:{name}"]
    if not re.search(r"[:/]|\.py\b", spec) and (specs := specs_named(spec)):
        if Path(f"{spec}.py").is_file():
            reason = f"{spec} is both a file here and a library's model, {specs[0]}."
            raise Question([Unknown("--model", f"{spec}.py", reason)])
        return specs
    found = _WITH_CALLABLE.fullmatch(spec)
    module, name = found.groups() if found else (spec, "")
    if Path(module).name != module and not module.endswith(".py"):  # `models/net`, or a package's folder
        module = f"{module}/__init__.py" if Path(module).expanduser().is_dir() else f"{module}.py"
    if not (name or module.endswith(".py") or _is_module(module)):
        module, _, name = module.rpartition(".")  # `package.module.callable`
        if not (module.endswith(".py") or _is_module(module)):
            raise _not_found(spec)
    return OwnCode(module, name, context)


def _is_module(name: str) -> bool:
    """Whether there is such a module, here or installed. Looking imports nothing."""
    top, *rest = name.split(".")
    if not top.isidentifier() or name in LIBRARIES:
        return False
    found = PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    for part in rest:
        found = found and PathFinder.find_spec(part, list(found.submodule_search_locations or ()))
    return found is not None


def _not_found(spec: str) -> SbnconvError:
    if absent := " ".join(library for library in LIBRARIES if not is_installed(library)):
        return SbnconvError(f"{spec} is no module. For a library's model, run `pip install {absent}`.")
    forms = f"{option('--model', 'model=')} takes auto, torchvision:NAME, timm:NAME, FILE.py or a module."
    names = (name for library in LIBRARIES for name in model_names(library))
    return no_such_model(f"{forms} torchvision or timm", spec, names)


def _load(context: LoadContext, named: Named, *, strict: bool) -> Model:
    """Load one set of weights, and add what is known about the model's input."""
    if isinstance(named, OwnCode):
        model = named.choose()
    else:
        model = _library_model(context, named) if named else _unnamed_model(context)
    if model.mismatch and strict:
        if not model.mismatch.suspects:
            raise _refusal(context, model)
        model.unknowns[:0] = model.mismatch.suspects  # The job adds what it lacks, and asks for all.
    if model.wrapper:
        model.notes.append(Note("wrapper-left-out", f"{wrapper_reason(model.wrapper)} That is left out."))
    model.contents, model.config = context.contents, default_input(model.module, model.spec, model.arguments)
    try:
        library_of(context).describe(model)
    except SbnconvError as error:  # The input is then asked for.
        model.notes.append(Note("unusable-processor", str(error)))
    return model


def _library_model(context: LoadContext, specs: list[str]) -> Model:
    """Build the first of these library models that fits the weights, or else the first."""
    found = context.recognition
    recognised = found.models if isinstance(found, Recognition) else {}
    models = []
    for spec in [each for each in specs if each in recognised] or specs:
        constructor = library_model(spec, context.record)
        known = recognised.get(constructor.spec.partition(".")[0])  # without a tag of timm's
        model = Attempt(constructor, context, known.arguments if known else None).finish()
        if known:
            model.alternatives = [each for each in recognised if each != known.model]
        elif recognised and not model.mismatch.cause:
            model.mismatch.cause = f"They fit {option('--model ', '')}{next(iter(recognised))}."
        if not model.mismatch:
            return model
        models.append(model)
    return models[0]


def _unnamed_model(context: LoadContext) -> Model:
    """Take the model that the file holds, or that it names, or else the one that its keys propose."""
    source, weights = context.source, context.contents.weights
    if weights.kind == "model":
        try:
            _refuse_arguments(source)
            return Model(load_pickled(weights.node, trust=source.trust)[0])
        except SbnconvError:  # `auto` needs only its tensors, if they are a library model's.
            if source.model is None or not isinstance(context.recognition, Recognition):
                raise
    hub_config(context.contents)  # A config that is broken may have named another model.
    if not weights.prefix and (model := library_of(context).build()):
        if model.wrapper and source.model is None:
            model.unknowns.insert(0, Unknown("--model", AUTO, wrapper_reason(model.wrapper)))
        return model
    if isinstance(context.recognition, Recognition):
        return _recognised_model(context, context.recognition)
    for name in context.record.own_names:  # A model that the index lacks: a new one, or without BatchNorm.
        if specs := specs_named(name.rpartition("/")[2].partition(".")[0]):
            model = _library_model(context, specs)
            if not (model.mismatch or model.wrapper):
                return model
    raise nearest.question(context)


def _recognised_model(context: LoadContext, found: Recognition) -> Model:
    """Build the model that the keys propose. `--model auto` accepts it, unless a look-alike is common."""
    first, *others = found.variants
    twins = [each for each in first if is_installed(each.model.partition(":")[0])] or first
    model = _library_model(context, [twins[0].model])
    if not (context.source.model and found.is_decided):
        model.unknowns[:0] = replace(found, variants=[twins, *others]).unknowns
    return model


def _refusal(context: LoadContext, model: Model) -> SbnconvError:
    """Give the way on for weights that do not fit: a builder, or a remedy."""
    mismatch = model.mismatch
    if model.spec.partition(":")[0] in LIBRARIES and not mismatch.cause:
        question = nearest.question(context)
        if question.unknowns[0].template:
            return question
    name = model.spec or f"the model in {CONFIG}"
    return SbnconvError(f"the weights do not fit {name}: {mismatch.summary}. {mismatch.remedy}")


def _refuse_arguments(source: Source) -> None:
    if source.model_args:
        flags = option("--model-arg needs --model", "model_args= needs model=")
        raise SbnconvError(f"it holds a model that is built already, so {flags}.")

"""Takes a file to a `Model`: picks the weights, and lets the file, its library or the user name the model."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from sbnconv._caller import option
from sbnconv._checkpoint import candidates
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._model import nearest
from sbnconv._model.arguments import Fit, Fitter
from sbnconv._model.choosing import Chooser
from sbnconv._model.hub import Library, library_of
from sbnconv._model.model import Model
from sbnconv._model.pickled import load_pickled, load_program
from sbnconv._model.recognition import Candidate, Recognition, copy_keys, recognise
from sbnconv._model.recognition.candidates import wrapper_reason
from sbnconv._model.recognition.keys import is_average
from sbnconv._model.recognition.record import CONFIG, hub_config, read_record
from sbnconv._model.weights import FileWeights
from sbnconv._question import Question, Unknown
from sbnconv._report import Architecture, Note
from sbnconv._source import AUTO, Source
from sbnconv._text import listing


def load_file(source: Source, contents: Contents, *, strict: bool) -> Model:
    """Load the one set of weights in `contents`. Of several, propose one, so that all is asked at once."""
    if contents.checkpoint.format.program and source.model is None:
        _refuse_arguments(source)
        return Model(load_program(contents.checkpoint, trust=source.trust), contents)
    keys = sorted((found.name for found in candidates(contents.sets)), key=is_average, reverse=True)
    if len(keys) < 2:
        keys = copy_keys(contents.weights)
        if not keys:
            return _load_set(source, contents, strict=strict)
        if source.model not in (None, AUTO):  # The model may be the one that holds both copies.
            with suppress(SbnconvError):
                return _load_set(source, contents, strict=True)
    names = listing((key or "'' (the top of the file)" for key in keys), 20)
    unknown = Unknown("--key", keys[0], f"The file holds several sets of weights: {names}.")
    try:
        model = _load_set(source, contents.part(keys[0]), strict=True)
    except Question as question:
        raise Question([unknown, *question.unknowns]) from None
    except SbnconvError as error:
        raise Question([unknown]) from error
    model.unknowns.insert(0, unknown)
    return model


def _load_set(source: Source, contents: Contents, *, strict: bool) -> Model:
    record = read_record(contents)
    library = library_of(contents, record)
    is_whole = contents.weights.kind == "model"
    found = None if is_whole and source.model is None else recognise(contents, contents.weights)
    if is_whole and source.model in (None, AUTO) and not isinstance(found, Recognition):
        _refuse_arguments(source)
        module, _ = load_pickled(contents.weights.node, trust=source.trust)
        return _described(Model(module, contents), library, Candidate(""))
    weights = FileWeights(contents.weights, trust=source.trust)
    fitter = Fitter(weights, record, source.model_args, source.trust, contents.checkpoint.may_be_incomplete)
    chooser = Chooser(contents, found, fitter)
    with torch.random.fork_rng(devices=[]):  # Constructors draw from the caller's generator, and may seed it.
        if source.model is not None and source.model != AUTO:
            fit = chooser.named(source.model)
        else:
            hub_config(contents)  # A config that is broken may have named another model.
            recorded = None if contents.weights.prefix else library.fit(fitter)
            fit = recorded or chooser.recognised(is_accepted=source.model == AUTO)
            if recorded and fit.loading.wrapper and source.model is None:
                fit.unknowns.insert(0, Unknown("--model", AUTO, wrapper_reason(fit.loading.wrapper)))
    if fit.loading.mismatch and strict:
        raise _refusal(fit, contents)
    notes = list(fit.loading.notes)
    if fit.loading.wrapper:
        notes.append(Note("wrapper-left-out", f"{wrapper_reason(fit.loading.wrapper)} That is left out."))
    arguments = {name: _as_json(value) for name, value in fit.candidate.arguments.items()}
    architecture = Architecture(fit.candidate.spec, arguments, fit.alternatives)
    model = Model(
        fit.module,
        contents,
        architecture=None if fit.candidate.spec == CONFIG else architecture,
        notes=notes,
        unknowns=fit.unknowns,
        mismatch=fit.loading.mismatch,
        file_keys=fit.loading.file_keys,
    )
    return _described(model, library, fit.candidate)


def _described(model: Model, library: Library, built_as: Candidate) -> Model:
    model.config = library.input_config(model.module, built_as)
    model.metadata = library.metadata(model.module)
    model.prepare_for_onnx = partial(library.prepare_for_onnx, model.module)
    return model


def _refusal(fit: Fit, contents: Contents) -> SbnconvError:
    """Give the way on for weights that do not fit: a question, a builder, or the mismatch's own remedy."""
    if fit.suspects:
        return Question(fit.suspects)
    spec, mismatch = fit.candidate.spec, fit.loading.mismatch
    if fit.candidate.library in ("torchvision", "timm") and not mismatch.cause:
        question = nearest.question(contents, recognise(contents, contents.weights))
        if isinstance(question, Question) and question.unknowns[0].template:
            return question
    return mismatch.error(f"the model in {CONFIG}" if spec == CONFIG else spec)


def _refuse_arguments(source: Source) -> None:
    if source.model_args:
        flags = option("--model-arg needs --model", "model_args= needs model=")
        raise SbnconvError(f"it holds a model that is built already, so {flags}.")


def _as_json(value: object) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return repr(value)

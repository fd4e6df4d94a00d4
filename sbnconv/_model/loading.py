"""Takes a file to a `Model`: picks the weights, and lets the file, its library or the user name the model."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch

from sbnconv._caller import option
from sbnconv._checkpoint import candidates
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents
from sbnconv._model import nearest
from sbnconv._model.arguments import Fitter
from sbnconv._model.constructor import Constructor
from sbnconv._model.hub import library_of
from sbnconv._model.libraries import LIBRARIES, default_input, library_model
from sbnconv._model.model import Model
from sbnconv._model.own_code import OwnCode
from sbnconv._model.pickled import load_pickled, load_program
from sbnconv._model.recognition import Part, Recognition, copy_keys, recognise
from sbnconv._model.recognition.candidates import wrapper_reason
from sbnconv._model.recognition.keys import is_average
from sbnconv._model.recognition.record import CONFIG, hub_config, read_record
from sbnconv._model.specs import resolve, with_name
from sbnconv._model.weights import FileWeights
from sbnconv._question import Question, Unknown
from sbnconv._report import Note
from sbnconv._source import AUTO, Source
from sbnconv._text import listing
from sbnconv._user_code import is_installed


def load_file(source: Source, contents: Contents, *, strict: bool) -> Model:
    """Load the one set of weights in `contents`. Of several, propose one, so that all is asked at once."""
    if contents.checkpoint.format.program and source.model is None:
        _refuse_arguments(source)
        return Model(load_program(contents.checkpoint, trust=source.trust), contents)
    keys = sorted((found.name for found in candidates(contents.sets)), key=is_average, reverse=True)
    if len(keys) < 2:
        keys = copy_keys(contents.weights)
        if not keys:
            return _Loader(source, contents).load(strict=strict)
        if source.model not in (None, AUTO):  # The model may be the one that holds both copies.
            with suppress(SbnconvError):
                if not (model := _Loader(source, contents).load(strict=False)).mismatch:
                    return model
    names = listing((key or "'' (the top of the file)" for key in keys), 20)
    unknown = Unknown(
        "--key", keys[0], f"The file holds several sets of weights. These can be taken: {names}."
    )
    try:
        model = _Loader(source, contents.part(keys[0])).load(strict=True)
    except SbnconvError as error:
        raise Question([unknown, *(error.unknowns if isinstance(error, Question) else ())]) from error
    model.unknowns.insert(0, unknown)
    return model


class _Loader:
    """Loads the one set of weights in `contents`."""

    def __init__(self, source: Source, contents: Contents) -> None:
        self._source, self._contents = source, contents
        self._record = read_record(contents)
        self._library = library_of(contents, self._record)

    def load(self, *, strict: bool) -> Model:
        # Constructors draw from the caller's generator, and may seed it.
        with torch.random.fork_rng(devices=[]):
            model = self._choose()
        if model.mismatch and strict:
            if not model.mismatch.suspects:
                raise self._refusal(model)
            model.unknowns[:0] = model.mismatch.suspects  # The job adds what it lacks, and asks for all.
        if model.wrapper:
            model.notes.append(Note("wrapper-left-out", f"{wrapper_reason(model.wrapper)} That is left out."))
        model.contents, model.config = self._contents, default_input(model.module, model.built_as)
        try:
            self._library.describe(model)
        except SbnconvError as error:  # The input is then asked for.
            model.notes.append(Note("unusable-processor", str(error)))
        return model

    @cached_property
    def _found(self) -> Recognition | Part | None:
        return recognise(self._contents, self._contents.weights)

    @cached_property
    def _fitter(self) -> Fitter:
        source, checkpoint = self._source, self._contents.checkpoint
        weights = FileWeights(self._contents.weights, trust=source.trust)
        return Fitter(weights, self._record, source.model_args, source.trust, checkpoint.may_be_incomplete)

    def _choose(self) -> Model:
        spec, weights = self._source.model, self._contents.weights
        if spec is not None and spec != AUTO:
            meant = resolve(spec, self._record)
            if isinstance(meant, OwnCode):
                return meant.choose(self._fitter, self._contents.path.name)
            # A bare name may be in both libraries, whose keys may differ.
            known = self._found.alternatives_to("") if isinstance(self._found, Recognition) else []
            models = map(self._fit, [each for each in meant if each.spec in known][:1] or meant)
            first = next(models)
            return next((each for each in models if not each.mismatch), first) if first.mismatch else first
        if weights.kind == "model":
            try:
                _refuse_arguments(self._source)
                return Model(load_pickled(weights.node, trust=self._source.trust)[0])
            except SbnconvError:
                if spec is None or not isinstance(self._found, Recognition):
                    raise
        hub_config(self._contents)  # A config that is broken may have named another model.
        if not weights.prefix and (model := self._library.fit(self._fitter)):
            if model.wrapper and spec is None:
                model.unknowns.insert(0, Unknown("--model", AUTO, wrapper_reason(model.wrapper)))
            return model
        if isinstance(self._found, Recognition):
            return self._recognised(self._found)
        for name in self._record.own_names:  # A model that the index lacks: a new one, or without BatchNorm.
            for model in map(self._fit, with_name(name.rpartition("/")[2].partition(".")[0], self._record)):
                if not (model.mismatch or model.wrapper):
                    return model
        raise nearest.question(self._contents, self._record, self._found)

    def _recognised(self, found: Recognition) -> Model:
        """Build the model that the keys propose. `--model auto` accepts it, unless a look-alike is common."""
        twins = [each for each in found.variants[0] if is_installed(each.library)]
        if not twins:
            first = found.variants[0][0]
            raise SbnconvError(f"it holds the weights of {first}. Run `pip install {first.library}`.")
        model = self._fit(library_model(twins[0].library, twins[0].name, self._record))
        if not (self._source.model == AUTO and found.is_decided):
            model.unknowns[:0] = replace(found, variants=[twins, *found.variants[1:]]).unknowns
        return model

    def _fit(self, constructor: Constructor) -> Model:
        found, spec = self._found, constructor.spec.partition(".")[0]  # without a tag of timm's
        if not (isinstance(found, Recognition) and constructor.is_library):
            return self._fitter.fit(self._fitter.start(constructor))
        known = next((each for twins in found.variants for each in twins if each.spec == spec), None)
        model = self._fitter.fit(self._fitter.start(constructor, known.arguments if known else None))
        if known:
            model.alternatives = found.alternatives_to(spec)
        elif not model.mismatch.cause:
            model.mismatch.cause = f"They fit {option('--model ', '')}{found.architecture.model}."
        return model

    def _refusal(self, model: Model) -> SbnconvError:
        """Give the way on for weights that do not fit: a builder, or a remedy."""
        mismatch = model.mismatch
        if model.built_as.library in LIBRARIES and not mismatch.cause:
            question = nearest.question(self._contents, self._record, self._found)
            if isinstance(question, Question) and question.unknowns[0].template:
                return question
        name = model.built_as.spec or f"the model in {CONFIG}"
        return SbnconvError(f"the weights do not fit {name}: {mismatch.summary}. {mismatch.remedy}")


def _refuse_arguments(source: Source) -> None:
    if source.model_args:
        flags = option("--model-arg needs --model", "model_args= needs model=")
        raise SbnconvError(f"it holds a model that is built already, so {flags}.")

"""Reads the record that a file's own library wrote: which model it is, and what inputs that takes.

`_LIBRARIES` has one entry for each library. What such a record says is known, and never asked about.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sbnconv._checkpoint import MISSING_RANK
from sbnconv._errors import SbnconvError, describe
from sbnconv._layers import Contents
from sbnconv._log import quiet
from sbnconv._model.arguments import Fitter
from sbnconv._model.constructor import Constructor
from sbnconv._model.libraries import default_input, timm_data_config, timm_input
from sbnconv._model.mismatch import Mismatch
from sbnconv._model.model import Model
from sbnconv._model.recognition import Candidate
from sbnconv._model.recognition.record import CONFIG, Record, fields_of
from sbnconv._model.specs import in_library
from sbnconv._source import InputConfig, Normalization
from sbnconv._user_code import require

_PREPROCESSOR = "preprocessor_config.json"


@dataclass(frozen=True)
class Library:
    """What a file's library has recorded. This base is for a file that no known library wrote."""

    contents: Contents
    record: Record

    def wrote_it(self) -> bool:
        return True

    def fit(self, fitter: Fitter) -> Model | None:
        """Build the model that the record names, if it names one."""
        return None

    def input_config(self, model: Any, built_as: Candidate) -> InputConfig:
        return default_input(model, built_as)

    def metadata(self, model: Any) -> dict[str, str]:
        """Give what the library's own tools expect to find in an ONNX file."""
        return {}

    def prepare_for_onnx(self, model: Any) -> None:
        """Make the model return what those tools expect."""


class Timm(Library):
    """A hub folder, also one that transformers wrapped, or a checkpoint of timm's training script."""

    def wrote_it(self) -> bool:
        config = self.record.config
        if not config:
            return bool(self.record.timm)
        return isinstance(config.get("architecture"), str) and config.get("model_type") in (
            None,
            "timm_wrapper",
        )

    def fit(self, fitter: Fitter) -> Model | None:
        # Another program's config may have an `architecture` too.
        if not self.record.config.keys() & {"pretrained_cfg", "model_type"}:
            return None
        model = fitter.fit(fitter.start(in_library("timm", self.record.config["architecture"], self.record)))
        model.wrapper = model.wrapper.removeprefix("timm_model")  # That of transformers adds nothing.
        return model

    def input_config(self, model: Any, built_as: Candidate) -> InputConfig:
        recorded = timm_data_config(self.record)
        config = timm_input(model, built_as.arguments, recorded)
        # The training script leaves out what it took from the model's defaults. A config leaves out nothing.
        is_script = not self.record.config and built_as.library == "timm"
        if config.shape is None or not (is_script or "input_size" in recorded):
            return super().input_config(model, built_as)
        names = _class_names(self.record.timm.get("label_names"))
        if config.normalization is None or not (is_script or {"mean", "std"} <= recorded.keys()):
            return InputConfig(config.shape, class_names=names, is_saved=True)
        data = require("timm.data", "preparing images")
        settings = data.resolve_data_config(
            {**recorded, "input_size": config.shape[1:]}, getattr(model, "pretrained_cfg", None)
        )
        steps = data.create_transform(**settings).transforms

        def prepare(image: Any, resize: bool) -> Any:
            # The last two steps make a tensor, and normalise it.
            return functools.reduce(lambda x, step: step(x), steps if resize else steps[-2:], image).numpy()

        processor = _for_channels(prepare, config.shape[1])
        return replace(config, processor=processor, class_names=names, is_saved=True)


class Transformers(Library):
    def wrote_it(self) -> bool:
        config = self.record.config  # Another program's may have a `model_type` too.
        is_its = config.keys() & {"transformers_version", "architectures", "id2label"}
        return bool(is_its) and isinstance(config.get("model_type"), str)

    def fit(self, fitter: Fitter) -> Model:
        """transformers loads the tensors itself, because it renames the keys of older checkpoints."""
        config = self.record.config
        transformers = require("transformers", "a Hugging Face folder")
        classes = config.get("architectures")
        name = str(classes[0]) if isinstance(classes, list) and classes else "AutoModel"
        cls: Any = getattr(transformers, name, None)
        if not hasattr(cls, "from_pretrained") or config["model_type"] not in transformers.CONFIG_MAPPING:
            raise SbnconvError(
                f"the installed transformers has no {name} of the type {config['model_type']}. Upgrade it, "
                "or name the folder's own code as the model."
            )
        # Without the settings that make transformers fetch weights or kernels.
        local = {key: value for key, value in config.items() if "_implementation" not in key}
        if "backbone" in local:
            local["use_pretrained_backbone"] = False
        state = dict(fitter.weights.values)
        try:
            with quiet(), _offline():
                settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
                    {**local, **fitter.overrides}
                )
                if name == "AutoModel":
                    cls = transformers.MODEL_MAPPING[type(settings)]
                model, loading = cls.from_pretrained(
                    None,
                    config=settings,
                    state_dict=state,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                )
        except Exception as error:
            raise SbnconvError(
                f"transformers cannot build the model in {CONFIG} ({describe(error)})."
            ) from error
        misshapen = ((key, (), ()) if isinstance(key, str) else key for key in loading["mismatched_keys"])
        mismatch = Mismatch(
            missing=sorted(loading["missing_keys"]),
            # Frozen layers have no counter, and drop the one in the file.
            unexpected=sorted(key for key in loading["unexpected_keys"] if "num_batches_tracked" not in key),
            misshapen={key: (tuple(saved), tuple(own)) for key, saved, own in sorted(misshapen)},
            cause=MISSING_RANK if fitter.may_be_incomplete else "",
        )
        return Model(model, mismatch=mismatch)

    def input_config(self, model: Any, built_as: Candidate) -> InputConfig:
        """Processors differ in ways that their JSON does not show, so the folder's own is run."""
        config, path = self.record.config, self.contents.path
        folder = path if path.is_dir() else path.parent
        channels = config.get("num_channels") or 3
        names = _class_names(config.get("id2label"))
        if not ((folder / _PREPROCESSOR).is_file() and _takes_images(model)):
            size: Any = config.get("image_size")
            shape = (1, channels, *([size] * 2 if isinstance(size, int) else size)) if size else None
            return InputConfig(shape, class_names=names, is_saved=True)
        transformers = require("transformers", "a Hugging Face folder")
        try:
            with quiet(), _offline():
                own = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
                steps = [
                    name for name in ("do_resize", "do_center_crop", "do_pad") if getattr(own, name, False)
                ]

                def prepare(image: Any, resize: bool) -> Any:
                    skipped = {} if resize else dict.fromkeys(steps, False)
                    return own(image, return_tensors="pt", **skipped).pixel_values[0].float().numpy()

                processor = _for_channels(prepare, channels)
                shape, normalization = _measure(processor)
        except Exception as error:
            raise SbnconvError(
                f"transformers cannot use the folder's {_PREPROCESSOR} ({describe(error)})."
            ) from error
        return InputConfig(shape, normalization, processor, names, is_saved=True)


class SegmentationModels(Library):
    """segmentation-models-pytorch saves its model's class and arguments, and nothing about the inputs."""

    def wrote_it(self) -> bool:
        return isinstance(self.record.config.get("_model_class"), str)

    def fit(self, fitter: Fitter) -> Model:
        package, name = "segmentation_models_pytorch", self.record.config["_model_class"]
        cls = getattr(require(package, "this folder"), name, None)
        if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
            raise SbnconvError(f"the installed {package} has no model called {name}. Upgrade it.")
        fitter = replace(fitter, overrides={"encoder_weights": None, **fitter.overrides})
        with _offline():
            return fitter.fit(fitter.start(Constructor.of(f"{package}:{name}", cls)))


class Ultralytics(Library):
    """A whole model, beside the settings of its training."""

    def wrote_it(self) -> bool:
        weights = self.contents.weights
        is_its_class = weights.kind == "model" and weights.node.class_name.startswith("ultralytics.")
        return is_its_class and self._size() is not None

    def input_config(self, model: Any, built_as: Candidate) -> InputConfig:
        channels = next(each for each in model.parameters() if each.dim() == 4).shape[1]
        # Its training rounds the size up to a multiple of the largest stride.
        shape = (1, channels, *(length + -length % self._stride(model) for length in self._size()))
        names = _class_names(getattr(model, "names", None))
        return InputConfig(shape, Normalization((0.0,), (1.0,)), class_names=names, is_saved=True)

    def metadata(self, model: Any) -> dict[str, str]:
        config = self.input_config(model, Candidate(""))
        assert config.shape is not None
        values = {
            "task": self._settings().get("task"),
            "stride": self._stride(model),
            "batch": 1,
            "channels": config.shape[1],
            "imgsz": list(config.shape[2:]),
            "names": dict(enumerate(config.class_names)),
            "end2end": getattr(model, "end2end", False),
            "kpt_shape": getattr(model, "kpt_shape", None),
        }
        return {name: str(value) for name, value in values.items() if value is not None}

    def prepare_for_onnx(self, model: Any) -> None:
        """Its checkpoints are float16. In export mode its heads leave out what only training needs."""
        for layer in model.float().modules():
            if hasattr(type(layer), "export"):
                layer.export, layer.format = True, "onnx"
            if hasattr(type(layer), "dynamic"):  # Otherwise the grid of one size would become a constant.
                layer.dynamic = True

    def _settings(self) -> dict[str, Any]:
        return fields_of(fields_of(self.contents.checkpoint.root).get("train_args"))

    def _size(self) -> Any:
        size = self._settings().get("imgsz")
        return [size, size] if isinstance(size, int) else None

    @staticmethod
    def _stride(model: Any) -> int:
        return int(max(getattr(model, "stride", [1])))


_LIBRARIES = (Timm, Transformers, SegmentationModels, Ultralytics, Library)


def library_of(contents: Contents, record: Record) -> Library:
    return next(library for cls in _LIBRARIES if (library := cls(contents, record)).wrote_it())


def _class_names(names: object) -> Sequence[str]:
    """Read a list, or a dict by index. transformers' stand-ins, such as `LABEL_0`, are no names."""
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index))) for index in range(len(names))]
    is_usable = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if isinstance(names, list) and is_usable and names[:1] != ["LABEL_0"] else ()


def _takes_images(model: Any) -> bool:
    return getattr(model, "main_input_name", "pixel_values") == "pixel_values"


def _for_channels(prepare: Callable[[Any, bool], Any], channels: int) -> Callable[[Any, bool], Any] | None:
    mode = {1: "L", 3: "RGB"}.get(channels)
    return (lambda image, resize: prepare(image.convert(mode), resize)) if mode else None


def _measure(
    processor: Callable[[Any, bool], Any] | None,
) -> tuple[tuple[int, ...] | None, Normalization | None]:
    """Find the shape that a processor gives every image, and its scaling, as far as it has those."""
    if processor is None:
        return None, None
    new = require("PIL.Image", "preparing images").new
    wide, tall = (processor(new("RGB", size), True).shape for size in ((96, 64), (64, 96)))
    black, white, colour = (
        processor(new("RGB", (32, 32), rgb), False)[:, 0, 0].astype(float)
        for rgb in ((0, 0, 0), (255, 255, 255), (51, 51, 51) if wide[0] == 1 else (51, 102, 204))
    )
    std = 1 / (white - black)
    is_scaling = np.allclose((colour - black) * std, (0.2, 0.4, 0.8)[: len(std)], atol=1e-4) and min(std) > 0
    mean, std = (tuple(float(f"{each:.5g}") + 0.0 for each in side) for side in (-black * std, std))
    return (1, *wide) if wide == tall else None, Normalization(mean, std) if is_scaling else None


@contextmanager
def _offline() -> Iterator[None]:
    constants = require("huggingface_hub", "a Hugging Face folder").constants
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before

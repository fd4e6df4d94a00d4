"""Reads the record that a file's own library wrote: which model it is, and what inputs that takes.

`_LIBRARIES` has one entry for each library. What such a record says is known, and never asked about.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sbnconv._checkpoint import MISSING_RANK
from sbnconv._errors import SbnconvError, describe
from sbnconv._log import quiet
from sbnconv._model.arguments import Attempt, LoadContext
from sbnconv._model.constructor import Constructor
from sbnconv._model.libraries import library_model, timm_data_config, timm_input
from sbnconv._model.model import Mismatch, Model
from sbnconv._model.recognition.record import CONFIG
from sbnconv._source import InputConfig, Normalization
from sbnconv._user_code import require

_PREPROCESSOR = "preprocessor_config.json"


class Library:
    """What a file's library has recorded. This base is for a file that no known library wrote."""

    def __init__(self, context: LoadContext) -> None:
        self.context, self.record = context, context.record

    def wrote_it(self) -> bool:
        return True

    def build(self) -> Model | None:
        """Build the model that the record names, if it names one."""
        return None

    def describe(self, model: Model) -> None:
        """Add what the record says about the model's inputs and outputs."""


class Timm(Library):
    """A hub folder, also one that transformers wrapped, or a checkpoint of timm's training script."""

    def wrote_it(self) -> bool:
        return bool(self.record.timm) and self.record.config.get("model_type") in (None, "timm_wrapper")

    def build(self) -> Model | None:
        # Another program's config may have an `architecture` too.
        if not self.record.config.keys() & {"pretrained_cfg", "model_type"}:
            return None
        constructor = library_model(f"timm:{self.record.config['architecture']}", self.record)
        model = Attempt(constructor, self.context).finish()
        model.wrapper = model.wrapper.removeprefix("timm_model")  # That of transformers adds nothing.
        return model

    def describe(self, model: Model) -> None:
        recorded, names = timm_data_config(self.record), _class_names(self.record.timm.get("label_names"))
        config = timm_input(model.module, model.arguments, recorded)
        # The training script leaves out what it took from the model's defaults. A config leaves out nothing.
        is_script = not self.record.config and model.spec.startswith("timm:")
        if config.shape is None or not (is_script or "input_size" in recorded):
            return
        model.config = InputConfig(config.shape, class_names=names, is_saved=True)
        if config.normalization is None or not (is_script or {"mean", "std"} <= recorded.keys()):
            return
        data = require("timm.data", "preparing images")
        defaults = getattr(model.module, "pretrained_cfg", None)
        settings = data.resolve_data_config({**recorded, "input_size": config.shape[1:]}, defaults)
        steps = data.create_transform(**settings).transforms

        def prepare(image: Any, resize: bool) -> Any:
            # The last two steps make a tensor, and normalise it.
            return functools.reduce(lambda x, step: step(x), steps if resize else steps[-2:], image).numpy()

        processor = _for_channels(prepare, config.shape[1])
        model.config = InputConfig(config.shape, config.normalization, processor, names, is_saved=True)


class Transformers(Library):
    def wrote_it(self) -> bool:
        config = self.record.config  # Another program's may have a `model_type` too.
        is_its = config.keys() & {"transformers_version", "architectures", "id2label"}
        return bool(is_its) and isinstance(config.get("model_type"), str)

    def build(self) -> Model:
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
        local |= self.context.source.model_args
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        state = dict(self.context.weights.values)
        with _offline(f"transformers cannot build the model in {CONFIG}"):
            settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(local)
            cls = transformers.MODEL_MAPPING[type(settings)] if name == "AutoModel" else cls
            model, loading = cls.from_pretrained(None, config=settings, state_dict=state, **options)
        misshapen = ((key, (), ()) if isinstance(key, str) else key for key in loading["mismatched_keys"])
        mismatch = Mismatch(
            missing=sorted(loading["missing_keys"]),
            # Frozen layers have no counter, and drop the one in the file.
            unexpected=sorted(key for key in loading["unexpected_keys"] if "num_batches_tracked" not in key),
            misshapen={key: (tuple(saved), tuple(own)) for key, saved, own in sorted(misshapen)},
            cause=MISSING_RANK if self.context.may_be_incomplete else "",
        )
        return Model(model, mismatch=mismatch)

    def describe(self, model: Model) -> None:
        """Processors differ in ways that their JSON does not show, so the folder's own is run."""
        config, path = self.record.config, self.context.contents.path
        folder = path if path.is_dir() else path.parent
        channels = config.get("num_channels") or 3
        names = _class_names(config.get("id2label"))
        takes_images = getattr(model.module, "main_input_name", "pixel_values") == "pixel_values"
        if not ((folder / _PREPROCESSOR).is_file() and takes_images):
            size: Any = config.get("image_size")
            shape = (1, channels, *([size] * 2 if isinstance(size, int) else size)) if size else None
            model.config = InputConfig(shape, class_names=names, is_saved=True)
            return
        transformers = require("transformers", "a Hugging Face folder")
        with _offline(f"transformers cannot use the folder's {_PREPROCESSOR}"):
            own = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            off = {k: False for k in ("do_resize", "do_center_crop", "do_pad") if getattr(own, k, False)}

            def prepare(image: Any, resize: bool) -> Any:
                batch = own(image, return_tensors="pt", **({} if resize else off))
                return batch.pixel_values[0].float().numpy()

            processor = _for_channels(prepare, channels)
            shape, normalization = _measure(processor) if processor else (None, None)
        model.config = InputConfig(shape, normalization, processor, names, is_saved=True)


class SegmentationModels(Library):
    """segmentation-models-pytorch saves its model's class and arguments, and nothing about the inputs."""

    def wrote_it(self) -> bool:
        return isinstance(self.record.config.get("_model_class"), str)

    def build(self) -> Model:
        package, name = "segmentation_models_pytorch", self.record.config["_model_class"]
        cls = getattr(require(package, "this folder"), name, None)
        if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
            raise SbnconvError(f"the installed {package} has no model called {name}. Upgrade it.")
        source = self.context.source
        source = replace(source, model_args={"encoder_weights": None, **source.model_args})
        context = LoadContext(source, self.context.contents)
        with _offline(f"{package} cannot build the model in {CONFIG}"):
            return Attempt(Constructor.of(f"{package}:{name}", cls), context).finish()


class Ultralytics(Library):
    """A whole model, beside the settings of its training."""

    def wrote_it(self) -> bool:
        weights = self.context.contents.weights
        is_its_class = weights.kind == "model" and weights.node.class_name.startswith("ultralytics.")
        return is_its_class and isinstance(self.record.settings.get("imgsz"), int)

    def describe(self, model: Model) -> None:
        module, settings = model.module, self.record.settings
        channels = next(each for each in module.parameters() if each.dim() == 4).shape[1]
        stride, names = int(max(getattr(module, "stride", [1]))), _class_names(getattr(module, "names", None))
        size = settings["imgsz"] + -settings["imgsz"] % stride  # Its training rounds the size up.
        shape, scaling = (1, channels, size, size), Normalization((0.0,), (1.0,))
        model.config = InputConfig(shape, scaling, class_names=names, is_saved=True)
        values = {
            "task": settings.get("task"),
            "stride": stride,
            "batch": 1,
            "channels": channels,
            "imgsz": [size, size],
            "names": dict(enumerate(names)),
            "end2end": getattr(module, "end2end", False),
            "kpt_shape": getattr(module, "kpt_shape", None),
        }
        model.metadata = {name: str(value) for name, value in values.items() if value is not None}

        def prepare_for_onnx() -> None:
            """Its checkpoints are float16. In export mode its heads leave out what only training needs."""
            for layer in module.float().modules():
                if hasattr(type(layer), "export"):
                    layer.export, layer.format = True, "onnx"
                if hasattr(type(layer), "dynamic"):  # Otherwise the grid of one size would become a constant.
                    layer.dynamic = True

        model.prepare_for_onnx = prepare_for_onnx


_LIBRARIES = (Timm, Transformers, SegmentationModels, Ultralytics, Library)


def library_of(context: LoadContext) -> Library:
    """Find the library that wrote a file."""
    return next(library for cls in _LIBRARIES if (library := cls(context)).wrote_it())


def _class_names(names: object) -> Sequence[str]:
    """Read a list, or a dict by index. transformers' stand-ins, such as `LABEL_0`, are no names."""
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index))) for index in range(len(names))]
    is_usable = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if isinstance(names, list) and is_usable and names[:1] != ["LABEL_0"] else ()


def _for_channels(prepare: Callable[[Any, bool], Any], channels: int) -> Callable[[Any, bool], Any] | None:
    mode = {1: "L", 3: "RGB"}.get(channels)
    return (lambda image, resize: prepare(image.convert(mode), resize)) if mode else None


def _measure(processor: Callable[[Any, bool], Any]) -> tuple[tuple[int, ...] | None, Normalization | None]:
    """Find the shape that a processor gives every image, and its scaling, as far as it has those."""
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
def _offline(failure: str) -> Iterator[None]:
    """Run a library's code with the hub out of its reach. `failure` begins the message if it raises."""
    constants = require("huggingface_hub", "a Hugging Face folder").constants
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        with quiet():
            yield
    except SbnconvError:
        raise
    except Exception as error:
        raise SbnconvError(f"{failure} ({describe(error)}).") from error
    finally:
        constants.HF_HUB_OFFLINE = before

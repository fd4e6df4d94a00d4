"""Recalibrates a model in memory."""

import torch

from sbnconv._data import DataOptions
from sbnconv._errors import SbnconvError
from sbnconv._layers import LayerPatterns, class_name, find_layers, unwrap
from sbnconv._recalibrate.job import check_range, new_statistics
from sbnconv._recalibrate.ranks import meet
from sbnconv._report import FileReport, Report
from sbnconv._run import open_model_data, set_statistics


def recalibrate_live(
    model: torch.nn.Module, data: DataOptions, patterns: LayerPatterns, limit: int | None, *, local: bool
) -> Report:
    for _, module in model.named_modules():
        if any(".fsdp." in cls.__module__ for cls in type(module).__mro__):
            raise SbnconvError(
                f"the model is sharded ({class_name(module)}), so its ranks cannot run different batches. "
                "Recalibrate it before sharding, or a saved full state_dict with `sbnconv recalibrate`."
            )
    report = Report(command="recalibrate", input=FileReport(None, "module"))
    inner = unwrap(model)
    layers = find_layers({"": model})
    statistics = new_statistics(
        inner, layers, patterns, lambda: open_model_data(inner, data, limit=limit), meet(local=local), report
    )
    for layer, values in statistics.items():
        check_range(layer, values, str(layer.tensors["running_var"].dtype).removeprefix("torch."))
    for layer, values in statistics.items():
        set_statistics(layer, *values)
    return report

"""Runs a live model and leaves no trace. Importing this imports torch."""

from sbnconv._run.arguments import Arguments, parameter_names
from sbnconv._run.batches import input_float_dtype, leading_weight, run_batch
from sbnconv._run.data import first_layer_misfit, open_model_data
from sbnconv._run.examples import example_tensors
from sbnconv._run.guess import guessed_inputs
from sbnconv._run.runner import OutputsChanged, TorchRunner, without_fused_attention
from sbnconv._run.shadows import unshadowed
from sbnconv._run.state import held_in_eval, preserved_state, tensors_of
from sbnconv._run.statistics import (
    LayerInput,
    StopForward,
    layers_with_statistics,
    measure_layers,
    moments_of,
    set_statistics,
    statistics_of,
    watching,
)
from sbnconv._runtime.user_traceback import SourceLine, explain, is_data_dependence, users_line

__all__ = [
    "Arguments",
    "LayerInput",
    "OutputsChanged",
    "SourceLine",
    "StopForward",
    "TorchRunner",
    "example_tensors",
    "explain",
    "first_layer_misfit",
    "guessed_inputs",
    "held_in_eval",
    "input_float_dtype",
    "is_data_dependence",
    "layers_with_statistics",
    "leading_weight",
    "measure_layers",
    "moments_of",
    "open_model_data",
    "parameter_names",
    "preserved_state",
    "run_batch",
    "set_statistics",
    "statistics_of",
    "tensors_of",
    "unshadowed",
    "users_line",
    "watching",
    "without_fused_attention",
]

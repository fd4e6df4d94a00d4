"""Runs a live model and leaves no trace. Importing this imports torch."""

from sbnconv._run.arguments import Arguments, parameter_names
from sbnconv._run.examples import example_tensors
from sbnconv._run.guess import guessed_inputs
from sbnconv._run.runner import TorchRunner, without_fused_attention
from sbnconv._run.state import preserved_state, tensors_of
from sbnconv._run.user_traceback import explain

__all__ = [
    "Arguments",
    "TorchRunner",
    "example_tensors",
    "explain",
    "guessed_inputs",
    "parameter_names",
    "preserved_state",
    "tensors_of",
    "without_fused_attention",
]

"""Estimates running statistics from real samples, and measures what they do to the model. Imports torch."""

from sbnconv._statistics.effect import Comparison
from sbnconv._statistics.estimate import Workload, estimate
from sbnconv._statistics.trials import Metric, Trials, batch_dependence, load_metric, run_metric

__all__ = [
    "Comparison",
    "Metric",
    "Trials",
    "Workload",
    "batch_dependence",
    "estimate",
    "load_metric",
    "run_metric",
]

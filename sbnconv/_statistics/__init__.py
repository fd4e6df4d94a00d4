"""Estimates running statistics from real samples, and measures what they do to the model. Imports torch."""

from sbnconv._statistics.effect import Comparison, Pair
from sbnconv._statistics.estimate import Estimate, Workload, estimate
from sbnconv._statistics.ranks import Ranks, all_ranks
from sbnconv._statistics.trials import Metric, Statistics, Trials, batch_dependence, load_metric, run_metric

__all__ = [
    "Comparison",
    "Estimate",
    "Metric",
    "Pair",
    "Ranks",
    "Statistics",
    "Trials",
    "Workload",
    "all_ranks",
    "batch_dependence",
    "estimate",
    "load_metric",
    "run_metric",
]

"""Conversion: one planner, applied to a live model or to a file. Importing this does not import torch."""

from sbnconv._convert.file import rewrite_file
from sbnconv._convert.live import convert
from sbnconv._convert.options import ConvertOptions
from sbnconv._convert.plan import check_goal
from sbnconv._report import Report

__all__ = ["ConvertOptions", "convert", "convert_file"]


def convert_file(options: ConvertOptions) -> Report:
    """The job behind `sbnconv convert`."""
    check_goal(options.goal)
    if options.load.builds_model(options.path):
        from sbnconv._convert.built import build_and_convert

        return build_and_convert(options)
    return rewrite_file(options)

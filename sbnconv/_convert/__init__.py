"""Conversion: one planner, applied to a live model or to a file. Importing this does not import torch."""

from sbnconv._convert.file import rewrite_file
from sbnconv._convert.live import convert
from sbnconv._convert.plan import check_goal
from sbnconv._convert.request import Request
from sbnconv._convert.selection import Selection
from sbnconv._report import Report

__all__ = ["Request", "Selection", "convert", "convert_file"]


def convert_file(request: Request) -> Report:
    check_goal(request.goal)
    if request.load.builds_model(request.path):
        from sbnconv._convert.built import build_and_convert

        return build_and_convert(request)
    return rewrite_file(request)

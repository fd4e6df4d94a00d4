"""Conversion: one planner, applied to a live model or to a file. Importing this does not import torch."""

from sbnconv._convert.file import rewrite_file
from sbnconv._convert.live import convert, convert_reversibly
from sbnconv._convert.options import ConvertOptions
from sbnconv._layers import check_goal
from sbnconv._load_options import LoadOptions
from sbnconv._report import Report
from sbnconv._source import Source

__all__ = ["ConvertOptions", "convert", "convert_file", "convert_reversibly"]


def convert_file(source: Source, options: ConvertOptions) -> Report:
    """The job behind `sbnconv convert`."""
    check_goal(options.goal, freezes=bool(options.patterns.freeze))
    # A folder's config would build a model, which is more than `--to same` was asked to do.
    only_edits = options.goal.to == "same" and source.model is None and not options.patterns.freeze
    if LoadOptions(source.model, source.model_args).builds_model(source.target) and not only_edits:
        from sbnconv._convert.built import build_and_convert

        return build_and_convert(source, options)
    return rewrite_file(source, options)

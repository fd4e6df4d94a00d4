"""Conversion: one planner, applied to a live model or to a file. Importing this does not import torch."""

from sbnconv._caller import is_interactive
from sbnconv._convert.file import rewrite_file
from sbnconv._convert.live import convert, convert_reversibly
from sbnconv._convert.options import ConvertOptions
from sbnconv._errors import SbnconvError
from sbnconv._layers import Contents, check_goal
from sbnconv._report import Report
from sbnconv._source import Source

__all__ = ["ConvertOptions", "convert", "convert_file", "convert_reversibly"]


def convert_file(source: Source, options: ConvertOptions) -> Report:
    """The job behind `sbnconv convert`."""
    check_goal(options.goal, freezes=bool(options.patterns.freeze))
    contents = Contents(source.target, source.key)
    # `--to same` alone asks for no model, even where a folder's config could build one.
    changes_layers = options.goal.to != "same" or options.patterns.freeze
    if source.model is not None or (changes_layers and (contents.path / "config.json").is_file()):
        from sbnconv._convert.weights import build_and_convert

        return build_and_convert(contents, source, options)
    if source.model_args:
        raise SbnconvError("--model-arg has no model to go to. Pass --model too.")
    # These two have work to do on weights as they are.
    edits_weights = options.strip_prefix or options.device
    if is_interactive() and changes_layers and not edits_weights and _could_build(contents):
        from sbnconv._convert.weights import ask_and_convert

        return ask_and_convert(contents, source, options)
    return rewrite_file(contents, source, options)


def _could_build(contents: Contents) -> bool:
    obstacle = contents.checkpoint.format.program or contents.is_from_another_framework or contents.fragment
    return contents.has_only_weights and not obstacle

"""Conversion: one planner, applied to a live model or to a file. Importing this does not import torch."""

from sbnconv._convert.file import ConvertOptions, convert_file
from sbnconv._convert.live import convert, convert_reversibly

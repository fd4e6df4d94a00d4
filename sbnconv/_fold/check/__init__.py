"""Checks each fold where it is made, by running the few nodes that it touches before and after it."""

from sbnconv._fold.check.compare import FoldCheck

__all__ = ["FoldCheck"]

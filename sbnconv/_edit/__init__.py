"""Edits an opened checkpoint, and writes it back. Never imports torch."""

from sbnconv._edit.destination import Destination
from sbnconv._edit.editor import Editor

__all__ = ["Destination", "Editor"]

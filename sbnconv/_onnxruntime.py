"""Imports onnxruntime with its telemetry off, unless the user's own ORT_DISABLE_TELEMETRY says otherwise.

Importing sbnconv sets that variable. It comes too late if the caller imported onnxruntime first, and
Windows' tracing ignores it, so the events are also turned off here, before any model is opened.
"""

import os

import onnxruntime

__all__ = ["onnxruntime"]

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    onnxruntime.disable_telemetry_events()

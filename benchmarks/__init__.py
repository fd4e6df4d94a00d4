"""The measurements behind docs/benchmarks.md. Run each as `python -m benchmarks.NAME`."""

import sbnconv  # noqa: F401  It turns telemetry off before a benchmark or a peer imports onnxruntime.

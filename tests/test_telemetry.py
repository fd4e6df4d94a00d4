"""onnxruntime's telemetry stays off. A stand-in records what the real library would have been told."""

import os
import subprocess
import sys

import pytest

STAND_IN = """
import os
print("imported with", os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events():
    print("events off")
"""
USE = "import sbnconv._onnxruntime"


@pytest.mark.parametrize(
    ("script", "users_own", "told"),
    [
        (USE, None, ["imported with 1", "events off"]),
        ("import sbnconv, onnxruntime", None, ["imported with 1"]),
        (f"import onnxruntime; {USE}", None, ["imported with None", "events off"]),
        (USE, "0", ["imported with 0"]),
        ("import benchmarks, onnxruntime", None, ["imported with 1"]),
    ],
)
def test_telemetry_is_off_unless_the_user_chose(tmp_path, pytestconfig, script, users_own, told):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(pytestconfig.rootpath)])
    if users_own is not None:
        env["ORT_DISABLE_TELEMETRY"] = users_own
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == told

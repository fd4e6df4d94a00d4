"""A crash in native code, or a process that will not stop, still ends cleanly."""

import json
import os
import signal
import subprocess
import sys
import time

import onnx
import pytest

from tests.export.test_onnx_input import small

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

# The command, with something else happening when onnxruntime opens the unfinished output.
COMMAND = """
import ctypes, multiprocessing, os, resource, signal, sys, tempfile, time
import onnxruntime
from sbnconv._cli import main

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGINT, signal.default_int_handler)
honest = onnxruntime.InferenceSession

def session(model, *arguments, **options):
    if isinstance(model, str) and ".sbnconv-" in model:
        tempfile.mkdtemp(prefix="of-a-library")
        print("reached", file=sys.stderr, flush=True)
        {}
    return honest(model, *arguments, **options)

onnxruntime.InferenceSession = session
main()
"""


def start(folder, mishap):
    (folder / "temp").mkdir()
    onnx.save(small(), folder / "temp/blob")
    (folder / "m.onnx").symlink_to("temp/blob")  # as in Hugging Face's cache
    process = subprocess.Popen(
        [sys.executable, "-c", COMMAND.format(mishap), "export", "--onnx", str(folder / "m.onnx"), "--json"],
        env={**os.environ, "TMPDIR": str(folder / "temp")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert process.stderr.readline() == "reached\n"
    return process


def left_in(folder):
    return sorted(path.name for path in [*folder.iterdir(), *folder.glob("temp/[.o]*")])


@pytest.mark.parametrize(
    ("mishap", "message"),
    [("ctypes.string_at(0)", "crashed (SIGSEGV)"), ("os.kill(os.getpid(), signal.SIGKILL)", "memory")],
)
def test_a_crash_gives_a_message(tmp_path, mishap, message):
    process = start(tmp_path, mishap)
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 2
    assert message in json.loads(stdout)["error"]
    assert message in stderr
    assert left_in(tmp_path) == ["m.onnx", "temp"]


def test_a_process_that_cannot_answer_a_signal_is_ended(tmp_path):
    process = start(tmp_path, "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(90)")
    process.terminate()
    process.communicate(timeout=60)
    assert (process.returncode, left_in(tmp_path)) == (128 + signal.SIGTERM, ["m.onnx", "temp"])


def test_a_second_ctrl_c_does_not_leave_it_running(tmp_path):
    process = start(tmp_path, "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(90)")
    for _ in range(2):
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert (process.returncode, left_in(tmp_path)) == (128 + signal.SIGINT, ["m.onnx", "temp"])


def test_the_user_s_code_may_choose_how_processes_start(tmp_path):
    process = start(tmp_path, "multiprocessing.get_start_method(True) and sys.exit(9)")
    process.communicate(timeout=60)
    assert (process.returncode, left_in(tmp_path)) == (0, ["m.folded.onnx", "m.onnx", "temp"])


def test_the_work_stops_when_the_command_is_killed(tmp_path):
    process = start(tmp_path, "time.sleep(90)")
    process.kill()
    process.communicate(timeout=60)  # The pipes close when the child is gone too.
    assert [path.name for path in tmp_path.iterdir() if path.name != "temp"] == ["m.onnx"]

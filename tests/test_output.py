"""After any failure no partial file is left, and an older one is intact."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sbnconv import SbnconvError
from sbnconv._output import atomic_output, default_output
from sbnconv.nn import SyncBatchNorm2d
from tests.helpers import SAMPLES, cli, cli_error, cli_process, load

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits, signals or modes")


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "out.pt"
    path.write_text("old")
    return path


def assert_untouched(old):
    assert list(old.parent.iterdir()) == [old]
    assert old.read_text() == "old"


@pytest.mark.parametrize(
    ("source", "tag", "suffix", "expected"),
    [
        ("a/model.pt", ".sync", None, "a/model.sync.pt"),
        ("model.pth.tar", ".plain", None, "model.plain.pth.tar"),
        ("model.pt.gz", ".sync", None, "model.sync.pt"),
        ("model", ".sync", None, "model.sync"),
        ("model.v1.5.pt", "", ".onnx", "model.v1.5.onnx"),
    ],
)
def test_default_names(source, tag, suffix, expected):
    assert default_output(Path(source), tag, suffix) == Path(expected)


def test_an_existing_file_needs_force(old):
    assert "--force" in cli_error("convert", SAMPLES / "shapes.pt", "-o", old)
    assert "is a folder" in cli_error("convert", SAMPLES / "shapes.pt", "-o", old.parent, "--force")
    assert "does not exist" in cli_error("convert", SAMPLES / "shapes.pt", "-o", old.parent / "no" / "x.pt")
    assert_untouched(old)


@posix_only
def test_converting_in_place_through_a_link_keeps_the_link_and_the_mode(tmp_path):
    path, link = shutil.copy(SAMPLES / "shapes.pt", tmp_path / "model.pt"), tmp_path / "latest.pt"
    path.chmod(0o640)
    link.symlink_to(path)
    assert cli("convert", link, "-o", link, "--force").exit_code == 0
    assert type(load(path).stem.bn) is SyncBatchNorm2d
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


@posix_only
@pytest.mark.parametrize("extra", [(), ("--model", f"{SAMPLES / 'shapes.py'}:build")], ids=["file", "model"])
def test_a_full_disk(old, extra):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    arguments = ("convert", SAMPLES / "shapes.pt", "-o", old, "--force", *extra)
    result = cli_process(*arguments, python_args=["-B"], preexec_fn=limit)
    assert result.returncode == 2
    assert f"cannot write {old}: File too large" in result.stderr
    assert "Traceback" not in result.stderr
    assert_untouched(old)


@posix_only
def test_a_read_only_folder():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(SbnconvError, match="Permission denied"), atomic_output(Path(folder) / "x"):
                pass
        finally:
            os.seteuid(user)
        assert not any(Path(folder).iterdir())


INTERRUPTED = """
import os, signal, sys
from sbnconv._checkpoint.formats import torch_zip
from sbnconv._cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)
aligned, number = torch_zip._aligned_member, int(sys.argv.pop(1))

def part_way_through(name, size, position):
    if position > 30_000:
        os.kill(os.getpid(), number)
    return aligned(name, size, position)

torch_zip._aligned_member = part_way_through
main()
"""


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption(old, number):
    arguments = [str(int(number)), "convert", SAMPLES / "shapes.pt", "-o", old, "--force"]
    result = subprocess.run([sys.executable, "-c", INTERRUPTED, *arguments], capture_output=True, check=False)
    assert result.returncode == 128 + number
    assert b"Traceback" not in result.stderr
    assert_untouched(old)

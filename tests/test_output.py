"""After any failure no partial file is left, and an older one is intact."""

import errno
import gzip
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sbnconv import SbnconvError
from sbnconv._output import atomic_output, default_output, temporary_folder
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


@pytest.mark.slow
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
signal.signal(signal.SIGHUP, getattr(signal, os.environ.get("HANG_UP", "SIG_DFL")))
aligned, number = torch_zip._aligned_member, int(sys.argv.pop(1))

def part_way_through(name, size, position):
    if position > 30_000:
        os.kill(os.getpid(), number)
    return aligned(name, size, position)

torch_zip._aligned_member = part_way_through
main()
"""


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interruption(old, name):
    number = getattr(signal, name)
    arguments = [str(int(number)), "convert", SAMPLES / "shapes.pt", "-o", old, "--force"]
    result = subprocess.run([sys.executable, "-c", INTERRUPTED, *arguments], capture_output=True, check=False)
    assert result.returncode == 128 + number
    assert b"Traceback" not in result.stderr
    assert_untouched(old)


@posix_only
def test_nohup_is_respected(old):
    arguments = [str(int(signal.SIGHUP)), "convert", SAMPLES / "shapes.pt", "-o", old, "--force"]
    environment = os.environ | {"HANG_UP": "SIG_IGN"}
    subprocess.run([sys.executable, "-c", INTERRUPTED, *arguments], env=environment, check=True)
    assert type(load(old).stem.bn) is SyncBatchNorm2d


def refuse(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_of_two_runs_that_write_one_output_the_later_fails(tmp_path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse(errno.EPERM))
    path = tmp_path / "out.onnx"

    def overtaken():
        with atomic_output(path, force=False) as slow:
            slow.write_text("slow")
            slow.with_suffix(".data").write_text("weights")
            with atomic_output(path, force=False) as quick:
                quick.write_text("old")

    with pytest.raises(SbnconvError, match="written by another run"):
        overtaken()
    assert_untouched(path)


def test_convert_keeps_a_file_that_appears_while_it_works(tmp_path, monkeypatch):
    from sbnconv._checkpoint.formats import torch_zip

    path, write = tmp_path / "out.pt", torch_zip.write
    monkeypatch.setattr(torch_zip, "write", lambda *args: (write(*args), path.write_text("old")))
    assert "--force" in cli_error("convert", SAMPLES / "shapes.pt", "-o", path)
    assert_untouched(path)


def test_advice_follows_the_cause(tmp_path):
    with pytest.raises(SbnconvError, match=r"Nothing was changed\.$"), atomic_output(tmp_path / "x"):
        refuse(errno.EIO)()
    with pytest.raises(SbnconvError, match="Make room"), atomic_output(tmp_path / "x"):
        refuse(errno.ENOSPC)()
    with pytest.raises(SbnconvError, match="TMPDIR"), atomic_output(tmp_path / "x"), temporary_folder():
        refuse(errno.ENOSPC)()


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 20_000])
def test_a_full_temporary_folder(tmp_path, room):
    import resource

    path = tmp_path / "in.pt.gz"
    path.write_bytes(gzip.compress((SAMPLES / "shapes.pt").read_bytes()))
    result = cli_process(
        "audit",
        path,
        python_args=["-B"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "temporary folder" in result.stderr
    assert "TMPDIR" in result.stderr

"""After any failure no partial file is left, and an older one is intact."""

import errno
import gzip
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from sbnconv import SbnconvError
from sbnconv._output import Destination, default_output
from sbnconv._scratch import Scratch, temporary_folder
from sbnconv._source import Source
from sbnconv.nn import SyncBatchNorm2d
from tests.checkpoint.files import saved_as, small_model
from tests.helpers import SAMPLES, cli, cli_error, cli_json, cli_process, load, save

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
            with (
                pytest.raises(SbnconvError, match="Permission denied"),
                Destination(Path(folder) / "x").writing(),
            ):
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


@pytest.mark.slow
@posix_only
def test_a_signal_is_not_taken_for_a_failure_of_the_user_s_code(tmp_path):
    (tmp_path / "net.py").write_text("import signal\ndef build():\n    signal.raise_signal(signal.SIGTERM)")
    result = cli_process("convert", SAMPLES / "shapes_ddp.pt", "--model", "net.py:build", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, "")


@posix_only
def test_nohup_is_respected(old):
    arguments = [str(int(signal.SIGHUP)), "convert", SAMPLES / "shapes.pt", "-o", old, "--force"]
    environment = os.environ | {"HANG_UP": "SIG_IGN"}
    subprocess.run([sys.executable, "-c", INTERRUPTED, *arguments], env=environment, check=True)
    assert type(load(old).stem.bn) is SyncBatchNorm2d


@posix_only
def test_a_later_run_clears_what_a_killed_one_left_and_not_what_a_running_one_writes(old):
    command = [sys.executable, "-c", INTERRUPTED]
    arguments = ["convert", SAMPLES / "shapes.pt", "-o", old, "--force"]
    running = subprocess.Popen([*command, str(int(signal.SIGSTOP)), *arguments], stdout=subprocess.DEVNULL)
    try:
        os.waitpid(running.pid, os.WUNTRACED)
        (unfinished,) = old.parent.glob(".*")
        subprocess.run([*command, str(int(signal.SIGKILL)), *arguments], check=False)
        assert len(list(old.parent.glob(".*"))) == 2
        cli_json(*arguments)
        assert list(old.parent.glob(".*")) == [unfinished]
    finally:
        running.kill()
        running.wait()
    cli_json(*arguments)
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("name", ["sharded", "torch-distributed", "by-rank"])
def test_force_replaces_no_file_of_a_checkpoint(tmp_path, name):
    folder, link = saved_as(name, tmp_path), tmp_path / "link.pt"
    for file in folder.iterdir():
        link.unlink(missing_ok=True)
        link.symlink_to(file)
        for given in (folder, *folder.glob("*.json"), *folder.glob("*.metadata")):
            for output in (file, link):
                with pytest.raises(SbnconvError, match="replace an input"):
                    Destination(output, Source(given), force=True)
    (folder / "model.onnx").write_text("an earlier result")
    with Destination(folder / "model.onnx", Source(folder), force=True).writing() as scratch:
        scratch.write_text("new")
    assert (folder / "model.onnx").read_text() == "new"


@pytest.mark.parametrize("output", ["x.pt", "net.py", "helper.py", "config.json", "elsewhere/0.png", "w.pt"])
def test_force_replaces_no_data_code_or_config(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    for folder in ("images", "elsewhere"):
        Path(folder).mkdir()
    Path("images/cats").symlink_to("../elsewhere")
    Path("elsewhere/again").symlink_to("../images")
    Path(output).write_text("precious")
    source = Source(Path("w.pt"), "net.py:Net", data="x.pt" if output == "x.pt" else "images")
    with pytest.raises(SbnconvError, match="replace an input"):
        Destination(Path(output), source, force=True)


def test_only_a_whole_new_version_may_replace_the_input(tmp_path):
    path = shutil.copy(SAMPLES / "shapes_ddp.pt", tmp_path / "weights.pt")
    model = ("--model", f"{SAMPLES / 'shapes.py'}:build")
    for command in (["convert"], ["export", "--onnx"]):
        cli_error(*command, path, *model, "-o", path, "--force")
    assert path.read_bytes() == (SAMPLES / "shapes_ddp.pt").read_bytes()


@posix_only
@pytest.mark.parametrize(
    ("given", "replaced", "expected"),
    [
        (0o600, None, 0o600),
        (0o640, None, 0o640),
        (0o444, None, 0o644),
        (0o600, 0o666, 0o600),
        (0o644, 0o600, 0o600),
    ],
    ids=lambda mode: mode and oct(mode),
)
def test_an_output_is_no_more_readable_than_its_input(tmp_path, request, given, replaced, expected):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    path = save(small_model(), tmp_path / "in.pt")
    path.chmod(given)
    for command, output in ((["convert", "--force", "-o"], "out.pt"), (["audit", "--html"], "out.html")):
        if replaced:
            (tmp_path / output).touch()
            (tmp_path / output).chmod(replaced)
        cli_json(*command, tmp_path / output, path)
        assert (tmp_path / output).stat().st_mode & 0o777 == expected


@posix_only
@pytest.mark.parametrize("private", ["", "model-00002-of-00002.safetensors"])
def test_a_private_folder_or_shard_makes_every_written_file_private(tmp_path, private):
    folder = saved_as("sharded", tmp_path)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o700 if path == folder / private else 0o755)
    with Destination(tmp_path / "out.onnx", Source(folder)).writing() as scratch:
        scratch.touch()
        scratch.with_name("out.onnx.data").touch()
    assert [path.stat().st_mode & 0o077 for path in tmp_path.glob("out.*")] == [0, 0]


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
        with Destination(path).writing() as slow:
            slow.write_text("slow")
            slow.with_suffix(".data").write_text("weights")
            with Destination(path).writing() as quick:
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


@posix_only
def test_on_a_drive_without_locks_nothing_unfinished_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", refuse(errno.ENOLCK))
    monkeypatch.setattr(os, "kill", refuse(errno.ESRCH))  # as for a run on another host
    with Destination(tmp_path / "slow").writing() as slow:
        slow.write_text("slow")
        with Destination(tmp_path / "quick").writing() as quick:
            quick.touch()
    assert (tmp_path / "slow").read_text() == "slow"


@posix_only
@pytest.mark.parametrize(("hours", "is_cleared"), [(23, False), (25, True)])
def test_without_locks_what_lay_untouched_for_a_day_is_cleared(tmp_path, monkeypatch, hours, is_cleared):
    monkeypatch.setattr("fcntl.flock", refuse(errno.ENOLCK))
    with closing(Scratch(tmp_path)) as left:
        (left.path / "model.pt").touch()
        for path in tmp_path.rglob("*"):
            age = hours if path.name == "model.pt" else 100
            os.utime(path, (time.time() - age * 3600,) * 2)
        with Destination(tmp_path / "later").writing() as later:
            later.touch()
        assert left.path.exists() != is_cleared


def test_advice_follows_the_cause(tmp_path):
    with pytest.raises(SbnconvError, match=r"Nothing was changed\.$"), Destination(tmp_path / "x").writing():
        refuse(errno.EIO)()
    with pytest.raises(SbnconvError, match="Make room"), Destination(tmp_path / "x").writing():
        refuse(errno.ENOSPC)()
    with (
        pytest.raises(SbnconvError, match="TMPDIR"),
        Destination(tmp_path / "x").writing(),
        temporary_folder(),
    ):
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

"""What holds for every command."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from torch import nn

import sbnconv
from tests.helpers import ROOT, SAMPLES, cli, cli_error, cli_json, cli_process, save

COMMANDS = ["audit", "convert", "export", "rules"]


def imported(*args):
    result = cli_process(*args, python_args=["-X", "importtime"])
    assert result.returncode == 0, result.stderr
    return result.stdout, set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_has_examples_and_imports_nothing_heavy(command):
    text, packages = imported(*filter(None, [command, "--help"]))
    assert "Examples:" in text
    assert not re.search(r"<(bool|str|int|float|path|list)", text, re.IGNORECASE)
    assert "typer" in packages
    assert not packages & {"torch", "onnx", "onnxruntime"}


def test_convert_imports_neither_torch_nor_numpy(tmp_path):
    _, packages = imported("convert", SAMPLES / "shapes_old.pth", "-o", tmp_path / "out.pt")
    assert not packages & {"torch", "numpy"}


@pytest.mark.slow
def test_audit_imports_only_what_it_needs():
    _, packages = imported("audit", SAMPLES / "shapes.pt", "--key", "", "--ignore", "needs-trust")
    assert not packages & {"torch", "onnx", "pydantic", "jinja2"}


def test_a_value_of_the_wrong_type_is_still_refused():
    assert "--opset" in cli_error("export", "--onnx", SAMPLES / "shapes.pt", "--opset", "new")


def test_the_home_folder_may_be_written_as_a_tilde(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "shapes.pt", tmp_path / "~draft.pt")
    assert cli_json("convert", "~draft.pt", "--output=~/out.pt")["output"]["path"] == str(tmp_path / "out.pt")
    assert cli_json("audit", "~/out.pt")["input"]["path"] == str(tmp_path / "out.pt")


def in_a_shell(arguments):
    command = f'"$0" -m sbnconv {arguments}'
    return subprocess.run(
        ["sh", "-c", command, sys.executable], cwd=ROOT, capture_output=True, text=True, check=False
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.slow
class TestUnusableStreams:
    FAULTY = "audit sample_models/shapes_faulty.pt"

    @pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
    @pytest.mark.parametrize("arguments", [FAULTY, f"{FAULTY} --json", "--help", "--version"])
    def test_standard_output(self, arguments, redirection):
        result = in_a_shell(f"{arguments} {redirection}")
        assert result.returncode == 2
        assert re.fullmatch(r"sbnconv: cannot write to standard output: .*\n", result.stderr)

    @pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
    def test_standard_error(self, redirection):
        result = in_a_shell(f"audit absent.pt --json {redirection}")
        assert (result.returncode, json.loads(result.stdout)["ok"]) == (2, False)

    def test_streams_that_are_not_needed(self):
        assert in_a_shell("audit sample_models/shapes.pt <&- 2>&-").returncode == 0

    def test_a_reader_that_has_gone(self):
        reader, writer = os.pipe()
        os.close(reader)
        command = [sys.executable, "-m", "sbnconv", "rules"]
        result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
        os.close(writer)
        assert (result.returncode, result.stderr) == (2, b"")


def test_running_out_of_memory_is_not_a_bug(monkeypatch):
    monkeypatch.setattr("sbnconv._convert.convert_file", lambda *_: bytes(1 << 62))
    assert cli_error("convert", SAMPLES / "shapes.pt").endswith("there is not enough memory.\n")


def test_the_notes_of_an_error_keep_their_lines(monkeypatch):
    def refuse(*_):
        error = sbnconv.SbnconvError("no.")
        error.add_note("def build():\n    ...\x07")
        raise error

    monkeypatch.setattr("sbnconv._convert.convert_file", refuse)
    assert cli_error("convert", "in.pt") == "sbnconv: in.pt: no.\n\ndef build():\n    ...\\x07\n"
    assert cli_json("convert", "in.pt", status=2)["notes"] == ["def build():\n    ...\x07"]


@pytest.mark.slow
def test_the_library_imports_no_torch():
    code = "import sys, sbnconv; from sbnconv import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_version():
    assert cli("--version").stdout == f"sbnconv {sbnconv.__version__}\n"


def test_shell_completion():
    words = {"_SBNCONV_COMPLETE": "complete_bash", "COMP_WORDS": "sbnconv convert --st", "COMP_CWORD": "2"}
    assert cli_process(env=os.environ | words).stdout.split() == ["--strip-prefix"]


@pytest.mark.parametrize("command", ["audit", "convert", "export"])
@pytest.mark.parametrize("arguments", [["absent.pt"], [SAMPLES / "shapes.pt", "--no-such-flag"], []])
def test_json_is_printed_on_failure_too(command, arguments):
    report = cli_json(command, *arguments, status=2)
    assert (report["schema"], report["command"], report["ok"], report["output"]) == (1, command, False, None)
    assert report["error"]


@pytest.mark.slow
def test_a_model_that_prints_does_not_spoil_the_json(tmp_path):
    shutil.copy(SAMPLES / "shapes.py", tmp_path / "noisy_shapes.py")
    with (tmp_path / "noisy_shapes.py").open("a") as file:
        file.write("print('building!')")
    spec = f"{tmp_path / 'noisy_shapes.py'}:build"
    result = cli(
        "convert", SAMPLES / "shapes_ddp.pt", "--model", spec, "--dry-run", "-o", tmp_path / "o", "--json"
    )
    assert json.loads(result.stdout)["ok"]
    assert "building!" in result.stderr


def test_names_from_a_file_stay_text(tmp_path):
    name = "[bold]\x1b]0;title\x07\n:smile:\udc80"
    path = save(nn.ModuleDict({name: nn.BatchNorm1d(2)}).state_dict(), tmp_path / "in.pt")
    spelled = r"[bold]\x1b]0;title\x07\n:smile:\udc80"
    assert spelled in cli("convert", path).stdout
    assert spelled in cli_error("convert", path, "--include", "other")
    assert cli_json("convert", path)["layers"][0]["name"] == name


@pytest.mark.slow
def test_output_survives_a_terminal_without_unicode(tmp_path):
    path = save(nn.ModuleDict({"层": nn.BatchNorm1d(2)}).state_dict(), tmp_path / "in.pt")
    for command in ("convert", "audit"):
        result = cli_process(
            command,
            path,
            *["--layers"] * (command == "audit"),
            env=os.environ | {"PYTHONIOENCODING": "ascii"},
        )
        assert (result.returncode, r"\u5c42" in result.stdout) == (0, True), result.stderr


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_is_shown_on_a_terminal_only(tmp_path):
    import pty

    arguments = ["convert", str(SAMPLES / "shapes.pt"), "-o", str(tmp_path / "out.pt"), "--force"]
    assert cli_process(*arguments).stderr == ""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "sbnconv", *arguments]
    subprocess.run(
        command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True
    )
    os.set_blocking(screen, False)
    shown = os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    assert b"Writing" in shown

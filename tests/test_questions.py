"""How a question reaches a script, a terminal and a Python caller."""

import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import sbnconv
from sbnconv._cli import questions
from sbnconv._question import Question, Unknown, asking
from sbnconv._report import Note
from tests.helpers import cli, cli_error, cli_json, load

CALL = ["recalibrate", "it's.pt", "--data", "images"]
OUTPUT = Path("it's.recalibrated.pt")


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """A model that was trained on the folder's images, at their own size and from 0 to 1."""
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(256, size=(8, 9, 9, 3), dtype=np.uint8)
    Path("images").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"images/{number}.png")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=None))
    model(torch.tensor(pixels).movedim(-1, 1) / 255)
    torch.save(model.eval(), CALL[1])
    return model


def assert_recalibrated_like(model):
    torch.testing.assert_close(load(OUTPUT)[1].running_var, model[1].running_var, rtol=1e-4, atol=0)


def test_a_script_gets_the_command_to_run(trained):
    question = cli_json(*CALL, status=2)["question"]
    answers = ["--input", "1x3x9x9", "--normalize", "0..1"]
    assert question == {"options": answers[::2], "command": ["sbnconv", *CALL, "--json", *answers]}
    printed = shlex.split(cli_error(*CALL).splitlines()[-1])
    assert printed == ["sbnconv", *CALL, *answers]
    assert not OUTPUT.exists()
    assert cli(*printed[1:]).exit_code == 0
    assert_recalibrated_like(trained)


def test_python_is_told_of_parameters(trained):
    with pytest.raises(sbnconv.SbnconvError, match=r"inputs='1x3x9x9'.*normalize='0\.\.1'") as raised:
        sbnconv.recalibrate(trained, "images")
    assert "--" not in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).unknowns == raised.value.unknowns


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("typed", "status"), [(b"\n", 0), (b"n\n", 2)])
def test_at_a_terminal_one_enter_accepts(trained, typed, status):
    screen, terminal = os.openpty()
    os.write(screen, typed)
    environment = os.environ | {"TERM": "dumb"}
    streams = {"stdin": terminal, "stdout": subprocess.DEVNULL, "stderr": terminal}
    command = [sys.executable, "-m", "sbnconv", *CALL]
    assert subprocess.run(command, **streams, env=environment, timeout=120, check=False).returncode == status
    shown = os.read(screen, 65536).decode()
    os.close(screen)
    os.close(terminal)
    assert shlex.join(["sbnconv", *CALL, "--input", "1x3x9x9", "--normalize", "0..1"]) in shown
    assert OUTPUT.exists() == (status == 0)
    if status == 0:
        assert_recalibrated_like(trained)


def test_proposals_take_the_place_of_what_was_typed():
    typed = "sbnconv export --model=auto --model-arg a=1 --model-arg=seed=x --input Nx3xHxW -- -w.pt"
    unknowns = [Unknown("--model", "resnet18", ""), Unknown("--model-arg seed", None, "")]
    unknowns += [Unknown("--input", None, "x"), Unknown("--input", None, "mask")]
    expected = "--model-arg a=1 --model resnet18 --model-arg seed=SEED --input SHAPE --input SHAPE -- -w.pt"
    assert questions.call_with(typed.split(), unknowns) == ["sbnconv", "export", *expected.split()]


@pytest.mark.parametrize("error", [None, Question([Unknown("--input", None, "")]), sbnconv.SbnconvError()])
def test_everything_is_asked_at_once(error):
    def job():
        with asking([Unknown("--model", "resnet18", "")]):
            if error:
                raise error

    with pytest.raises(Question) as raised:
        job()
    options = [unknown.option for unknown in raised.value.unknowns]
    assert options == ["--model", "--input"][: 1 + isinstance(error, Question)]


def test_a_note_is_a_string_with_a_code():
    note = pickle.loads(pickle.dumps(Note("next", "Run:", ["sbnconv", "audit", "a b\n.pt"])))
    assert (note.code, note.splitlines()) == ("next", ["Run:", r"sbnconv audit 'a b\n.pt'"])

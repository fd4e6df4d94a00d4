"""The library logs, and leaves the process's logging alone."""

import logging
import re

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv._cli.running import logged_to_stderr
from sbnconv._log import quiet
from tests.helpers import SAMPLES, cli


class Chatty(nn.BatchNorm1d):
    def forward(self, x):
        logging.getLogger("torch.chatty").warning("from torch")
        logging.getLogger("application").warning("from the application")
        return super().forward(x)


def test_verbose_shows_each_step_and_its_time_on_standard_error():
    plain, verbose = (cli("audit", SAMPLES / "shapes.pt", "--json", *flag) for flag in ([], ["-v"]))
    assert (plain.stderr, plain.stdout) == ("", verbose.stdout)
    assert re.search(r"Checking values took \d+\.\d+ s", verbose.stderr)
    assert not logging.getLogger("sbnconv").handlers


def test_verbose_lets_a_library_speak(capsys):
    logger = logging.getLogger("sbnconv")
    for level, expected in ((logging.DEBUG, "said\n"), (logging.NOTSET, "")):
        logger.setLevel(level)
        with quiet():
            print("said")
        assert capsys.readouterr().out == expected


def test_names_from_a_file_stay_text_in_the_log(capsys):
    with logged_to_stderr():
        logging.getLogger("sbnconv._fold").debug("Folded %s", "\x1b[2J")
    assert capsys.readouterr().err.endswith("Folded \\x1b[2J\n")


@pytest.mark.slow
def test_an_export_silences_torch_but_not_the_application(tmp_path):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    loggers = [logging.getLogger(name) for name in ("torch.chatty", "application")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        sbnconv.export_onnx(Chatty(3), torch.randn(2, 3), tmp_path / "out.onnx")
        assert {record.getMessage() for record in records} == {"from the application"}
        loggers[0].warning("afterwards")
        assert records[-1].getMessage() == "afterwards"
    finally:
        for logger in loggers:
            logger.removeHandler(handler)

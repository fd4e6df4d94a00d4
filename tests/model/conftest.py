import argparse
import runpy
import socket
import sys
import textwrap

import pytest

from sbnconv._caller import from_command_line


@pytest.fixture(autouse=True)
def _as_a_command():
    with from_command_line():
        yield


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Writes a user's file in the working folder, and returns what it defines. Its import is undone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def write(*sources, name="net.py", run=True):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(["import torch\nfrom torch import nn\n", *map(textwrap.dedent, sources)]))
        return argparse.Namespace(**runpy.run_path(name)) if run else None

    yield write
    own = {path.stem for path in tmp_path.rglob("*")}
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in own:
            del sys.modules[name]


@pytest.fixture
def no_network(monkeypatch):
    """Call it once the files are fetched. It returns the list of attempts to reach a host."""

    def cut():
        attempts = []

        def refuse(*args, **_):
            attempts.append(args)
            raise OSError("no network in this test")

        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        monkeypatch.setattr(socket.socket, "connect", refuse)
        return attempts

    return cut

"""What tests of several parts share."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from typer.testing import CliRunner

from sbnconv._cli import app

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_models"


def cli(*args):
    """Run the command in this process, which is much quicker where it needs torch."""
    return CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)


def cli_json(*args, status=0):
    result = cli(*args, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def cli_error(*args):
    """The one message of a call that cannot be used."""
    result = cli(*args)
    assert result.exit_code == 2, result.output
    assert "Traceback" not in result.output
    assert result.stdout == ""
    return result.stderr


def cli_process(*args, python_args=(), **options):
    """Run the command as a user would, in a process of its own."""
    command = [sys.executable, *python_args, "-m", "sbnconv", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


def save(value, path, device="cpu", **options):
    """`torch.save`, with storages tagged as `device`: a name, or a function of the storage."""
    with mock.patch("torch.serialization.location_tag", device if callable(device) else lambda _: device):
        torch.save(value, path, **options)
    return path


def load(path, **options):
    return torch.load(path, weights_only=False, **options)

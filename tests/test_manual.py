"""The README's transcripts are real output, and every link in the manual leads somewhere."""

import re
import shlex
import shutil

import pytest
import torch
import torchvision

from tests.helpers import ROOT, SAMPLES, cli

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), SAMPLES / "README.md"])


def as_pattern(shown):
    """A line of dots stands for any lines. Rounding errors differ between machines."""
    lines = (r"(?:.*\n)*" if line == "..." else re.escape(line) + r"\n" for line in shown.splitlines())
    return re.sub(r"\d\\\.\de\\-\d\d", lambda _: r"\d\.\de-0[5-7]", "".join(lines))


@pytest.mark.slow
def test_the_readmes_transcripts_are_real(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    torch.save(torchvision.models.resnet18().state_dict(), "weights.pth")
    blocks = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    transcripts = re.findall(r"^\$ sbnconv (.*)\n((?:[^$].*\n)+)", blocks, re.MULTILINE)
    assert transcripts
    for call, shown in transcripts:
        output = cli(*shlex.split(call)).output
        assert re.fullmatch(as_pattern(shown), output), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

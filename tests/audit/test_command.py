import json
import math
import os
import re
import shutil
from html.parser import HTMLParser

import pytest
import torch

import sbnconv
from sbnconv._audit.rules.registry import RULES
from tests.audit import rule_reference
from tests.audit.support import found, paste
from tests.helpers import ROOT, SAMPLES, cli, cli_error, cli_json, cli_process, load, save

pytestmark = pytest.mark.slow

HEALTHY, WRAPPED, FAULTY = (SAMPLES / f"shapes{kind}.pt" for kind in ("", "_ddp", "_faulty"))
AWKWARD = "[red]x[/red]\x1b[2J\n<script>alert('&')</script>\u202e\ud800"
PLAIN_ENVIRONMENT = {k: v for k, v in os.environ.items() if not re.search("COLOR|COLUMNS|TTY_", k)}


def rule_names(report):
    return [finding["rule"] for finding in report["findings"]]


@pytest.fixture
def awkward(model, file):
    model.stem.bn.running_var[:2] = torch.tensor([-1, math.nan])
    state = {f"{AWKWARD}.{key}": value for key, value in model.state_dict().items()}
    return save({AWKWARD: state}, file, lambda storage: AWKWARD if storage.nbytes() == 8 else "cpu")


class TestChoices:
    def test_json_is_the_librarys_report(self):
        assert cli_json("audit", FAULTY, status=1) == sbnconv.audit(FAULTY).to_dict()

    def test_findings_come_worst_first(self, model, file):
        model.stem.bn.running_var[:3] = torch.tensor([-1, 0, 1e6])
        findings = cli_json("audit", save(model.state_dict(), file), status=1)["findings"]
        assert [finding["severity"] for finding in findings] == ["error", "warning", "info"]

    def test_strict_fails_on_warnings_but_not_on_info(self, model, file):
        model.stem.bn.reset_running_stats()
        assert cli_json("audit", save(model, file))["ok"]
        assert not cli_json("audit", file, "--strict", status=1)["ok"]
        assert cli_json("audit", file, "--strict", "--ignore", "default-statistics")["findings"]

    def test_select_and_ignore(self):
        chosen = ["--select", "mixed-devices,negative-variance", "--select", "saved-on-accelerator"]
        report = cli_json("audit", FAULTY, *chosen, "--ignore", "mixed-devices", status=1)
        assert rule_names(report) == ["negative-variance", "saved-on-accelerator"]

    @pytest.mark.parametrize(
        ("flags", "cause"),
        [
            (["--ignore", "mixed-device"], "Did you mean mixed-devices?"),
            (["--select", "train-mode", "--ignore", "train-mode"], "no rule to apply"),
            (["--select", "rank-drift"], "without --compare"),
            (["--select", "model-mismatch"], "without --model"),
            (["--model-arg", "depth=3"], "Pass --model"),
        ],
    )
    def test_a_call_that_would_check_nothing_is_refused(self, flags, cause):
        assert cli_error("audit", HEALTHY, FAULTY, *flags).count(cause) == 1
        assert cause in cli_json("audit", HEALTHY, *flags, status=2)["error"]

    def test_one_bad_file_does_not_stop_the_rest(self, file):
        file.write_bytes(HEALTHY.read_bytes()[:2000])
        result = cli("audit", FAULTY, file, HEALTHY, "--json")
        reports = [json.loads(line) for line in result.stdout.splitlines()]
        assert result.exit_code == 2
        assert [(r["ok"], bool(r["error"])) for r in reports] == [
            (False, False),
            (False, True),
            (True, False),
        ]
        assert "truncated" in result.stderr
        assert (
            "3 inputs: 1 passed, 1 failed, 1 could not be audited"
            in cli("audit", FAULTY, file, HEALTHY).stdout
        )


class TestFolders:
    @pytest.fixture
    def run(self, tmp_path):
        (tmp_path / "last" / "hub").mkdir(parents=True)
        shutil.copy(HEALTHY, tmp_path / "epoch2.pt")
        shutil.copy(FAULTY, tmp_path / "epoch10.pth.tar")
        (tmp_path / "last" / "cut.ckpt").write_bytes(HEALTHY.read_bytes()[:2000])
        shutil.copy(HEALTHY, tmp_path / "last" / "hub" / "pytorch_model.bin")
        shutil.copy(HEALTHY, tmp_path / "last" / "hub" / "optimizer.pt")
        for other in ("log.txt", "tokens.bin", "._epoch2.pt"):
            (tmp_path / other).write_text("no checkpoint")
        return tmp_path

    def test_each_checkpoint_is_audited_in_natural_order(self, run):
        result = cli("audit", run, "--json")
        paths = [json.loads(line)["input"]["path"] for line in result.stdout.splitlines()]
        assert paths == [
            str(run / name) for name in ("epoch2.pt", "epoch10.pth.tar", "last/cut.ckpt", "last/hub")
        ]
        assert result.exit_code == 2

    def test_it_ends_with_a_table(self, run):
        table = cli("audit", run).stdout.partition("\nInput ")[2]
        assert re.search(r"epoch2\.pt +4 +ok\n", table)
        assert re.search(r"epoch10\.pth\.tar +4 +3 errors +mixed-devices", table)
        assert re.search(r"cut\.ckpt +Could not be audited", table)
        assert table.endswith("4 inputs: 2 passed, 1 failed, 1 could not be audited\n")

    def test_checkpoints_below_a_checkpoint_are_found(self, tmp_path):
        (earlier := tmp_path / "trainer" / "checkpoint-500").mkdir(parents=True)
        shutil.copy(HEALTHY, earlier.parent / "pytorch_model.bin")
        shutil.copy(FAULTY, earlier / "pytorch_model.bin")
        assert cli("audit", tmp_path).stdout.endswith("2 inputs: 1 passed, 1 failed\n")
        assert cli("audit", earlier.parent).exit_code == 0

    def test_a_folder_without_any_is_refused(self, tmp_path):
        assert "folder" in cli_error("audit", tmp_path)

    def test_the_remedy_for_a_folder_that_is_one_checkpoint(self, tmp_path):
        (folder := tmp_path / "hub").mkdir()
        save(torch.nn.DataParallel(load(HEALTHY)).state_dict(), folder / "pytorch_model.bin")
        paste(found(folder, "wrapper-prefix"))
        (written,) = (path for path in tmp_path.iterdir() if path.is_file())
        assert "stem.bn.weight" in load(written)


class TestTerminal:
    def test_no_batchnorm_is_said_only_of_a_model(self, file):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, track_running_stats=False))
        assert "none that the keys show" in cli("audit", save(model.state_dict(), file)).stdout
        assert "Layers   not known" in cli("audit", save(list(model.parameters()), file)).stdout
        assert "no BatchNorm" in cli("audit", save(model[:1], file)).stdout

    @pytest.mark.parametrize("path", [HEALTHY, WRAPPED])
    def test_what_is_merely_true_takes_one_line(self, path):
        rules = rule_names(cli_json("audit", path))
        lines = cli("audit", path).stdout.splitlines()
        assert rules
        assert len(lines) < 10
        assert "4 BatchNorm, 116 channels" in "\n".join(lines)
        assert [all(rule in line for rule in rules) for line in lines].count(True) == 1
        for flags in (["-v"], ["--select", ",".join(rules)]):
            assert re.findall(r"^info\[(.*?)\]", cli("audit", path, *flags).stdout, re.MULTILINE) == rules

    def test_piped_at_80_columns_without_torch(self):
        arguments = ("audit", FAULTY.name, "--layers")
        environment = PLAIN_ENVIRONMENT | {"COLUMNS": "80", "PYTHONIOENCODING": "ascii"}
        result = cli_process(*arguments, python_args=("-X", "importtime"), cwd=SAMPLES, env=environment)
        assert result.returncode == 1
        assert not re.search(r"\| +(torch|onnx)\b", result.stderr)
        assert "\x1b" not in result.stdout
        assert all(
            len(line) <= 80 or line.lstrip().startswith("sbnconv ") for line in result.stdout.splitlines()
        )
        assert "4 float32 on cpu (512 B)" in " ".join(result.stdout.split())
        # Variances from 0.32 to 8.1 cover half a decade below 1, and one above.
        assert re.search(r"stem\.bn +12 +0\.32 +8\.1  -{10}={4}-{6}\n", result.stdout)

    @pytest.mark.parametrize("no_color", [False, True])
    def test_colour(self, no_color):
        environment = PLAIN_ENVIRONMENT | {"FORCE_COLOR": "1", "TERM": "xterm"}
        text = cli_process("audit", FAULTY, env=environment | ({"NO_COLOR": "1"} if no_color else {})).stdout
        assert bool(re.search(r"\x1b\[[\d;]*31m", text)) != no_color
        assert "error[mixed-devices]" in text

    def test_long_layer_names_keep_what_tells_them_apart(self, model, file):
        save({"a_long_name_for_the_weights": {"and_another": model}}, file)
        text = cli("audit", file, "--layers").stdout
        assert text.count("a_long_name_for_the_weights.and_another") == 2
        names = re.findall(r"^  ([\w.]+) +\d+ +[\d.]+ ", text, re.MULTILINE)
        assert names == ["stem.bn", "block1.bn", "block2.bn", "head.bn"]

    def test_the_manuals_example_is_real(self, monkeypatch):
        manual = (ROOT / "docs" / "audit.md").read_text(encoding="utf-8")
        command, output = re.search(r"```console\n\$ sbnconv (.*?)\n(.*?)```", manual, re.DOTALL).groups()
        monkeypatch.chdir(ROOT)
        assert cli(*command.split()).stdout.replace(os.sep, "/").split() == output.split()

    def test_names_stay_text(self, awkward):
        text = cli("audit", awkward, "--layers").stdout
        assert "[red]x[/red]\\x1b[2J\\n<script>" in text
        assert text.replace("\n", "").isprintable()
        report = cli_json("audit", awkward, status=1)
        assert report["layers"][0]["name"] == f"{AWKWARD}.{AWKWARD}.stem.bn"
        assert all(finding["remedy"].count("\n") <= 1 for finding in report["findings"])

    def test_a_command_to_paste_survives_an_awkward_file_name(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        shutil.copy(WRAPPED, "-a b;c.pt")
        assert (
            "stem.bn.weight" in load(paste(found("-a b;c.pt", "wrapper-prefix")), map_location="cpu")["model"]
        )


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag, **wanted):
        wanted = {name.rstrip("_"): value for name, value in wanted.items()}
        return [found for name, found in self.elements if name == tag and wanted.items() <= found.items()]


class TestPage:
    def test_findings_devices_and_plots(self, tmp_path):
        report = cli_json("audit", FAULTY, "--html", tmp_path / "page.html", status=1)
        page = Page(tmp_path / "page.html")
        assert report["output"] == {"path": str(tmp_path / "page.html"), "format": "html"}
        for finding in report["findings"]:
            assert all(text in page.text for text in (finding["message"], *finding["where"]))
        (stray,) = (cell for cell in page.all("i", class_="cpu") if "title" in cell)
        assert stray["title"].startswith("cpu: head.bn.weight")
        assert (len(page.all("svg")), len(page.all("rect", class_="range"))) == (3, 3 * 4)
        variance = load(FAULTY, map_location="cpu")["block2.bn.running_var"]
        assert f"block2.bn: {variance.min():.3g} to {variance.max():.3g}" in page.text

    def test_it_is_self_contained_and_names_stay_text(self, awkward, tmp_path):
        cli("audit", awkward, "--html", tmp_path / "page.html")
        page = Page(tmp_path / "page.html")
        assert "<script>alert('&')</script>" in page.text
        assert not page.all("script")
        assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)
        assert not re.search(r"url\(|@import|\x1b", page.text)

    def test_several_inputs_share_a_page(self, tmp_path):
        assert cli("audit", HEALTHY, "missing.pt", "--html", tmp_path / "page.html").exit_code == 2
        page = Page(tmp_path / "page.html")
        assert len(page.all("article")) == 2
        assert "there is no such file" in page.text

    def test_an_old_page_is_replaced_only_by_a_new_one(self, tmp_path):
        (page := tmp_path / "page.html").write_text("old")
        cli_error("audit", "missing.pt", "--html", page)
        assert page.read_text() == "old"
        assert cli("audit", HEALTHY, "--html", page).stdout.endswith(f"Wrote {page}\n")
        assert Page(page).all("svg")

    def test_a_checkpoint_is_never_overwritten(self, file, tmp_path):
        shutil.copy(HEALTHY, file)
        assert "would overwrite" in cli_error("audit", "--html", file, FAULTY)
        assert file.read_bytes() == HEALTHY.read_bytes()
        assert "does not exist" in cli_error("audit", file, "--html", tmp_path / "no" / "page.html")


class TestRules:
    def test_all_are_listed(self):
        listed = re.findall(r"^([a-z-]+) +(error|warning|info) ", cli("rules").stdout, re.MULTILINE)
        assert dict(listed) == {name: rule.severity for name, rule in RULES.items()}

    def test_each_explains_itself(self):
        for name, rule in RULES.items():
            assert rule.paragraphs[-1] in " ".join(cli("rules", name).stdout.split())
        assert "Did you mean train-mode?" in cli_error("rules", "trainmode")

    def test_the_reference_is_current(self):
        written = rule_reference.PATH.read_text(encoding="utf-8")
        assert written == rule_reference.markdown(), "run: python -m tests.audit.rule_reference"

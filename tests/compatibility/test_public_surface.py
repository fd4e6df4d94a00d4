"""Everything here is released. Add to it with care; never take from it."""

import dataclasses
import inspect
import pkgutil

import pytest
import torch
import typer

import sbnconv
from sbnconv._audit.rules.registry import RULES
from sbnconv._cli import app

LAYER = (
    "num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, process_group=None, "
    "device=None, dtype=None, *, eps_mode='plus'"
)
SIGNATURES = {
    "audit": "model_or_path, *, data=None, key=None, select=None, ignore=None, strict=False, "
    "inputs=None, normalize=None, metric=None, model=None, model_args=None, trust=False",
    "convert": "model, to='sync', process_group=None, include=None, exclude=None, eps_mode='plus', "
    "example_inputs=None, *, freeze=None, inputs=None",
    "export_onnx": "model, example_inputs, path, fold=True, *, opset=None, static=False, "
    "dynamic_axes=None, inputs=None, data=None, normalize=None, precision=None, outputs=None",
    "fold": "model, example_inputs, *, inputs=None, data=None, normalize=None",
    "recalibrate": "model, data, *, samples=None, include=None, exclude=None, local=False, "
    "inputs=None, normalize=None, metric=None",
    **{f"nn.SyncBatchNorm{rank}d": f"{LAYER}, frozen=False, **kwargs" for rank in (1, 2, 3)},
    "nn.SyncBatchNorm": f"{LAYER}, channel_last=False, fuse_relu=False, frozen=False, **kwargs",
    "nn.SyncBatchNorm.forward": "self, input, z=None",
    "nn.SyncBatchNormAct2d": f"{LAYER}, apply_act=True, act_layer={torch.nn.ReLU}, act_kwargs=None, "
    "inplace=True, drop_layer=None, frozen=False, **kwargs",
    "nn.make_process_group": "group_size",
}
MODEL = "--model --model-arg --key --json -v --verbose"
WRITING = f"{MODEL} -o --output --input --trust --force"
FLAGS = {
    "audit": f"{MODEL} --strict --select --ignore --layers --html --expect-device --compare "
    "--data --normalize --input --trust --metric",
    "convert": f"{WRITING} --to --include --exclude --freeze --eps-mode --strip-prefix --device --dry-run",
    "export": f"{WRITING} --onnx --torch --static --opset --no-fold --data --normalize --precision --outputs",
    "recalibrate": f"{WRITING} --data --normalize --samples --include --exclude --metric",
    "rules": "-v --verbose",
}
SEVERITIES = {
    "error": "mixed-devices unexpected-device meta-tensor nonfinite-values negative-variance shape-mismatch "
    "missing-statistics checksum-mismatch model-mismatch lost-activation",
    "warning": "optimizer-placement unregistered-tensor unregistered-module mixed-dtypes half-overflow "
    "default-statistics mixed-sync foreign-syncbn rank-drift stale-statistics input-mismatch odd-momentum "
    "batch-dependent",
    "info": "saved-on-accelerator tiny-variance untracked-statistics missing-counter train-mode "
    "wrapper-prefix needs-trust",
}


def test_names():
    assert sbnconv.__all__ == [
        "Finding",
        "Report",
        "SbnconvError",
        "audit",
        "convert",
        "export_onnx",
        "fold",
        "recalibrate",
    ]
    layers = {f"SyncBatchNorm{suffix}" for suffix in ("", "1d", "2d", "3d", "Act2d")}
    assert set(sbnconv.nn.__all__) == {*layers, "DataParallel", "make_process_group"}
    public = [module.name for module in pkgutil.iter_modules(sbnconv.__path__) if module.name[0] != "_"]
    assert public == ["lightning", "nn"]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"sbnconv:{name}")).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_report_fields():
    report = "command input output ok error devices layers findings verification notes architecture"
    report += " effect question"
    assert [field.name for field in dataclasses.fields(sbnconv.Report)] == report.split()
    finding = ["rule", "severity", "where", "message", "remedy"]
    assert [field.name for field in dataclasses.fields(sbnconv.Finding)] == finding


def test_flags():
    flags = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert flags == {name: set(text.split()) for name, text in FLAGS.items()}


def test_rules():
    expected = {name: severity for severity, names in SEVERITIES.items() for name in names.split()}
    assert {name: rule.severity for name, rule in RULES.items()} == expected

"""A healthy model to spoil, and ways to read a report."""

import dataclasses
import os
import shlex
import sys
import types

import torch

import sbnconv
from sample_models.shapes import make_batch
from tests.helpers import SAMPLES, cli, load, save

BN = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def trained():
    return load(SAMPLES / "shapes.pt")


def images(seed=0, size=8):
    return make_batch(size, torch.Generator().manual_seed(seed))[0]


def loader():
    return [images(seed, 32) for seed in range(3)]


def save_on(value, path, default="cpu", **elsewhere):
    """Save with the storages of some tensors on other devices: `cuda_1=[tensor]`."""
    places = {
        tensor.untyped_storage().data_ptr(): name.replace("_", ":")
        for name, tensors in elsewhere.items()
        for tensor in tensors
    }
    return save(value, path, lambda storage: places.get(storage.data_ptr(), default))


def tensors(module):
    return list(module.state_dict().values())


def rules(report, *severities):
    return [f.rule for f in report.findings if not severities or f.severity in severities]


def faults(source):
    """The rules behind the errors and warnings."""
    return rules(sbnconv.audit(source), "error", "warning")


def found(source, rule):
    """The one finding of this rule."""
    (finding,) = (each for each in sbnconv.audit(source).findings if each.rule == rule)
    return finding


def absent(source, rule):
    return rule not in rules(sbnconv.audit(source))


def paste(finding, **variables):
    """Run what the remedy says to paste. A command returns the file that it wrote."""
    _, code = finding.remedy.split("\n")
    if code.startswith("sbnconv "):
        words = [word.strip('"') for word in shlex.split(code, posix=os.name != "nt")]
        result = cli(*words[1:])
        assert result.exit_code == 0, result.output
        return words[-1]
    variables |= {"device": "cpu", "torch": torch, "sbnconv": sbnconv}
    exec(code, variables)
    return variables


def recalibrated(finding, model, key=None):
    """Follow a remedy for statistics, with its blanks filled in. `model` gets the result, and is returned."""
    if "\nsbnconv recalibrate " not in finding.remedy:
        return paste(finding, model=model, loader=loader())["model"]
    filled = finding.remedy.replace("--data DATA", f"--data {__name__}:loader")
    filled = filled.replace("--model MODEL", "--model sample_models.shapes:build")
    saved = load(paste(dataclasses.replace(finding, remedy=filled)))
    saved = saved[key] if key else saved
    model.load_state_dict(saved if isinstance(saved, dict) else saved.state_dict())
    return model


def borrowed_class(patch, path, base):
    """A class that pickles under another package's name for as long as `patch` lasts."""
    module, _, name = path.rpartition(".")
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        package = ".".join(parts[:depth])
        patch.setitem(sys.modules, package, types.ModuleType(package))
    cls = type(name, (base,), {"__module__": module})
    setattr(sys.modules[module], name, cls)
    return cls

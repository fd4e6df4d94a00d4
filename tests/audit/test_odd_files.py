"""Files that no training run writes must still end in a report or a clear error, in bounded work."""

import json
import math
import random
import tracemalloc
from unittest import mock

import pytest
import torch
from torch import nn

import sbnconv
from sbnconv._checkpoint.data import File
from tests.audit.support import faults, found
from tests.helpers import cli, save


def peak_bytes(path):
    tracemalloc.start()
    try:
        return sbnconv.audit(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def bytes_read(path):
    total, chunks = 0, File.chunks

    def counting(*args):
        nonlocal total
        for chunk in chunks(*args):
            total += len(chunk)
            yield chunk

    with mock.patch.object(File, "chunks", counting):
        return sbnconv.audit(path), total


def test_a_healthy_file_is_read_once_however_many_views_share_it(file):
    base = torch.ones(2_000_000)
    report, total = bytes_read(save({f"{n}.weight": base[n:] for n in range(500)}, file))
    assert report.ok
    assert total < 1.1 * file.stat().st_size


@pytest.mark.slow
def test_memory_stays_flat_on_a_large_bad_tensor(file):
    weight = torch.ones(4000, 4000)
    weight[-1, 0] = math.nan
    report, peak = peak_bytes(save({"fc.weight": weight, "bn.running_var": weight[:, 0]}, file))
    file.unlink()
    assert report.findings[0].where == ["fc.weight", "bn.running_var"]
    assert peak < weight.nbytes / 4


@pytest.mark.slow
def test_views_past_the_allowance_are_named(file):
    base = torch.ones(1_000_000)
    base[-1] = math.nan
    state = {f"{n}.weight": base[n:] for n in range(2000)}
    report, total = bytes_read(save(state, file))
    (finding,), (note,) = report.findings, report.notes
    assert finding.where + note.rpartition(": ")[2].split(", ") == list(state)
    assert total < len(state) * base.nbytes / 10


def test_layers_that_share_large_statistics_are_bounded_too(file):
    tiny = torch.full((500_000,), 1e-7)
    state = {f"{n}.{role}": tiny for n in range(1000) for role in ("running_mean", "running_var")}
    report, total = bytes_read(save(state, file))
    assert "999.running_var" in report.notes[-1]
    assert total < 50 * tiny.nbytes


def test_expanded_tensors_cost_what_they_store(file):
    huge = torch.tensor([math.nan]).expand(1 << 40)
    state = {
        "bn.running_mean": huge,
        "bn.running_var": huge.expand(1 << 20, -1),
        "fc.weight": torch.empty(0, 1 << 50),
    }
    report, peak = peak_bytes(save(state, file))
    assert {"nonfinite-values", "shape-mismatch"} <= {finding.rule for finding in report.findings}
    assert "not checked" in report.notes[-1]
    assert peak < 1 << 20
    assert cli("audit", file, "--layers", "--html", file.with_suffix(".html")).exit_code == 1


@pytest.mark.slow
def test_cycles_and_exponential_sharing(whole):
    model = nn.BatchNorm1d(2)
    model.running_var[0] = -1
    shared = [torch.ones(1)]
    for _ in range(40):
        model, shared = nn.Sequential(model, model), [shared, shared]
    shared.append(shared)
    model.shared, model.itself = shared, [model]
    report = sbnconv.audit(whole(model))
    assert len(report.layers) == 1
    assert {"negative-variance", "unregistered-tensor"} <= {finding.rule for finding in report.findings}


def test_models_that_share_a_part_are_each_judged_whole(model, file):
    part = {tensor.data_ptr() for tensor in model.stem.state_dict().values()}
    save({"stem": model.stem, "model": model}, file, lambda s: "cpu" if s.data_ptr() in part else "cuda:0")
    assert found(file, "mixed-devices").where[0] == "model.stem.conv.weight"


@pytest.mark.parametrize("value", [None, "text", 10**400, math.nan, [None], {1: 2}, torch.ones(2)], ids=type)
def test_attributes_of_the_wrong_type(model, file, value):
    wrapper = nn.DataParallel(model.cpu())
    vars(model.stem.bn).update(dict.fromkeys(["eps", "num_features", "training"], value))
    vars(wrapper).update(device_ids=[value], src_device_obj=value)
    save({"model": wrapper, "optimizer": {"state": {0: value, 1: {2: value}}, "param_groups": value}}, file)
    assert set(faults(file)) <= {"unregistered-tensor"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool, torch.complex64], ids=str)
@pytest.mark.parametrize("values", [[], [0.0], [-1.7e308, 1.7e308], [5e-324], [math.nan]], ids=str)
def test_extreme_statistics_can_be_shown_and_compared(file, dtype, values):
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)
    save({f"bn.{role}": tensor.clone() for role in ("weight", "running_mean", "running_var")}, file)
    result = cli("audit", file, file, "--compare", "--layers", "--html", file.with_suffix(".html"))
    assert "Traceback" not in result.output
    assert "1 BatchNorm" in result.stdout


@pytest.mark.slow
def test_mutations_give_a_report_or_our_error(file):
    model = nn.DataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.rand(3, 2)).sum().backward()
    optimizer.step()
    content = {"model": model, "ema": model.state_dict(), "optimizer": optimizer.state_dict()}
    # The legacy format has no checksum to stop a mutation before the rules see it.
    original = save(content, file, "cuda:0", _use_new_zipfile_serialization=False).read_bytes()
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        mutant = bytearray(original)
        at = rng.randrange(len(mutant))
        mutant[at] = rng.choice([rng.randrange(256), (mutant[at] + 1) % 256, 0])
        file.write_bytes(mutant)
        try:
            json.dumps(sbnconv.audit(file).to_dict(), allow_nan=False)
            outcomes.add("report")
        except sbnconv.SbnconvError:
            outcomes.add("error")
    assert outcomes == {"report", "error"}

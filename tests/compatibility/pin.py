"""Writes this version's files into a new folder: `python -m tests.compatibility.pin`.

Run it when a release changes what is written. Never change or delete an earlier folder.
"""

import contextlib
import copy
import json
import tempfile
from pathlib import Path

import torch
from timm.layers import BatchNormAct2d
from torch import nn

import sbnconv
from tests.compatibility.models import OwnBatchNorm, outputs, trained
from tests.convert.foreign import installed
from tests.helpers import SAMPLES, cli_json, load

DIMENSIONS = {"one": 2, "two": 4, "three": 5, "any": 3, "act": 4, "fused": 3, "own": 2, "grouped": 4}
DIMENSIONS |= {"frozen": 4, "any_ndim": 3, "fused_if_2d": 3}


def converted_from_other_packages():
    """Layers that remember how their originals treated an input's number of dimensions."""
    with installed() as define:
        any_ndim = define("sync_batchnorm.batchnorm.SynchronizedBatchNorm2d", nn.BatchNorm2d)(3)
        apex = define("apex.parallel.optimized_sync_batchnorm.SyncBatchNorm", nn.BatchNorm1d)(3)
    vars(apex).update(process_group=None, channel_last=False, fuse_relu=True)
    return sbnconv.convert(nn.ModuleDict({"any_ndim": any_ndim, "fused_if_2d": apex}))


def write_models(folder):
    plain = nn.DataParallel(
        trained(
            one=nn.BatchNorm1d(3),
            two=nn.BatchNorm2d(3, momentum=None),
            three=nn.BatchNorm3d(3, affine=False),
            any=nn.SyncBatchNorm(3),
            act=BatchNormAct2d(3, act_layer=nn.SiLU),
        )
    )
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "plain.pt")
        torch.save(plain, source)
        cli_json("convert", source, "-o", folder / "by_file.pt", "--eps-mode", "clamp")
        cli_json("convert", source, "-o", folder / "torch_sync.pt", "--to", "torch-sync")
    torch.save(sbnconv.convert(copy.deepcopy(plain)), folder / "live.pt")
    special = trained(
        fused=sbnconv.nn.SyncBatchNorm(3, channel_last=True, fuse_relu=True),
        own=sbnconv.convert(OwnBatchNorm(3)),
        grouped=sbnconv.nn.SyncBatchNorm2d(3),
        frozen=sbnconv.convert(nn.BatchNorm2d(3), freeze="*"),
        **converted_from_other_packages(),
    )
    special["grouped"].process_group = (0, 1)  # as a group of two ranks is pickled
    torch.save(special, folder / "special.pt")


def main():
    torch.manual_seed(0)
    folder = Path(__file__).parent / sbnconv.__version__
    folder.mkdir()
    write_models(folder)
    # A spread near sqrt(eps), so that `plus` and `clamp` differ.
    inputs = {name: 3e-3 * torch.randn([3] * dimensions) for name, dimensions in DIMENSIONS.items()}
    expected = {path.name: outputs(load(path), inputs) for path in sorted(folder.glob("*.pt"))}
    torch.save({"inputs": inputs, "outputs": expected}, folder / "expected.pth")
    with contextlib.chdir(SAMPLES):
        calls = {"audit shapes_faulty.pt": 1, "convert shapes_old.pth --dry-run --exclude head": 0}
        reports = {call: cli_json(*call.split(), status=status) for call, status in calls.items()}
    (folder / "reports.json").write_text(json.dumps(reports, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""How close a pretrained ResNet-18 comes to the statistics of the whole set, as less of the set fits."""

import copy
from unittest import mock

import timm
import torch
from torch.optim.swa_utils import update_bn

import sbnconv
from benchmarks.photographs import crops
from sbnconv._recalibrate import estimate

SAMPLES, SIZE = 1008, 96
MEMORIES = (8 << 30, 1 << 30, 1 << 29, 1 << 27)


@torch.no_grad()
def main() -> None:
    images = crops(SAMPLES, SIZE)
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True)

    def outputs(model: torch.nn.Module) -> torch.Tensor:
        return model.eval()(images[::8])

    def after_update_bn(batches: list[torch.Tensor]) -> torch.Tensor:
        model = copy.deepcopy(pretrained)
        update_bn(batches, model)
        return outputs(model)

    expected = after_update_bn([images])
    rows = {}
    for memory in MEMORIES:
        model = copy.deepcopy(pretrained)
        with mock.patch.object(estimate, "_MOST_MEMORY", memory):
            report = sbnconv.recalibrate(model, list(images.split(5)))
        rows[f"recalibrate, {report.notes[0].partition('run ')[2].rstrip('.')}"] = outputs(model)
    rows["update_bn, in the same sorted batches of 5"] = after_update_bn(list(images.split(5)))
    rows["For scale: every second sample, as one batch"] = after_update_bn([images[::2]])
    print("| Method | Error / the outputs' spread |\n| --- | ---: |")
    for name, actual in rows.items():
        print(f"| {name} | {(actual - expected).square().mean().sqrt() / expected.std():.2%} |")


if __name__ == "__main__":
    main()

"""Accuracy before and after `sbnconv.recalibrate`, beside `update_bn`, on scikit-learn's digits."""

import copy
import statistics
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, update_bn

import sbnconv

SEEDS = range(3)
STATISTICS_RULES = {"stale-statistics", "input-mismatch", "nonfinite-values", "default-statistics"}

Transform = Callable[[torch.Tensor], torch.Tensor]


def network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    body = *block(1, 16, 1), *block(16, 32, 2), *block(32, 64, 1)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))


def train(images: torch.Tensor, labels: torch.Tensor) -> tuple[nn.Module, nn.Module]:
    """The trained model, and the average of its parameters over training with the first epoch's buffers."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    average, early_buffers = AveragedModel(model), {}
    for _ in range(16):
        for rows in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        schedule.step()
        average.update_parameters(model)
        early_buffers = early_buffers or copy.deepcopy(dict(model.named_buffers()))
    average.module.load_state_dict(early_buffers, strict=False)
    return model.eval(), average.module.eval()


def faults(model: nn.Module, averaged: nn.Module) -> dict[str, tuple[nn.Module, Transform]]:
    pruned, poisoned = copy.deepcopy(model), copy.deepcopy(model)
    for conv in (pruned[3], pruned[6]):
        prune.remove(prune.l1_unstructured(conv, "weight", 0.85), "weight")
    poisoned[4].running_var[3] = float("nan")
    return {
        "None": (model, torch.clone),
        "Averaged weights": (averaged, torch.clone),
        "85% pruned": (pruned, torch.clone),
        "Shifted inputs": (model, lambda images: 0.5 * images + 0.4),
        "NaN statistics": (poisoned, torch.clone),
    }


def is_flagged(model: nn.Module, images: torch.Tensor) -> bool:
    return any(finding.rule in STATISTICS_RULES for finding in sbnconv.audit(model, data=images).findings)


def measure(seed: int) -> dict[str, list[float]]:
    torch.manual_seed(seed)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    seen, unseen = torch.randperm(len(images)).split(1300)
    by_class = seen[labels[seen].argsort()]
    rows = {}
    for name, (model, transform) in faults(*train(images[seen], labels[seen])).items():
        x = transform(images)
        versions = [model]
        for batches in (x[seen].split(100), x[by_class].split(5)):
            for repair in (lambda model, data: update_bn(data, model), sbnconv.recalibrate):
                versions.append(copy.deepcopy(model))
                repair(versions[-1], list(batches))
        with torch.no_grad():
            hits = [each.eval()(x[unseen]).argmax(1) == labels[unseen] for each in versions]
        flagged = is_flagged(model, x[seen]), is_flagged(versions[-1], x[seen])
        rows[name] = [*(100 * each.float().mean().item() for each in hits), *flagged]
    return rows


def main() -> None:
    runs = [measure(seed) for seed in SEEDS]
    print("| Fault | Before | update_bn | recalibrate | update_bn, sorted | recalibrate, sorted ", end="")
    print("| Flagged before | Flagged after |\n| --- |" + " ---: |" * 7)
    for name in runs[0]:
        *accuracies, before, after = zip(*(run[name] for run in runs), strict=True)
        cells = [f"{statistics.mean(each):.1f}%" for each in accuracies]
        cells += [f"{sum(each)} of {len(runs)}" for each in (before, after)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

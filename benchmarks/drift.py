"""How near healthy pretrained models come to audit's limit for drift, and how far faults go past it.

python -m benchmarks.drift [--models timm/resnet18.a1_in1k ...]

It needs timm, scikit-image and scikit-learn, whose photographs it crops. A score above 1 is reported.
"""

import argparse
import copy
from collections.abc import Iterator

import timm
import torch
from torch.nn.utils import prune

from benchmarks.photographs import MEAN, STD, crops
from sbnconv._audit import AuditOptions, gather_facts
from sbnconv._source import Source


def cases(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    usual = crops(32, 224)
    yield "32 crops of 8 photographs", model, usual
    yield "128 crops at 96x96", model, crops(128, 96)
    yield "48 crops at 128x128", model, crops(48, 128)
    yield "32 close crops of 2 photographs", model, crops(32, 224, sources=2, close=True)
    yield "inputs from -1 to 1", model, (usual[::4] * STD + MEAN) * 2 - 1
    pruned = copy.deepcopy(model)
    prune.remove(prune.l1_unstructured(pruned.layer2[0].conv1, "weight", 0.9), "weight")
    yield "layer2.0.conv1 pruned by 90%", pruned, usual[::2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
    print("| Model | Case | Highest score | In | Reported | Changed |\n" + "| --- " * 6 + "|")
    for name in parser.parse_args().models:
        for case, model, data in cases(timm.create_model(f"hf-hub:{name}", pretrained=True).eval()):
            run = gather_facts(Source.of(model, data=data), AuditOptions()).weights[0].run
            layer, drift = max(run.drifts.items(), key=lambda pair: pair[1].score)
            reported = [run.mismatch[1].cause] if run.mismatch else []
            reported += [each.name for each in run.stale] + ["batch-dependent"] * bool(run.dependence)
            row = (
                name,
                case,
                f"{drift.score:.2f}",
                layer.name,
                ", ".join(reported) or "nothing",
                f"{run.effect.changed:.0%}",
            )
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()

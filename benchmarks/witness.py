"""How often do the running statistics contradict the right model, and how often a wrong activation?

    python -m benchmarks.witness

Each model has random weights, and statistics from noise, handwritten digits or photographs.
"""

from collections import Counter, defaultdict
from contextlib import nullcontext

import torch
from sklearn.datasets import load_digits, load_sample_images
from torch.nn import functional

from benchmarks.export_weights import FAMILIES
from sbnconv._architectures import Candidate
from sbnconv._load.evidence import Evidence
from sbnconv._load.fitting import Fit
from sbnconv._load.mismatch import Mismatch
from sbnconv._load.witness import OtherActivation
from tools.survey import build


def with_random_weights(spec):
    torch.manual_seed(0)
    model = build(spec, {"num_classes": 10})
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                torch.nn.init.kaiming_normal_(parameter)
            elif name.endswith("weight"):
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, 0.2)
    return model


def train_statistics(model, images, steps=None, activation=None):
    """Settled ones, or those after `steps` steps from the start at the usual momentum."""
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = 1 - 0.9**steps if steps else 1.0
    with torch.no_grad(), OtherActivation(activation) if activation else nullcontext():
        model.train()(images)
    for layer in layers:
        layer.momentum = 0.1
        layer.num_batches_tracked.fill_(steps or 1000)


def digits():
    images = torch.tensor(load_digits().images[:16, None]).float() / 16
    return functional.interpolate(images, 32, mode="bilinear").repeat(1, 3, 1, 1)


def photographs():
    """Each half of two, scaled much as for ImageNet."""
    images = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    halves = torch.cat(images.permute(0, 3, 1, 2).chunk(2, 3))
    return functional.interpolate(halves / 64 - 2, 64, mode="area")


def main():
    torch.manual_seed(0)
    noise = torch.randn(8, 3, 32, 32)
    cases = {
        "right model, digits": {"images": digits()},
        "right model, photographs": {"images": photographs()},
        "right model, 30 steps of noise": {"images": noise, "steps": 30},
        "trained with ELU": {"images": photographs(), "activation": functional.elu},
        "trained with SiLU": {"images": photographs(), "activation": functional.silu},
    }
    verdicts = defaultdict(Counter)
    for spec in ("torchvision:resnet18", *FAMILIES[::2]):
        model = with_random_weights(spec)
        own = {type(module).__name__ for module in model.modules()}
        for case, options in cases.items():
            if case.endswith("SiLU") and own & {"SiLU", "Hardswish"}:
                continue
            train_statistics(model, **options)
            found = Evidence().testimony(Fit(model, Candidate(spec), Mismatch(), {})).contradiction
            verdicts[case][found is not None] += 1
            if (found is None) != case.startswith("right"):
                print(f"{spec}, {case}: {found or 'not seen'}", flush=True)
    for case, counts in verdicts.items():
        print(f"{case}: {counts[True]} of {counts.total()} contradicted")


if __name__ == "__main__":
    main()

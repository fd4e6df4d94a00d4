"""Small networks that are really trained, each healthy and spoilt in many ways."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from sklearn.datasets import load_breast_cancer, load_digits
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from sample_models import shapes


class Labelled(NamedTuple):
    x: Tensor
    y: Tensor

    def rows(self, chosen: Tensor | slice) -> "Labelled":
        return Labelled(self.x[chosen], self.y[chosen])

    def shifted(self, scale: float, shift: float) -> "Labelled":
        return Labelled(self.x * scale + shift, self.y)


class Case(NamedTuple):
    fault: str
    model: nn.Module
    # What sbnconv is given, and what the truth is measured on.
    given: Labelled
    held_out: Labelled


def digits() -> Labelled:
    data = load_digits()
    return Labelled(torch.tensor(data.images).float()[:, None] / 8 - 0.6, torch.tensor(data.target))


def tumours() -> Labelled:
    data = load_breast_cancer()
    x = torch.tensor(data.data).float()
    return Labelled((x - x.mean(0)) / x.std(0), torch.tensor(data.target))


def drawn_shapes() -> Labelled:
    return Labelled(*shapes.make_batch(1800, torch.Generator().manual_seed(0)))


def block(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def classifier(*body: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


def plain() -> nn.Module:
    return classifier(block(1, 12), block(12, 16), block(16, 24, stride=2), block(24, 24), width=24)


def residual() -> nn.Module:
    blocks = (Residual(block(16, 16), block(16, 16)[:2]) for _ in range(4))
    return classifier(block(1, 16, stride=2), *blocks, width=16)


def depthwise() -> nn.Module:
    pairs = ((block(24, 24, groups=24), block(24, 24, 1)) for _ in range(3))
    return classifier(block(1, 24, stride=2), *itertools.chain(*pairs), width=24)


def perceptron(features: int, classes: int, dropout: float) -> nn.Module:
    blocks = (
        (nn.Linear(n, 64), nn.ReLU(), nn.Dropout(dropout), nn.BatchNorm1d(64)) for n in (features, 64, 64)
    )
    return nn.Sequential(nn.Flatten(), *itertools.chain(*blocks), nn.Linear(64, classes))


NETWORKS: dict[str, tuple[Callable[[], nn.Module], Callable[[], Labelled]]] = {
    "plain": (plain, digits),
    "residual": (residual, digits),
    "depthwise": (depthwise, digits),
    "dropout": (lambda: perceptron(64, 10, 0.4), digits),
    "table": (lambda: perceptron(30, 2, 0), tumours),
    "shapes": (shapes.build, drawn_shapes),
}


def train(
    model: nn.Module,
    data: Labelled,
    *,
    epochs: int = 6,
    batch: int = 50,
    in_eval: bool = False,
    average: AveragedModel | None = None,
) -> nn.Module:
    """Train with a step for every 50 samples, or for every 8 if they come one at a time."""
    optimizer, every = torch.optim.Adam(model.parameters(), 0.01), 8 if batch == 1 else 1
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(data.y)).split(batch)]
    model.train(not in_eval)
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / len(batches))
        nn.functional.cross_entropy(model(data.x[rows]), data.y[rows]).backward()
        if (step + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
            if average is not None:
                average.update_parameters(model)
    return model.eval()


def layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "running_mean")]


def edited(model: nn.Module, edit: Callable[[nn.Module], object]) -> nn.Module:
    """Copy `model`, and edit each convolution and linear layer but the first and the last."""
    model = copy.deepcopy(model)
    for module in [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Linear)][1:-1]:
        edit(module)
    return model


def pruned(model: nn.Module, share: float) -> nn.Module:
    return edited(model, lambda each: prune.remove(prune.l1_unstructured(each, "weight", share), "weight"))


def rounded(model: nn.Module, levels: int) -> nn.Module:
    def round_weight(module: nn.Module) -> None:
        step = module.weight.data.abs().max() / levels
        module.weight.data = (module.weight.data / step).round() * step

    return edited(model, round_weight)


def cases(network: str, seed: int) -> Iterator[Case]:
    """Train `network` on 70% of its data, of which each case is given up to 512 samples."""
    torch.manual_seed(seed)
    build, load = NETWORKS[network]
    data = load()
    seen, held_out = map(data.rows, torch.randperm(len(data.y)).tensor_split([len(data.y) * 7 // 10]))
    given = seen.rows(slice(512))

    def case(fault: str, model: nn.Module, *shift: float) -> Case:
        return Case(fault, model, *(part.shifted(*shift or (1, 0)) for part in (given, held_out)))

    model = build()
    average = AveragedModel(model)
    train(model, seen, average=average)
    yield case("Healthy", model)
    for number in (16, 48):
        yield Case("Healthy, few samples", model, given.rows(slice(number)), held_out)
    for last in {0, int(given.y.max()) // 2}:
        yield Case("Healthy, some classes only", model, given.rows(given.y <= last), held_out)
    for share in (0.2, 0.35, 0.5, 0.8):
        yield case("Pruned", pruned(model, share))
    for levels in (2, 3, 7):
        yield case("Rounded weights", rounded(model, levels))
    for shift in ((0.9, 0.1), (0.7, 0.2), (0.4, 0.8)):
        yield case("Shifted inputs", model, *shift)
    yield case("Averaged weights", copy.deepcopy(average.module).eval())
    for layer in layers(average.module):
        layer.reset_running_stats()
    yield case("Averaged, untouched statistics", average.module.eval())
    slow = build()
    for layer in layers(slow):
        layer.momentum = 0.01
    yield case("Slow momentum", train(slow, seen))
    yield case("Trained in eval mode", train(build(), seen, in_eval=True))
    tuned = train(copy.deepcopy(model), seen.shifted(0.4, 0.8), epochs=4, in_eval=True)
    yield case("Tuned with frozen statistics", tuned, 0.4, 0.8)
    if network in ("plain", "residual"):
        yield case("Trained on batches of one", train(build(), seen, epochs=2, batch=1))
    if network in ("residual", "dropout"):
        shared = build()
        first, *_, last = layers(shared)
        owner = next(module for module in shared.modules() if last in module.children())
        owner[list(owner).index(last)] = first
        yield case("One layer at two depths", train(shared, seen.shifted(10, 20)), 10, 20)

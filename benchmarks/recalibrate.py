"""The CPU time and the error of `sbnconv.recalibrate` beside `update_bn`, with and without enough memory.

python -m benchmarks.recalibrate [--rounds 3]

It needs Linux, for `ulimit -d`, and timm. The passes that measure the effect are timed apart.
"""

import argparse
import copy
import re
import resource
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import timm
import torch
from torch.optim.swa_utils import update_bn

import sbnconv
from benchmarks.photographs import crops
from sbnconv import _progress

SAMPLES = {"resnet18.a1_in1k": 256, "resnet50.a1_in1k": 192}
SIZE, BATCH = 128, 32
# Beyond what the process holds. Neither set runs as one batch in this.
SPARE = 400 << 20


class Estimated(BaseException):
    """Ends a run whose effect is not to be timed."""


@contextmanager
def limited() -> Iterator[None]:
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, usual)


def timed(model: torch.nn.Module, images: torch.Tensor, *, with_effect: bool) -> tuple[float, float]:
    """Give the seconds until the statistics are known, and those after that."""
    times = [time.process_time()]

    def listen(task: str, _: int | None) -> AbstractContextManager[_progress.Advance]:
        if task == "Running the model as it is":
            times.append(time.process_time())
            if not with_effect:
                raise Estimated
        return nullcontext(lambda _: None)

    with _progress.reported_to(listen), suppress(Estimated):
        sbnconv.recalibrate(model, images, include="*")  # A few photographs lack most classes.
    return times[1] - times[0], time.process_time() - times[1]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Model | Fits | Does not fit | Effect | Error | update_bn's error |\n| --- |" + " ---: |" * 5)
    for name, samples in SAMPLES.items():
        images, pretrained = crops(samples, SIZE), timm.create_model(name, pretrained=True).eval()
        sbnconv.recalibrate(copy.deepcopy(pretrained), images[:2], include="*")  # Imports what it needs.
        ratios: dict[bool, list[float]] = {True: [], False: []}
        for number in range(rounds):
            peer, start = copy.deepcopy(pretrained), time.process_time()
            update_bn(images[torch.randperm(samples)].split(BATCH), peer)
            seconds = time.process_time() - start
            for fits in (True, False):
                model = copy.deepcopy(pretrained)
                with nullcontext() if fits else limited():
                    own, effect = timed(model, images, with_effect=not fits and number == rounds - 1)
                ratios[fits].append(own / seconds)
        update_bn([images], pretrained)
        expected = pretrained(images[::16])
        errors = [
            (each(images[::16]) - expected).square().mean().sqrt() / expected.std() for each in (model, peer)
        ]
        cells = [f"{ratio:.2f}x" for ratio in (*map(statistics.median, ratios.values()), effect / seconds)]
        print(f"| {name} | {' | '.join(cells)} | {errors[0]:.4%} | {errors[1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()

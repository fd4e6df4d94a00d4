"""How often audit's advice to recalibrate helps, does harm, or is missing, on networks that are trained here.

python -m benchmarks.advice [--seeds 10 11] [--cache FOLDER] [--cases]

The truth is the held-out accuracy, before and after recalibrating in a way that nothing stops. The last
column counts what `recalibrate` refuses without labels. The thresholds were set on seeds 0 to 9.
"""

import argparse
import copy
from collections import Counter, defaultdict
from pathlib import Path

import torch

import sbnconv
from benchmarks.trained import NETWORKS, Case, cases

# In points of accuracy. A loss of one point is within the noise of 500 held-out samples.
HARM, GAIN = -1, 3
OUTCOMES = ("helped", "harmless", "harmed", "missed")


@torch.no_grad()
def true_gain(case: Case) -> float:
    def accuracy(model: torch.nn.Module) -> float:
        return 100 * (model.eval()(case.held_out.x).argmax(1) == case.held_out.y).float().mean().item()

    repaired = copy.deepcopy(case.model)
    sbnconv.recalibrate(repaired, case.given.x, include="*")
    return accuracy(repaired) - accuracy(case.model)


def is_refused(case: Case) -> bool:
    try:
        sbnconv.recalibrate(copy.deepcopy(case.model), case.given.x)
    except sbnconv.SbnconvError:
        return True
    return False


def outcome(report: sbnconv.Report, gain: float) -> str:
    if any("sbnconv.recalibrate(" in finding.remedy for finding in report.findings):
        return "harmed" if gain < HARM else "helped" if gain > -HARM else "harmless"
    return "missed" if gain >= GAIN else "quiet"


def trained(network: str, seed: int, cache: Path | None) -> list[Case]:
    if cache is None:
        return list(cases(network, seed))
    if not (path := cache / f"{network}-{seed}.pt").exists():
        torch.save(list(cases(network, seed)), path)
    return torch.load(path, weights_only=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11])
    parser.add_argument("--cache", type=Path, help="a folder that keeps the trained networks")
    parser.add_argument("--cases", action="store_true", help="print each harm, miss and other warning")
    options = parser.parse_args()
    tally: dict[str, Counter[object]] = defaultdict(Counter)
    for seed in options.seeds:
        for network in NETWORKS:
            for case in trained(network, seed, options.cache):
                gain = true_gain(case)
                if is_refused(case):
                    for row in (case.fault, "All"):
                        tally[row]["rightly" if gain < HARM else "wrongly"] += 1
                elif options.cases and gain < HARM:
                    print(seed, network, case.fault, f"{gain:+.1f}", "not refused")
                for labels, data in ((True, [tuple(case.given)]), (False, case.given.x)):
                    report = sbnconv.audit(case.model, data=data)
                    result = outcome(report, gain)
                    for row in (case.fault, "All"):
                        tally[row].update([labels, (labels, result)])
                    rules = [finding.rule for finding in report.findings if finding.severity != "info"]
                    if options.cases and (result in ("harmed", "missed") or (rules and result == "quiet")):
                        print(seed, network, case.fault, f"{gain:+.1f}", result, rules, report.effect.text)
    legend = " / ".join(OUTCOMES)
    print(f"| Model | Cases | With labels: {legend} | Without | Refused: rightly / wrongly |")
    print("| --- |" + " ---: |" * 4)
    for row in sorted(tally, key=lambda row: row == "All"):
        cells = (" / ".join(str(tally[row][labels, each]) for each in OUTCOMES) for labels in (True, False))
        refused = f"{tally[row]['rightly']} / {tally[row]['wrongly']}"
        print(f"| {row} | {tally[row][True]} | {' | '.join(cells)} | {refused} |")


if __name__ == "__main__":
    main()

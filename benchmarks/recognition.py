"""Is any model of the index taken for another? Each is built, changed as fine-tuning would, and looked up.

    python -m benchmarks.recognition [--cache FILE]

It builds about 3,000 models without their weights, which takes some minutes.
"""

import argparse
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path

from sbnconv._model.libraries import task_of
from sbnconv._model.recognition import Part, Recognition, recognise_shapes
from tools.survey import specs, surveying


def prefixed(prefix, shapes):
    return {prefix + key: shape for key, shape in shapes.items()}


def cases(survey, spec):
    """Yield the name of each change, the arguments that it takes, and the keys and shapes that it gives."""
    library, name = spec.split(":")
    task = task_of(name) if library == "torchvision" else "classification"
    plain = survey.shapes(spec, {})
    yield "as it is built", {}, plain
    bare = {key: plain[key] for key in sorted(plain) if not key.endswith("num_batches_tracked")}
    yield "sorted, without counters, under model.", {}, prefixed("model.", bare)
    if task == "optical_flow":
        return
    tuned = {"num_classes": 7} if task == "detection" else {"num_classes": 7, "in_chans": 1}
    yield (
        "7 classes, 1 channel, under net.body.",
        tuned,
        prefixed("net.body.", survey.shapes(spec, tuned)),
    )
    if task in ("classification", "video"):
        headless = survey.shapes(spec, {"num_classes": 0})
        yield "no classifier", {"num_classes": 0}, headless
        yield "under a head of its own", None, prefixed("backbone.", headless) | {"top.0.weight": (5, 64)}


def verdict(survey, spec, arguments, found):
    if found is None:
        return "missed"
    if arguments is None:
        specs = [model.spec for match in found.matches for twins in match.layout.variants for model in twins]
        return "part named" if isinstance(found, Part) and spec in specs else "wrong"
    if not isinstance(found, Recognition):
        return "missed"
    for place, twins in enumerate(found.variants):
        for candidate in twins:
            if candidate.model == spec and _same_model(survey, spec, arguments, candidate.arguments):
                if not found.is_decided:
                    return "among the choices"
                return "named as an alternative" if place else "right"
    return "wrong"


def _same_model(survey, spec, first, second):
    return first == second or survey.shapes(spec, first) == survey.shapes(spec, dict(second))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache", type=Path, help="keep each model's keys and shapes here, for the next run")
    verdicts, seconds = defaultdict(Counter), []
    with surveying(parser.parse_args().cache) as survey:
        known = survey.with_batchnorm()
        for spec in known:
            for change, arguments, shapes in cases(survey, spec):
                start = time.process_time()
                found = recognise_shapes(shapes)
                seconds.append(time.process_time() - start)
                result = verdict(survey, spec, arguments, found)
                verdicts[change][result] += 1
                if result in ("wrong", "missed"):
                    print(f"{result}: {spec}, {change}: {found and found.summary}")
        for spec in sorted(set(specs()) - set(known)):
            found = recognise_shapes(survey.shapes(spec, {}))
            verdicts["without BatchNorm"]["wrong" if found else "unknown"] += 1
            if found:
                print(f"wrong: {spec}: {found.summary}")
    for change, results in verdicts.items():
        print(f"{change}: {', '.join(f'{number} {result}' for result, number in results.most_common())}")
    print(f"A look-up: median {statistics.median(seconds) * 1e3:.1f} ms, most {max(seconds) * 1e3:.0f} ms")
    raise SystemExit(any(results["wrong"] for results in verdicts.values()))


if __name__ == "__main__":
    main()

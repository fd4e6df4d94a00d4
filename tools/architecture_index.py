"""Makes the index that recognises architectures, from the installed torchvision and timm.

    python -m tools.architecture_index [--cache FILE]

It builds about 3,500 models without their weights, which takes some minutes.
"""

import argparse
import gzip
import json
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path

from sbnconv._model.libraries import task_of
from sbnconv._model.recognition.index import (
    INDEX,
    Layout,
    LibraryModel,
    anchor_digest,
    digest,
    skeleton_digest,
)
from sbnconv._model.recognition.keys import is_batch_counter
from tools.survey import VERSIONS, surveying
from tools.twins import compute_the_same

# Primes that no model has for a length, so each shows which lengths follow its argument.
PROBES = {"num_classes": 1009, "aux_classes": 1013, "num_keypoints": 1019, "in_chans": 13}

# Anti-aliased models that are rarities beside their plain look-alikes.
RARE = ("resnetaa", "resnextaa", "conv_aa", "blur")


def forms(spec):
    """List each set of arguments that gives the model other keys, with those that then set its shapes."""
    library, name = spec.split(":")
    task = task_of(name) if library == "torchvision" else "classification"
    usual = ["num_classes", "in_chans"]
    if task == "optical_flow":
        return [({}, [])]
    if task == "detection":
        return [({}, ["num_classes", "num_keypoints"] if "keypoint" in name else ["num_classes"])]
    if task == "segmentation":
        with_aux = [] if "lraspp" in name else [({"aux_loss": True}, [*usual, "aux_classes"])]
        return [({}, usual), *with_aux]
    if spec in ("torchvision:googlenet", "torchvision:inception_v3"):
        return [
            ({}, [*usual, "aux_classes"]),
            ({"num_classes": 0}, ["in_chans", "aux_classes"]),
            ({"aux_logits": False}, usual),
            ({"aux_logits": False, "num_classes": 0}, ["in_chans"]),
        ]
    found = [({}, usual), ({"num_classes": 0}, ["in_chans"])]
    if library == "torchvision" and name.startswith(("vgg", "mobilenet_v3", "maxvit")):
        found.append(({"classifier": False}, ["in_chans"]))
    return found


def layout_of(survey, spec, arguments, names):
    """Make the layout of one form of one model, and its anchor's digests. None if it cannot be built."""
    plain = survey.shapes(spec, arguments)
    headed = {name: value for name, value in arguments.items() if (name, value) != ("num_classes", 0)}
    # One probe serves a timm model with and without its head.
    probed = ["num_classes", "in_chans"] if spec.startswith("timm:") else names
    probe = survey.shapes(
        spec, (headed if spec.startswith("timm:") else arguments) | {n: PROBES[n] for n in probed}
    )
    if plain is None or probe is None:
        return None
    source = probe if "num_classes" in names else plain  # some models have no head by default
    shapes = {key: shape for key, shape in source.items() if not is_batch_counter(key)}
    variable, defaults = {}, {}
    for key, shape in shapes.items():
        template = _template(probe.get(key, shape), plain.get(key), names, defaults)
        if any(isinstance(length, list) for length in template):
            variable[key] = template
    fixed = {key: shape for key, shape in shapes.items() if key not in variable}
    anchor = _anchor(shapes, variable)
    below = {key.partition(".")[2]: shape for key, shape in shapes.items() if key.startswith(f"{anchor}.")}
    layout = Layout(
        holders=sorted({key.partition(".")[0] for key in shapes}),
        anchor=anchor,
        size=len(shapes),
        kernel_count=sum(len(shape) > 1 for shape in shapes.values()),
        variable=dict(sorted(variable.items())),
        digest=digest(fixed),
        variants=[[LibraryModel(spec, arguments, defaults)]],
        has_usual=True,
    )
    return layout, (anchor_digest(below), skeleton_digest(below))


def _template(probed, plain, names, defaults):
    """Write a shape in terms of the arguments, and add what they are by default to `defaults`."""
    template = []
    for axis, length in enumerate(probed):
        name = next((name for name in names if length % PROBES[name] == 0), None)
        if name is None or (plain and plain[axis] == length):
            template.append(plain[axis] if plain else length)
            continue
        factor = length // PROBES[name]
        template.append([factor, name])
        if plain:
            defaults[name] = plain[axis] // factor
    return template


def _anchor(shapes, variable):
    """Pick the child with the most kernels, of those whose `anchor_digest` no argument changes."""
    kernels = Counter(key.partition(".")[0] for key, shape in sorted(shapes.items()) if len(shape) > 1)
    for key, template in variable.items():
        if len(template) > 1 and isinstance(template[0], list):
            del kernels[key.partition(".")[0]]
    return kernels.most_common(1)[0][0]


def _likeliest_first(model):
    library, name = model.spec.split(":")
    return (any(word in name for word in RARE), library != "torchvision", len(name), name)


def with_variants(survey, layouts):
    """Merge layouts with the same keys and shapes into one, and group its models into twins."""
    by_model = {layout.variants[0][0].spec: layout for layout in layouts}
    models = sorted((layout.variants[0][0] for layout in by_model.values()), key=_likeliest_first)
    variants = []
    for model in models:
        twins = next((twins for twins in variants if _are_twins(survey, twins[0], model)), None)
        if twins is None:
            variants.append([model])
        else:
            twins.append(model)
    has_usual = all(any(word in twins[0].spec for word in RARE) for twins in variants[1:])
    return replace(by_model[models[0].spec], variants=variants, has_usual=has_usual)


def _are_twins(survey, first, second):
    # Two models that are twins with their heads are twins without them.
    pair = [(model.spec, model.arguments | {"num_classes": 10}) for model in (first, second)]
    return survey.remembered(["twins", pair], lambda: compute_the_same(*pair))


def make_index(survey):
    alike = defaultdict(list)
    for spec in survey.with_batchnorm():
        for arguments, names in forms(spec):
            if found := layout_of(survey, spec, arguments, names):
                layout, anchor = found
                alike[anchor, layout.digest, repr(layout.variable)].append(layout)
            else:
                print(f"Left out {spec} with {arguments}, which does not build")
    index = defaultdict(list)
    for (anchor, *_), layouts in alike.items():
        index[anchor].append(with_variants(survey, layouts))
    return index


def write_index(layouts):
    """Write a line for each anchor: its `anchor_digest`, its `skeleton_digest`, and its layouts as JSON."""
    lines = (
        f"{anchor} {skeleton} {json.dumps([asdict(layout) for layout in found], separators=(',', ':'))}\n"
        for (anchor, skeleton), found in layouts.items()
    )
    INDEX.write_bytes(gzip.compress("".join(lines).encode(), mtime=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache", type=Path, help="keep each model's keys and shapes here, for the next run")
    with surveying(parser.parse_args().cache) as survey:
        index = make_index(survey)
    write_index(index)
    layouts = [layout for found in index.values() for layout in found]
    for layout in layouts:
        if len(layout.variants) > 1 and not layout.variants[0][0].arguments:
            groups = (" = ".join(model.spec for model in twins) for twins in layout.variants)
            print((" > " if layout.has_usual else " or ").join(groups))
    print(f"{len(layouts):,} layouts from {VERSIONS} in {INDEX.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()

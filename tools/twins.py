"""Decides whether two models with the same keys and shapes compute the same, by running them."""

import torch

from tools.survey import build

_SMALL = 64
_TOLERANCE = 1e-4


def compute_the_same(first, second):
    """Give two models the same weights, and compare them at each BatchNorm. Each is a spec and arguments."""
    models = [build(*each).eval() for each in (first, second)]
    states = [model.state_dict() for model in models]
    if {key: value.shape for key, value in states[0].items()} != {k: v.shape for k, v in states[1].items()}:
        return False
    weights = _random_weights(states[0])
    for model in models:
        model.load_state_dict(weights, assign=True)
    config = getattr(models[1], "pretrained_cfg", {})
    size = config["input_size"][-1] if config.get("fixed_input_size") else _SMALL
    if "inception" in first[0]:
        size = 96
    # Large values, so that ReLU6 differs from ReLU.
    images = 5 * torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        ours, theirs = (_activations(model, images) for model in models)
    except (RuntimeError, AssertionError):  # they take different sizes
        return False
    return ours.keys() == theirs.keys() and all(_are_close(ours[name], theirs[name]) for name in ours)


def _random_weights(state):
    """Take slices of one pool, since drawing them all would take longer than running the models."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(len(state) + max(value.numel() for value in state.values()), generator=generator)
    weights = {}
    for start, (key, value) in enumerate(state.items()):
        noise = pool[start : start + value.numel()].view(value.shape)
        if not value.is_floating_point():
            weights[key] = value
        elif value.dim() > 1:
            weights[key] = noise / value[0].numel() ** 0.5
        elif key.endswith(("running_var", "weight")):
            weights[key] = 1 + noise.tanh() / 4
        else:
            weights[key] = noise / 4
    return weights


def _activations(model, images):
    seen = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "running_mean"):
            layer.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0].double()}))
            seen[f"{name}.eps"] = torch.tensor(layer.eps)
    with torch.no_grad():
        seen["output"] = model(images)
    return seen


def _are_close(ours, theirs):
    if not (ours.isfinite().all() and ours.any()):
        raise ValueError("these weights give nothing to compare")
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= _TOLERANCE * ours.norm())

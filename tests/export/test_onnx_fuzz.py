"""Seeded damage to ONNX files: the export is right or refused with a message, and leaves nothing behind."""

import json
import random

import numpy as np
import onnx
import pytest
from onnx import AttributeProto

from tests.fold.graphs import Graph, run
from tests.fold.test_random_graphs import Grower
from tests.helpers import cli

NUMBERS = (-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 7, 2**31, 2**40, 2**63 - 1)
FLAGS = ([], [], [], ["--static"], ["--opset", "18"], ["--precision", "float16"], ["--no-fold"])


def branching():
    g, then, otherwise = Graph(4, "H", "W"), Graph(prefix="then"), Graph(prefix="else")
    y = g.op("Add", g.bn(g.same_conv(g.x, 4, 4), 4), g.bn(g.x, 4))
    wide = g.op("Cast", g.constant(g.random.normal(size=(300, 4, 1, 1)), dtype=np.float16), to=1)
    return g.model(
        g.op(
            "If",
            g.op("Greater", g.op("ReduceSum", y, keepdims=0), g.constant(0)),
            then_branch=then.graph(then.bn(then.op("Conv", y, wide), 300)),
            else_branch=otherwise.graph(otherwise.op("Resize", y, "", otherwise.constant([1, 1, 0.5, 0.5]))),
        )
    )


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for each in value if hasattr(value, "append") else [value]:
                yield from messages(each)


def change_a_field(model, dice):
    """Valid protobuf that holds nonsense."""
    message = dice.choice([each for each in messages(model) if each.ListFields()])
    field, value = dice.choice(message.ListFields())
    names = [name for node in model.graph.node for name in (*node.output, *node.input, node.op_type)]
    if field.type == field.TYPE_STRING:
        new = dice.choice(["", *names])
    elif field.type == field.TYPE_BYTES:
        new = dice.choice([value[: len(value) // 2], b"\xff" * len(value), bytes(len(value))])
    elif field.type == field.TYPE_FLOAT:
        new = dice.choice([0.0, -1.0, float("inf"), float("nan")])
    elif field.type == field.TYPE_ENUM:
        new = dice.choice(AttributeProto.AttributeType.values())
    else:
        new = dice.choice([*NUMBERS, *range(18)])
    try:
        if field.type == field.TYPE_MESSAGE and hasattr(value, "append"):
            picked = value.pop(dice.randrange(len(value)))
            value.extend([picked] * dice.randrange(3))
        elif field.type == field.TYPE_MESSAGE or dice.random() < 0.15:
            message.ClearField(field.name)
        elif hasattr(value, "append"):
            value[dice.randrange(len(value))] = new
        else:
            setattr(message, field.name, new)
    except (TypeError, ValueError):  # The field cannot hold it.
        change_a_field(model, dice)


def damaged(seed):
    dice = random.Random(seed)
    model = (
        branching() if seed % 5 == 0 else Grower(seed, dice.choice([9, 13, 20])).grow(dice.randrange(2, 7))
    )
    if dice.random() < 0.5:
        model = onnx.shape_inference.infer_shapes(model)
    if dice.random() < 0.75:
        for _ in range(dice.choice([1, 1, 2])):
            change_a_field(model, dice)
        return model.SerializeToString(), dice.choice(FLAGS)
    data = bytearray(model.SerializeToString())
    at = dice.randrange(8, len(data))
    data[at : at + dice.choice([1, 1, 1, 4, len(data)])] = dice.randbytes(dice.choice([1, 1, 1, 0, 4]))
    return bytes(data), dice.choice(FLAGS)


def export_damaged(seed, folder):
    data, flags = damaged(seed)
    path, out = folder / "model.onnx", folder / "out.onnx"
    path.write_bytes(data)
    out.unlink(missing_ok=True)
    result = cli("export", path, "-o", out, "--json", *flags)
    assert "Traceback" not in result.output, result.output
    error = json.loads(result.stdout)["error"] or ""
    assert (result.exit_code == 0) == out.exists() == (not error)
    assert {each.name for each in folder.iterdir()} <= {path.name, out.name}
    # Status 1 is for a graph that runs but gives no usable answer. No damage may lead to a wrong fold.
    assert result.exit_code != 1 or "original model" in error or "float16" in error, error
    if result.exit_code == 0 and not flags:
        for actual, expected in zip(run(onnx.load(out)), run(onnx.load(path)), strict=True):
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(actual, expected, atol=1e-3 * scale)
    return result.exit_code


@pytest.mark.slow
def test_damaged_files(tmp_path):
    statuses = [export_damaged(seed, tmp_path) for seed in range(120)]
    assert min(statuses.count(0), statuses.count(2)) > 12

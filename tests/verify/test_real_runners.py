"""The check with torch and onnxruntime behind it."""

import os
import signal
import threading
import time

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx import parser
from torch import nn

from sbnconv._inputs.synthetic import natural
from sbnconv._runtime.onnx_runner import OnnxRunner
from sbnconv._runtime.torch_runner import TorchRunner
from sbnconv._verify import make_cases
from tests.verify.runners import inputs_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
EXAMPLE = torch.zeros(1, 3, 32, 32)


def live(model):
    return TorchRunner(model, ((EXAMPLE,), {}))


def frozen(model, folder):
    layer = torchvision.ops.FrozenBatchNorm2d(16)
    layer.load_state_dict(model[1].state_dict())
    return live(nn.Sequential(model[0], layer))


def as_file(model, folder):
    options = {"input_names": ["x"], "dynamo": False, "do_constant_folding": False}
    torch.onnx.export(model, (EXAMPLE,), folder / "m.onnx", **options)
    return OnnxRunner(folder / "m.onnx")


FORMS = {
    "module": lambda model, _: live(model),
    "frozen": frozen,
    "script": lambda model, _: live(torch.jit.script(model)),
    "program": lambda model, _: live(torch.export.export(model, (EXAMPLE,)).module()),
    "onnx": as_file,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("mean", "spread"), [(115, 58), (0, 0.02)])
def test_inputs_are_drawn_at_the_scale_of_the_training_data(form, mean, spread, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16, momentum=None), nn.ReLU())
    model(torch.from_numpy(mean + spread * natural((32, 3, 32, 32), np.random.default_rng(1))))
    cases = make_cases(form(model.eval(), tmp_path), inputs_of("1x3x32x32"))
    x = cases[0].inputs["x"]
    assert abs(x.mean() - mean) < 0.5 * spread
    assert 0.6 < x.std() / spread < 1.6


def saved(text, folder):
    onnx.save(parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), folder / "m.onnx")
    return OnnxRunner(folder / "m.onnx")


def test_ids_span_a_graph_s_table(tmp_path):
    rows = ", ".join(map(str, range(300)))
    text = f"g (int64[1, 50] x) => (float[1, 50, 1] y) <float[300, 1] w = {{{rows}}}> {{ y = Gather(w, x) }}"
    ids = make_cases(saved(text, tmp_path), inputs_of("1x50:int64"))[0].inputs["x"]
    assert (ids.max(), len(np.unique(ids)) > 30) == (299, True)


ENDLESS = """
g (float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = step (int64 i, bool go, float[2] s) => (bool again, float[2] t) {
        again = Identity(go)
        t = Tanh(s)
    }>
}"""


@pytest.mark.skipif(os.name == "nt", reason="a process cannot send itself Ctrl-C there")
def test_ctrl_c_stops_a_graph_that_never_ends(tmp_path):
    runner = saved(ENDLESS, tmp_path)

    def interrupt():
        while "onnxruntime" not in {thread.name for thread in threading.enumerate()}:
            time.sleep(0.01)
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            runner.run({"x": np.ones(2, "f4")})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert "onnxruntime" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.slow
def test_planted_faults_are_caught_in_a_trained_model():
    from benchmarks import check_power

    assert check_power.main(["frames with lengths", "--faults", "3", "--steps", "20"]) == 0

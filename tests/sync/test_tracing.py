"""torch.fx, torch.export, TorchScript and ONNX."""

import copy
import io

import pytest
import torch
from torch import nn

from sbnconv.nn import SyncBatchNorm, SyncBatchNorm1d, SyncBatchNorm2d, SyncBatchNormAct2d
from tests.sync.models import assert_same_state, plain_twin, small_net

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.converted = nn.BatchNorm2d(3)
        self.converted.__class__ = SyncBatchNorm2d
        self.converted._sbnconv_path, self.converted.process_group = "converted", (0, 1)
        self.act = SyncBatchNormAct2d(3, act_layer=nn.SiLU)
        self.fused = SyncBatchNorm(4, channel_last=True, fuse_relu=True)
        self.bare = SyncBatchNorm1d(3, affine=False, momentum=None)
        for buffer in self.buffers():
            if buffer.is_floating_point():
                buffer.uniform_(0.5, 2)

    def forward(self, x):
        return self.bare(self.fused(self.act(self.converted(x)), x).flatten(2))


@pytest.fixture
def model():
    return EveryKind().eval()


def batch(size=2):
    return torch.randn(size, 3, 4, 4)


def exported(model):
    return torch.export.export(model, (batch(),), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()


def strictly_exported(model):
    shapes = [{0: torch.export.Dim("batch")}]
    return torch.export.export(model, (batch(),), dynamic_shapes=shapes, strict=True).module()


def scripted_and_reloaded(model):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    return torch.jit.load(file)


def jit_traced(model):
    return torch.jit.trace(model, batch())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "capture", [torch.fx.symbolic_trace, exported, strictly_exported, scripted_and_reloaded, jit_traced]
)
def test_eval_can_be_captured(model, capture):
    x = batch(5)
    torch.testing.assert_close(capture(model)(x), model(x))


def test_fx_keeps_the_layers_whole_so_that_train_still_works():
    model = small_net().eval()
    twin, traced = plain_twin(model).train(), torch.fx.symbolic_trace(copy.deepcopy(model)).train()
    x = torch.randn(4, 2, 6, 6, dtype=torch.float64)
    assert torch.equal(traced(x), twin(x))
    assert_same_state(traced.state_dict(), twin.state_dict())


def test_fx_traces_a_lone_layer_in_eval_only():
    layer, x = SyncBatchNorm(3, fuse_relu=True), batch()
    with pytest.raises(RuntimeError, match="make it a child of another module"):
        torch.fx.symbolic_trace(layer)
    traced = torch.fx.symbolic_trace(layer.eval())
    assert torch.equal(traced(x), layer(x))
    assert torch.equal(traced(x, x), layer(x, x))


def test_torchscript_refuses_to_train_unsynchronised(model):
    with pytest.raises(torch.jit.Error, match="cannot synchronise"):
        torch.jit.script(model).train()(batch())


def test_torchscript_keeps_the_input_checks():
    with pytest.raises(torch.jit.Error, match="expected 3 channels"):
        torch.jit.script(SyncBatchNorm(3).eval())(torch.randn(2, 4))


@pytest.mark.slow
def test_onnx_gets_standard_nodes(model):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    proto = torch.onnx.export(model, (batch(),), dynamo=True, optimize=False, verbose=False).model_proto
    statistics = {node.input[3] for node in proto.graph.node if node.op_type == "BatchNormalization"}
    assert statistics == {f"{name}.running_mean" for name in ("converted", "act", "fused", "bare")}
    x = batch()
    (y,) = ReferenceEvaluator(proto).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x))

"""Which of a file's tensors go where in a model, and what is said of those that do not fit."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.fusion import fuse_conv_bn_eval

from sbnconv import SbnconvError
from sbnconv._model import load_model
from sbnconv._model.weights import FOLDED
from sbnconv._source import Source
from tests.equality import assert_same
from tests.helpers import SAMPLES, load, save
from tests.model.support import SMALL, asked, assert_computes_the_same, codes, library_model, loaded, prefixed

pytestmark = pytest.mark.filterwarnings("ignore")

BUILD = f"{SAMPLES / 'shapes.py'}:build"


@pytest.fixture
def model():
    return load(SAMPLES / "shapes.pt").eval()


def mismatch_of(tmp_path, value, spec=BUILD, **options):
    return load_model(Source(save(value, tmp_path / "in.pt"), spec, **options), strict=False).mismatch


@pytest.mark.parametrize("spec", [BUILD, "sample_models.shapes:build"])
def test_wrapped_cuda_weights_load(model, spec):
    assert_same(model.state_dict(), load_model(Source(SAMPLES / "shapes_ddp.pt", spec)).module.state_dict())


@pytest.mark.parametrize("is_flat", [False, True])
def test_of_several_sets_the_average_is_proposed(tmp_path, model, is_flat):
    sets = {"model": model.state_dict(), "ema": {key: 2 * value for key, value in model.state_dict().items()}}
    value = {**prefixed("model.", sets["model"]), **prefixed("ema.", sets["ema"])} if is_flat else sets
    value["step"] = torch.ones(())
    assert asked(tmp_path, value, BUILD) == {"--key": "ema"}
    assert asked(tmp_path, value) == {"--key": "ema", "--model": None}
    for key in ("model", "ema"):
        assert_same(dict(sets[key]), dict(loaded(tmp_path, value, BUILD, key=key).module.state_dict()))


@pytest.mark.parametrize(
    ("outer", "online", "average"),
    [("", "", "ema."), ("state_dict", "", "ema.module."), ("", "module.", "module.ema.")],
)
def test_a_model_and_the_average_among_its_own_keys_each_have_a_key(tmp_path, model, outer, online, average):
    own = dict(model.state_dict())
    doubled = {key: 2 * value for key, value in own.items()}
    holder = average.removesuffix("module.")
    state = prefixed(online, own) | prefixed(average, doubled) | {f"{holder}n_averaged": torch.tensor(3)}
    value = {outer: state} if outer else state
    key = asked(tmp_path, value, BUILD)["--key"]
    assert_same(doubled, dict(loaded(tmp_path, value, BUILD, key=key).module.state_dict()))
    result = loaded(tmp_path, value, BUILD, key=outer)
    assert_same(own, dict(result.module.state_dict()))
    assert codes(result) == ["keys-set-aside"]
    assert [each.name for (each,) in result.saved.values()] == [
        f"{outer}.{online}{layer.name}".lstrip(".") for layer in result.layers
    ]


def test_a_library_model_is_recognised_beside_its_average(tmp_path):
    model = library_model(SMALL)
    value = model.state_dict() | prefixed("ema.", library_model(SMALL).state_dict())
    assert asked(tmp_path, value) == {"--key": "ema", "--model": SMALL}
    assert_computes_the_same(loaded(tmp_path, value, "auto", key="").module, model)


def test_a_model_that_holds_both_copies_needs_no_key(tmp_path, code):
    own = code("""
        def pair(seed):
            return nn.ModuleDict({"net": nn.BatchNorm1d(2), "ema": nn.BatchNorm1d(2)})
        def holder():
            return nn.ModuleDict({"net": nn.PReLU(), "ema": nn.ModuleDict({"net": nn.PReLU()})})
        """)
    assert asked(tmp_path, own.pair(0).state_dict(), "net.py:pair") == {"--model-arg seed": None}
    state = own.holder().state_dict()
    for key in (None, ""):
        assert_same(state, loaded(tmp_path, state, "net.py:holder", key=key).module.state_dict())


def test_a_fault_in_the_code_is_not_taken_for_one_of_the_key(tmp_path, model):
    value = prefixed("model.", model.state_dict()) | prefixed("ema.", model.state_dict())
    with pytest.raises(SbnconvError, match=r"absent\.py"):
        loaded(tmp_path, value, "absent.py")


def test_a_prefix_on_every_key_is_taken_off(tmp_path, model):
    result = loaded(tmp_path, nn.ModuleDict({"net": model}).state_dict(), BUILD)
    assert_same(model.state_dict(), result.module.state_dict())
    assert codes(result) == ["wrapper-left-out"]


def test_a_prefix_on_some_keys_is_named_and_the_remedy_works(tmp_path, model):
    whole = nn.DataParallel(nn.ModuleDict({"net": model, "top": nn.Linear(4, 2)}))
    value = {"state_dict": whole.state_dict()}
    assert "--key state_dict.module.net" in mismatch_of(tmp_path, value).remedy
    assert_computes_the_same(loaded(tmp_path, value, BUILD, key="state_dict.module.net").module, model)


def test_another_classifier_is_named(tmp_path, model):
    mismatch = mismatch_of(tmp_path, model.state_dict(), model_args={"num_classes": 9})
    assert mismatch.misshapen["head.out.weight"] == ((4, 32), (9, 32))
    assert "num_classes=4" in mismatch.remedy


@pytest.mark.parametrize("with_metadata", [True, False])
def test_a_missing_counter_is_judged_as_torch_does(tmp_path, model, with_metadata):
    state = model.state_dict() if with_metadata else dict(model.state_dict())
    del state["stem.bn.num_batches_tracked"]
    assert mismatch_of(tmp_path, state).missing == ["stem.bn.num_batches_tracked"] * with_metadata


@pytest.mark.parametrize("is_whole", [False, True])
def test_pruning_masks_are_applied(tmp_path, model, is_whole):
    prune.l1_unstructured(model.stem.conv, "weight", 0.5)
    prune.random_unstructured(model.block1.bn, "bias", 0.5)
    result = loaded(tmp_path, model if is_whole else model.state_dict(), BUILD)
    assert_computes_the_same(result.module, model)
    assert result.notes == []


@pytest.mark.parametrize(
    "key",
    [
        "total_ops",
        "module.stem.total_params",
        "module.stem.bn._tmp_running_mean",
        "n_averaged",
        "loss.weight",
    ],
)
def test_keys_that_cannot_affect_the_outputs_are_set_aside(tmp_path, model, key):
    result = loaded(tmp_path, prefixed("module.", model.state_dict()) | {key: torch.ones(4)}, BUILD)
    assert_same(model.state_dict(), result.module.state_dict())
    assert codes(result) == ["keys-set-aside"]


def test_old_instance_norm_statistics_are_not(tmp_path, code):
    own = code(
        "def build(tracks=False):\n    return nn.Sequential(nn.InstanceNorm2d(3, 1e-5, 0.1, True, tracks))"
    )
    state = {key: value for key, value in own.build(True).state_dict().items() if "batches" not in key}
    mismatch = mismatch_of(tmp_path, state, "net.py:build")
    assert mismatch.unexpected == ["0.running_mean", "0.running_var"]
    assert "track_running_stats=True" in mismatch.remedy


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_reparametrised_weight_is_not_blamed_on_an_argument(tmp_path, code, norm):
    own = code("def build(act='ReLU'):\n    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))")
    model = own.build()
    norm(model[0])
    with pytest.raises(SbnconvError, match="weight norm or spectral norm"):
        loaded(tmp_path, model.state_dict(), "net.py:build")


def test_a_whole_model_shows_its_layers_settings(tmp_path, model):
    assert loaded(tmp_path, nn.DataParallel(model), BUILD).notes == []
    model.stem.bn.eps, model.block1.conv.stride = 1e-2, (1, 1)
    result = loaded(tmp_path, nn.DataParallel(model), BUILD)
    assert_computes_the_same(result.module, model)
    assert codes(result) == ["saved-settings"]
    model.stem.act = nn.SiLU()
    with pytest.raises(SbnconvError, match=r"SiLU at stem\.act"):
        loaded(tmp_path, model, BUILD)


def test_also_its_pooling_and_an_activation_of_the_owner_s(tmp_path, code):
    own = code("def build():\n    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(2), nn.ReLU())")
    model = own.build()
    model[1] = nn.MaxPool2d(3)
    assert_computes_the_same(loaded(tmp_path, model, "net.py:build").module, model)
    model[2] = pytest.importorskip("timm.layers.activations").Swish()
    with pytest.raises(SbnconvError, match="Swish at 2"):
        loaded(tmp_path, model, "net.py:build")


def folded(model):
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (name, conv), (after, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                parent.add_module(name, fuse_conv_bn_eval(conv, norm))
                parent.add_module(after, nn.Identity())
    return model


def test_folded_weights_are_called_that(tmp_path, model):
    assert mismatch_of(tmp_path, folded(model).state_dict()).remedy == FOLDED
    whole = load(SAMPLES / "shapes.pt").state_dict()
    assert mismatch_of(tmp_path, {k: v for k, v in whole.items() if "stem.bn" not in k}).remedy != FOLDED
    for spec in (None, SMALL):
        with pytest.raises(SbnconvError, match=FOLDED):
            loaded(tmp_path, folded(library_model(SMALL)).state_dict(), spec)


def test_observers_that_take_on_a_shape(tmp_path, code):
    model = code("""
        from torch.ao import quantization
        def prepared():
            model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
            model.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
            return quantization.prepare_qat(model)
        """).prepared()
    model(torch.randn(2, 3, 4, 4))
    assert_same(
        model.state_dict(), loaded(tmp_path, model.state_dict(), "net.py:prepared").module.state_dict()
    )


def test_extra_state_and_a_load_of_its_own(tmp_path, code):
    model = code("""
        class Scaled(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.settings = {}
            def get_extra_state(self):
                return self.settings
            def set_extra_state(self, state):
                self.settings = state
            def load_state_dict(self, state):
                super().load_state_dict({key.replace("old_", ""): value for key, value in state.items()})
        """).Scaled()
    model.settings = {"scale": [1, 2]}
    state = model.state_dict()
    state["old_bias"] = state.pop("bias")
    result = loaded(tmp_path, state, "net.py").module
    assert result.settings == {"scale": [1, 2]}
    assert torch.equal(result.bias, model.bias)

"""Files that hold only a part of a model are called what they are."""

import json

import pytest
import safetensors.torch
import torch

from tests.checkpoint.files import small_model
from tests.helpers import cli_error, cli_json, save

LORA = {f"base_model.model.0.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}


def zero_checkpoint(stage):
    model = small_model()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    emptied = {name: torch.empty(0) for name in shapes if stage == 3}
    return {"module": model.state_dict() | emptied, "param_shapes": [shapes], "ds_version": "0.16.0"}


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (zero_checkpoint(3), "zero-shard"),
        ({"optimizer_state_dict": {"zero_stage": 3, "fp32_flat_groups": [torch.ones(9)]}}, "zero-shard"),
        (zero_checkpoint(2), None),
        ({"state_dict": LORA}, "adapter"),
        (LORA | {"base_model.model.head.weight": torch.ones(2, 2)}, "adapter"),
        ({"lora_unet_0.lora_down.weight": torch.ones(2, 2), "lora_unet_0.alpha": torch.ones(())}, "adapter"),
        (LORA | {"base_model.model.0.base_layer.weight": torch.ones(2, 2)}, None),
        (small_model().state_dict() | {"0.lora_A": torch.ones(2, 2)}, None),
        ({"flora_head.weight": torch.ones(2, 2)}, None),
    ],
)
def test_a_fragment_is_healthy_but_makes_no_model(tmp_path, content, kind):
    path = save(content, tmp_path / "in.pt")
    codes = cli_json("audit", path, "--strict")["note_codes"]
    assert {"zero-shard", "adapter"} & {*codes} == {kind} - {None}
    if kind:
        assert kind.removeprefix("zero-") in cli_error("export", "--onnx", path).removeprefix(
            f"sbnconv: {path}"
        )


def test_the_statistics_of_a_zero_shard_are_checked(tmp_path):
    content = zero_checkpoint(3)
    content["module"]["1.running_var"][0] = -1
    (finding, *_) = cli_json("audit", save(content, tmp_path / "in.pt"), status=1)["findings"]
    assert (finding["rule"], finding["where"]) == ("negative-variance", ["module.1.running_var"])


def test_a_peft_folder_of_any_method(tmp_path):
    safetensors.torch.save_file(
        {"prompt_embeddings": torch.ones(2, 2)}, tmp_path / "adapter_model.safetensors"
    )
    assert "adapter" in cli_json("audit", tmp_path)["note_codes"]


@pytest.mark.slow
def test_shards_that_lack_their_last_rank_are_checked_against_their_config(tmp_path):
    timm = pytest.importorskip("timm")
    state = timm.create_model("test_resnet", num_classes=10).state_dict()
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_resnet", "num_classes": 10}))
    head = ["fc.bias", "fc.weight"]
    for rank, expected in enumerate(([head], [])):
        pieces = {key: value.chunk(2)[rank] if key in head else value for key, value in state.items()}
        starts = {key: [5 * rank * (key in head), 0, 0, 0][: value.ndim] for key, value in state.items()}
        places = json.dumps({key: {"saved_offsets": start} for key, start in starts.items()})
        path = tmp_path / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        safetensors.torch.save_file(pieces, path, {"DCP_SHARDING_INFO": places})
        report = cli_json("audit", tmp_path, status=1 - rank)
        assert [
            sorted(each["where"]) for each in report["findings"] if each["severity"] == "error"
        ] == expected
        assert "may-be-incomplete" not in report["note_codes"]

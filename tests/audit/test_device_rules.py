import copy
import pickle
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import sbnconv
from tests.audit.support import BN, absent, faults, found, images, paste, save_on, tensors, trained
from tests.helpers import SAMPLES, cli_error, cli_json, load, save

pytestmark = pytest.mark.slow


def stepped(model, optimizer_class=torch.optim.Adam):
    optimizer = optimizer_class(model.parameters())
    model(images()).sum().backward()
    optimizer.step()
    return optimizer


def state_of(optimizer, *names):
    return [state[name] for state in optimizer.state.values() for name in names]


def on_first_gpu(model):
    """DataParallel as it is built where there are GPUs."""
    wrapper = nn.DataParallel(model.cpu())
    wrapper.module.cpu()
    wrapper.device_ids, wrapper.src_device_obj = [0, 1], torch.device("cuda", 0)
    return wrapper


class TestMixedDevices:
    @pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict], ids=["pickled", "state_dict"])
    def test_names_the_layer_left_on_the_cpu(self, model, file, form):
        save_on({"net": form(model)}, file, "cuda:0", cpu=tensors(model.head.bn))
        finding = found(file, "mixed-devices")
        assert (finding.severity, finding.where) == ("error", [f"net.head.bn.{role}" for role in BN])
        repaired = sbnconv.audit(paste(finding))
        assert (repaired.ok, repaired.devices) == (True, {"cuda:0": 26})

    def test_the_minority_may_be_on_the_accelerator(self, model, file):
        save_on(model, file, mps_0=tensors(model.head.out))
        finding = found(file, "mixed-devices")
        assert finding.where == ["head.out.weight", "head.out.bias"]
        assert torch.equal(load(paste(finding))(images()), model(images()))

    def test_the_remedy_does_not_take_random_state_to_the_gpu(self, model, file):
        state = torch.get_rng_state()
        save_on({"model": model, "rng": state}, file, "cuda:0", cpu=[state, *tensors(model.head.out)])
        repaired = sbnconv.audit(paste(found(file, "mixed-devices")))
        assert repaired.ok
        assert repaired.devices["cpu"] == 1

    def test_the_remedy_keeps_a_mixture_of_classes(self, model, file):
        sbnconv.convert(model, include=["stem"])
        repaired = load(paste(found(save_on(model, file, cuda_0=tensors(model.head.out)), "mixed-devices")))
        assert [type(each) for each in repaired.modules()] == [type(each) for each in model.modules()]

    def test_a_counter_alone_is_enough(self, model, file):
        save_on(model.state_dict(), file, "cuda:0", cpu=[model.stem.bn.num_batches_tracked])
        assert found(file, "mixed-devices").where == ["stem.bn.num_batches_tracked"]

    def test_torch_fails_on_a_layer_left_behind(self, model):
        model.to("meta").head.bn.to_empty(device="cpu")
        with pytest.raises(RuntimeError, match="device"):
            model(images().to("meta"))

    def test_whole_layers_on_two_gpus_are_a_warning(self, model, file):
        save_on(model, file, "cuda:0", cuda_1=tensors(model.head))
        finding = found(file, "mixed-devices")
        assert finding.severity == "warning"
        assert finding.where == [f"head.{key}" for key in model.head.state_dict()]

    def test_one_layer_on_two_gpus_is_an_error(self, model, file):
        save_on(model, file, "cuda:0", cuda_1=[model.stem.bn.running_var, *tensors(model.head)])
        finding = found(file, "mixed-devices")
        assert (finding.severity, finding.where) == ("error", ["stem.bn.running_var"])

    def test_each_set_is_judged_alone(self, model, file):
        ema, state = trained(), torch.get_rng_state()
        best = {"runs/epoch=1.ckpt": torch.tensor(0.3), "runs/epoch=2.ckpt": torch.tensor(0.2)}
        content = {"model": model.state_dict(), "ema": ema.state_dict(), "rng": state, "best": best}
        save_on(content, file, "cuda:0", cpu=[*tensors(ema), state, best["runs/epoch=1.ckpt"]])
        assert faults(file) == []

    def test_a_table_of_scores_is_not_a_set_of_weights(self, model, file):
        save({"state_dict": model.state_dict(), "best": {"epoch=1.ckpt": torch.tensor(0.3)}}, file)
        cli_json("audit", file, "--model", f"{SAMPLES / 'shapes.py'}:build")

    def test_a_copy_and_bookkeeping_may_share_the_state_dict(self, model, file):
        both = nn.ModuleDict({"model": model, "model_ema": trained()})
        extras = {"rng_state": torch.get_rng_state(), "step": torch.tensor(7)}
        save_on(both.state_dict() | extras, file, "cuda:0", cpu=[*tensors(both.model_ema), *extras.values()])
        assert faults(file) == []

    def test_torchs_averaged_model_counts_on_the_cpu(self, model, file):
        averaged = torch.optim.swa_utils.AveragedModel(model)
        assert faults(save_on(averaged, file, "cuda:0", cpu=[averaged.n_averaged])) == []

    def test_a_block_that_is_only_called_ema_is_not_a_copy(self, model, file):
        model.ema = nn.Conv2d(5, 5, 1)
        save_on(model, file, "cuda:0", cpu=tensors(model.ema))
        assert found(file, "mixed-devices").where == ["ema.weight", "ema.bias"]


class TestUnexpectedDevice:
    @pytest.mark.parametrize(("expected", "status"), [("cuda", 0), ("cuda:1", 0), ("cuda:0", 1), ("cpu", 1)])
    def test_expect_device(self, model, file, expected, status):
        save(model.state_dict(), file, "cuda:1")
        report = cli_json("audit", file, "--expect-device", expected, status=status)
        where = [f["where"] for f in report["findings"] if f["rule"] == "unexpected-device"]
        assert where == [list(model.state_dict())] * status

    def test_a_copy_on_the_cpu_is_let_off_unless_it_is_asked_for(self, model, file):
        save_on({"model": model, "ema": trained()}, file, cuda_0=tensors(model))
        cli_json("audit", file, "--expect-device", "cuda")
        cli_json("audit", file, "--expect-device", "cuda", "--key", "ema", status=1)

    def test_a_format_without_devices_says_so(self, model, file):
        save_file(model.state_dict(), file)
        assert "records no device" in " ".join(cli_json("audit", file, "--expect-device", "cuda")["notes"])

    def test_a_wrong_device_name_is_refused(self, model, file):
        assert "fast" in cli_error("audit", save(model, file), "--expect-device", "fast")
        cli_json("audit", save(model, file, "cuda:1"), "--expect-device", "GPU")

    def test_data_parallel_needs_its_first_device(self, model, whole):
        wrapper = on_first_gpu(model)
        finding = found(whole(nn.Sequential(nn.Linear(1, 1), wrapper)), "unexpected-device")
        assert finding.where == [f"1.{key}" for key in wrapper.state_dict()]
        with pytest.raises(RuntimeError, match="found one of them on device: cpu") as error:
            wrapper(images())
        assert finding.message.split('"')[1] in str(error.value)

    def test_data_parallel_on_its_first_device(self, model, file):
        assert faults(save(on_first_gpu(model), file, "cuda:0")) == []
        assert faults(save(on_first_gpu(model), file, "cuda:1")) == ["unexpected-device"]

    def test_one_cause_under_data_parallel_is_one_finding(self, model, file):
        def errors(*flags):
            findings = cli_json("audit", file, *flags, status=1)["findings"]
            return [finding["rule"] for finding in findings if finding["severity"] == "error"]

        save_on(on_first_gpu(model), file, "cuda:0", cpu=tensors(model.head.bn))
        assert errors() == ["mixed-devices"]
        assert errors("--ignore", "mixed-devices") == ["unexpected-device"]
        save(on_first_gpu(model), file)
        assert errors("--expect-device", "cuda") == ["unexpected-device"]
        # Moving the strays to the rest would not be enough.
        save_on(on_first_gpu(model), file, "cuda:1", cpu=tensors(model.head.bn))
        assert errors() == ["mixed-devices", "unexpected-device"]


class TestMetaTensor:
    def test_hit(self, model, any_form):
        model.head.out.to("meta")
        source = any_form(model)
        assert faults(source) == ["meta-tensor"]
        finding = found(source, "meta-tensor")
        assert finding.where == ["head.out.weight", "head.out.bias"]
        with pytest.raises(RuntimeError, match="Cannot copy out of meta tensor"):
            trained().load_state_dict(model.state_dict())
        paste(finding, model=model, real_weights=trained().state_dict())
        assert torch.equal(model(images()), trained()(images()))

    def test_a_meta_tensor_beside_the_weights_is_no_fault(self, model, file):
        assert faults(save({"model": model, "example": torch.empty(1, 3, device="meta")}, file)) == []


class TestSavedOnAccelerator:
    @pytest.mark.parametrize("to", [None, "sync", "torch-sync"])
    def test_the_remedy_moves_the_tensors_and_keeps_the_classes(self, model, tmp_path, to):
        model = sbnconv.convert(model, to=to) if to else model
        file = save(model, tmp_path / "it's a $model.pt", "cuda:99")
        with pytest.raises(RuntimeError, match="map_location"):
            load(file)
        rescued = load(paste(found(file, "saved-on-accelerator")))
        assert [type(each) for each in rescued.modules()] == [type(each) for each in model.modules()]
        assert torch.equal(rescued(images()), model(images()))

    def test_a_plain_pickle_has_no_map_location(self, model, file):
        with mock.patch("torch.serialization.location_tag", return_value="cuda:99"):
            file.write_bytes(pickle.dumps(model.state_dict()))
        finding = found(file, "saved-on-accelerator")
        assert "map_location" not in finding.message + finding.remedy
        trained().load_state_dict(torch.load(paste(finding)))

    def test_a_file_from_the_cpu(self, model, file):
        assert absent(save(model, file), "saved-on-accelerator")


class TestOptimizerPlacement:
    @pytest.mark.parametrize("whole_objects", [False, True])
    def test_state_apart_from_its_parameters(self, model, file, whole_objects):
        optimizer = stepped(model)
        content = {"model": model, "optimizer": optimizer}
        content = content if whole_objects else {key: value.state_dict() for key, value in content.items()}
        save_on(content | {"ema": trained()}, file, cuda_0=tensors(model))
        assert faults(file) == ["optimizer-placement"]
        assert found(file, "optimizer-placement").where == [
            f"optimizer.state.{number}.{name}"
            for number in range(len(optimizer.state))
            for name in ("exp_avg", "exp_avg_sq")
        ]

    @pytest.mark.parametrize("pickled", [False, True])
    def test_weights_copied_to_the_cpu_beside_a_state_dict_that_was_not(self, model, file, pickled):
        optimizer = stepped(model)
        state = state_of(optimizer, "exp_avg", "exp_avg_sq")
        content = {"model": model if pickled else model.state_dict(), "optimizer": optimizer.state_dict()}
        assert faults(save_on(content, file, cuda_0=state)) == []
        # The optimizer itself keeps its state where it was saved.
        assert faults(save_on({"model": model, "optimizer": optimizer}, file, cuda_0=state)) == [
            "optimizer-placement"
        ]

    @pytest.mark.parametrize("pickled", [False, True])
    def test_tensors_at_any_depth_and_in_the_groups(self, model, file, pickled):
        optimizer = stepped(model)
        factors, numerator, rate = [torch.eye(3), torch.eye(5)], torch.ones(1), torch.ones(1)
        next(iter(optimizer.state.values()))["shampoo"] = {"factors": factors}
        optimizer.param_groups[0] |= {"numerator": numerator, "lr": rate, "total": torch.tensor(1.0)}
        content = {"model": model, "optimizer": optimizer}
        content = content if pickled else {key: value.state_dict() for key, value in content.items()}
        host = [rate, optimizer.param_groups[0]["total"]]
        assert faults(save_on(content, file, "cuda:0", cpu=host)) == []
        save_on(content, file, "cuda:0", cpu=[*host, factors[1], numerator])
        assert found(file, "optimizer-placement").where == [
            "optimizer.state.0.shampoo.factors.1",
            "optimizer.param_groups.0.numerator",
        ]

    def test_split_state_without_any_weights(self, model, file):
        optimizer = stepped(model)
        save_on(optimizer.state_dict(), file, "cuda:0", cpu=state_of(optimizer, "exp_avg", "exp_avg_sq")[:2])
        assert faults(file) == ["optimizer-placement"]
        assert found(file, "optimizer-placement").where == ["state.0.exp_avg", "state.0.exp_avg_sq"]

    @pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.NAdam, torch.optim.Adafactor])
    def test_scalars_belong_on_the_cpu(self, model, file, optimizer_class):
        optimizer = stepped(model, optimizer_class)
        scalars = [value for state in optimizer.state.values() for value in state.values() if not value.dim()]
        content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        assert faults(save_on(content, file, "cuda:0", cpu=scalars)) == []

    def test_torch_fails_and_the_remedy_works(self, model, file):
        optimizer = stepped(model)
        save_on({"model": model, "optimizer": optimizer}, file, cuda_0=tensors(model))
        # Move the parameters and leave the state, with meta standing in for a GPU.
        for parameter in model.parameters():
            parameter.grad = None
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty_like(parameter, device="meta")))
            parameter.grad = torch.empty_like(parameter)
        with pytest.raises(RuntimeError, match="device"):
            copy.copy(optimizer).step()
        paste(found(file, "optimizer-placement"), optimizer=optimizer)
        optimizer.step()
        assert {state.device.type for state in state_of(optimizer, "exp_avg")} == {"meta"}

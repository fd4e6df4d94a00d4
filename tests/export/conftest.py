import functools

import pytest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture(scope="package", autouse=True)
def _exporter_tables_built_once():
    """torch builds its tables of operators anew for each export, which is most of a small model's time."""
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        )
        operators = functools.cache(utils._collect_all_valid_cia_ops_for_namespace)
        patch.setattr(utils, "_collect_all_valid_cia_ops_for_namespace", lambda each: set(operators(each)))
        yield

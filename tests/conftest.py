import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import sbnconv  # noqa: F401  It turns telemetry off before any test imports onnxruntime.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The suite runs as parallel workers, which would otherwise each start a thread per core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def public_checkpoints():
    """The folder of public checkpoints that docs/development.md lists."""
    folder = os.environ.get("SBNCONV_TEST_CHECKPOINTS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SBNCONV_TEST_CHECKPOINTS does not name a folder of public checkpoints")
    return Path(folder)


@pytest.fixture(scope="session")
def hub_folder():
    """Gives a local folder with the config and weights of a Hugging Face model."""
    hub = pytest.importorskip("huggingface_hub")

    def fetch(name):
        reason = None
        for local_only in (True, False):
            try:
                files = [
                    hub.hf_hub_download(name, file, local_files_only=local_only, etag_timeout=10)
                    for file in ("config.json", "model.safetensors")
                ]
                return Path(files[0]).parent
            except Exception as error:
                reason = type(error).__name__
        return pytest.skip(f"{name} cannot be downloaded ({reason})")

    return fetch

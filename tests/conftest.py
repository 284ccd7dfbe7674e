import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest

pytest_plugins = ["tests.support.browser"]

with suppress(ImportError):  # the CUDA tests need only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")

# Set before any library loads, and inherited by every process that a test starts.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",  # so that not even a fault can reach wandb's server
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    TOKENIZERS_PARALLELISM="false",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
)
os.environ.pop("WANDB_API_KEY", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    for name in ("GENEXP_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("GENEXP_REFERENCE_DATA")
    if not folder:
        pytest.skip("set GENEXP_REFERENCE_DATA to the folder of public reference data")
    return Path(folder).resolve()


@pytest.fixture
def simulated_gpu():
    """The simulated device of a `cuda_sim` test, with its counts at zero. A test may change its settings."""
    from tests import simulated_cuda

    device = simulated_cuda.installed()
    settings = device.memory_gb, device.dry, device.gpus
    gc.collect()  # Earlier tests' tensors would count as memory in use.
    device.reset()
    yield device
    device.memory_gb, device.dry, device.gpus = settings


def pytest_collection_modifyitems(config, items):
    """`cuda_sim` tests run only under `python -m tests.simulated_cuda`, which sets this variable."""
    if "SIMULATED_CUDA" not in os.environ:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda_sim")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda_sim")]


def pytest_collection_finish():
    gc.freeze()  # The libraries are loaded by now, and every full collection would walk their millions of objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and os.environ.get("GENEXP_TEST_DEVICE") != "cpu":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")

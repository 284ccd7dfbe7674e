"""A simulated CUDA device inside a CPU build of torch. See README.md."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tests.simulated_cuda.device import Device

_installed: list[Device] = []


def install(memory_gb: float = 80, dry: bool = False, gpus: int = 1) -> Device:
    """Call this before anything asks torch about CUDA. A later call changes the settings of the same device."""
    device = _patched()
    device.memory_gb, device.dry, device.gpus = memory_gb, dry, gpus
    return device


def installed() -> Device:
    """The device as it is, for code that runs under `python -m tests.simulated_cuda`."""
    import torch  # noqa: F401  which installs it there

    if not _installed:
        raise RuntimeError("there is no simulated device. Call install(), or use `python -m tests.simulated_cuda`.")
    return _installed[0]


@functools.cache
def _patched() -> Device:
    from tests.simulated_cuda import collectives, cuda_api, driver, operators
    from tests.simulated_cuda.device import device

    for part in (driver, operators, cuda_api, collectives):
        part.install()
    _installed.append(device)
    return device

"""On PYTHONPATH under `python -m tests.simulated_cuda`. Installs the device as soon as a process has imported torch."""

import atexit
import importlib.machinery
import json
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))

from tests import simulated_cuda
from tests.simulated_cuda import driver

_SETTINGS = json.loads(os.environ.get("SIMULATED_CUDA", "{}"))


def _report(device):
    if device.launches:
        print(f"simulated_cuda, process {os.getpid()}: {device}", file=sys.stderr, flush=True)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        atexit.register(_report, simulated_cuda.install(**_SETTINGS))


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if spec := importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None:
            spec.loader = _Loader(name, spec.origin)
        return spec


driver.install()
sys.meta_path.insert(0, _Finder)

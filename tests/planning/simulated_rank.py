"""Rank 0 of a real job on the simulated device, in a dry run. It writes the peak of its first two steps to a file."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import Mock

import torch

from tests import simulated_cuda

# Under `make cuda-sim`, importing torch has installed the device already, and this changes its settings.
device = simulated_cuda.install(memory_gb=1000, dry=True)

import transformers  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook  # noqa: E402

from genexp.app import lifecycle, worker  # noqa: E402
from genexp.app.watchdog import Watchdog  # noqa: E402
from genexp.models import building  # noqa: E402
from genexp.runs.config import parse_config  # noqa: E402
from genexp.runs.folder import RunFolder  # noqa: E402
from genexp.training.trainer import RunTrainer  # noqa: E402


class WritePeak(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 0:
            device.reset()  # The whole model was built on the device, where a real job loads a layer at a time.

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:  # The second step is the first that has the optimizer's state from its start.
            Path(sys.argv[1], "peak_gb").write_text(str(device.peak_bytes / 2**30))
            os._exit(0)


def build_on_the_device(auto_class, config, options, blueprint):
    """There are no weights to read, and a dry device's tensors take no memory on the host."""
    with torch.device("cuda"):
        model = auto_class.from_config(config, **options)
    model.missing_weights = []
    return model


class SilentDDP(torch.nn.parallel.DistributedDataParallel):
    """The fake process group's all-reduce returns nothing that DDP can use. The buckets stay as they are."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_comm_hook(None, noop_hook)
        self.logger = Mock()  # The real one times the GPU, which a CPU build of torch has no code for.


def main(folder):
    torch.nn.parallel.DistributedDataParallel = SilentDDP
    # With CPU offload a dry run's gradients are uninitialised memory, which genexp would take for divergence.
    RunTrainer._get_grad_norm = transformers.Trainer._get_grad_norm
    building._from_pretrained = build_on_the_device
    building.untrained_tokens = lambda *_: []
    values = json.loads((folder / "job.json").read_text())
    values["trainer"]["callbacks"] = [{"_target_": "__main__.WritePeak"}]
    config = parse_config(values)
    run = RunFolder(folder / "run")
    with lifecycle.open_run(lifecycle.Job(values=values, folder=run, overrides=[], sweep=None), config):
        if "SIMULATED_CUDA_FAKE_RANKS" in os.environ:
            worker._join_group(config, "cuda", store=None)
        worker._execute(config, values, run, "cuda", Watchdog(run, 0, None, config.launch.timeout))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

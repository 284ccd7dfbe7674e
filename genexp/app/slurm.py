"""SLURM resources for a sweep's jobs, where the user has left those settings of Hydra's submitit launcher unset."""

import subprocess
from contextlib import suppress

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, read_write

_CPUS_PER_RANK = 4
_REQUEUES = 20
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres")


def request_resources(config: DictConfig) -> None:
    """Fill in the launcher's GPUs, CPUs and requeues. All jobs get the same request, so it suits the largest."""
    launcher = config.hydra.launcher
    if not str(launcher.get("_target_")).endswith("SlurmLauncher"):
        return
    additional_keys = {key.replace("-", "_") for key in launcher.additional_parameters}
    has_gpus, cores = _cluster()
    on_gpus = any(device == "cuda" or (device == "auto" and has_gpus) for device in _swept(config, "device"))
    usual_ranks = 1 if on_gpus or config.fsdp.strategy == "none" else 2
    ranks = max(nproc if isinstance(nproc, int) else usual_ranks for nproc in _swept(config, "nproc"))
    with read_write(launcher):
        if on_gpus and not any(launcher.get(key) is not None or key in additional_keys for key in (*_GPU_KEYS, "gpus")):
            launcher.gpus_per_node = ranks
        if launcher.cpus_per_task is None and launcher.cpus_per_gpu is None and "cpus_per_task" not in additional_keys:
            launcher.cpus_per_task = min(cores, ranks * _CPUS_PER_RANK if on_gpus else ranks)
        user_set_requeues = any("max_num_timeout" in override for override in config.hydra.overrides.hydra)
        if not launcher.max_num_timeout and not user_set_requeues:
            launcher.max_num_timeout = _REQUEUES


def _swept(config: DictConfig, key: str) -> list[object]:
    """Return every value that `launch.<key>` takes in the sweep."""
    for override in OverridesParser.create().parse_overrides(list(config.hydra.overrides.task)):
        if override.key_or_group == f"launch.{key}" and override.is_discrete_sweep():
            return list(override.sweep_iterator())
    return [config.launch.get(key, "auto")]


def _cluster() -> tuple[bool, int]:
    """Whether any node has a GPU, and the most cores that one has."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        listing = subprocess.check_output(["sinfo", "--noheader", "--exact", "--format=%c %G"], text=True, timeout=60)
        return "gpu" in listing, max(int(line.split()[0]) for line in listing.splitlines())
    return False, _CPUS_PER_RANK

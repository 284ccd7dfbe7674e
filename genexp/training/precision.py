"""Choosing a run's mixed-precision type, and warning of precision settings that are slow or lose updates."""

import logging

import torch

from genexp.runs.config import RunConfig

log = logging.getLogger(__name__)


def half_precision(config: RunConfig, device: torch.device) -> torch.dtype | None:
    """Return the type for mixed precision, or None where the model computes in its weights' own type."""
    if config.precision == "bf16" or config.trainer.get("bf16") or (config.precision == "auto" and _has_bf16(device)):
        return torch.bfloat16
    return torch.float16 if config.precision == "fp16" or config.trainer.get("fp16") else None


def advise(config: RunConfig, device: torch.device) -> None:
    """Warn of the costs of running without mixed precision."""
    if half_precision(config, device):
        return
    if config.precision is None and config.model.dtype == "float32" and _has_bf16(device):
        log.warning(
            "This GPU computes several times faster in bfloat16. Set precision=auto, or fp32 to stay as you are."
        )
    uses_adam = "adam" in str(config.trainer.get("optim") or "adamw")
    if config.mode == "train" and config.model.dtype != "float32" and uses_adam and not config.model.adapter:
        log.warning(
            "AdamW's small updates are rounded away in %s weights. Set `precision`, which trains float32 copies.",
            config.model.dtype,
        )


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

"""Mixed precision: choosing its type, applying it where autocast doesn't, and warning of settings that cost."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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


@contextmanager
def autocasting_experts(model: torch.nn.Module) -> Iterator[None]:
    """Within this context, a mixture's experts compute in autocast's type, as linear layers do.

    Autocast leaves out the grouped matrix product that they use. Without FSDP, which casts whole layers, most of such
    a model would run in float32.
    """
    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Experts"):
                hooks.enter_context(module.register_forward_pre_hook(_shadow_weights_with_casts))
                hooks.enter_context(module.register_forward_hook(_remove_casts, always_call=True))
        yield


def _shadow_weights_with_casts(experts: torch.nn.Module, _: object) -> None:
    # Python finds an instance's attribute before a module's parameter, and the gradient flows back through the cast.
    for name, weight in experts.named_parameters(recurse=False):
        if weight.dtype == torch.float32 and torch.is_autocast_enabled(weight.device.type):
            vars(experts)[name] = weight.to(torch.get_autocast_dtype(weight.device.type))


def _remove_casts(experts: torch.nn.Module, *_: object) -> None:
    for name, _weight in experts.named_parameters(recurse=False):
        vars(experts).pop(name, None)


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

"""The one place that replaces a module's `forward`, or asks whether someone else has.

For mixed precision, accelerate sets a wrapper on the instance that only adds autocast, and keeps the previous
method as `_original_forward`. A user's patch may lie under that wrapper or over it.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn

from genexp.core.wrappers import replaced


class EquivalentForward(functools.partial):
    """A `forward` of genexp's that computes what the class's own does, so the module doesn't count as customised."""


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within this context, calling the module runs `forward`. The module's hooks still run around it."""
    return replaced(module, forward=forward)


def has_instance_forward(module: nn.Module) -> bool:
    """Whether anyone, accelerate included, has set a `forward` on this module. An equivalent one doesn't count."""
    if "forward" not in vars(module):
        return False
    return not isinstance(module.forward, EquivalentForward) and not _is_trls_fused_head(module)


def _is_trls_fused_head(module: nn.Module) -> bool:
    """Whether `forward` is TRL's, set over the class's own. It calls that one unless it gets `fused_lm_head=True`."""
    function: Any = getattr(module.forward, "__func__", None)
    if not inspect.isfunction(function) or not function.__code__.co_qualname.startswith("add_fused_lm_head."):
        return False
    underneath = inspect.getclosurevars(function).nonlocals.get("original_forward")
    return getattr(underneath, "__func__", None) is type(module).forward


def has_autocast_wrapper(module: nn.Module) -> bool:
    """Whether accelerate has wrapped the module's `forward` in autocast."""
    return "_original_forward" in vars(module)


def patched_forward(model: nn.Module) -> Callable[..., Any] | None:
    """Return the `forward` that replaces the class's own, or None if there is none but accelerate's."""
    forward = vars(model).get("forward")
    if isinstance(getattr(forward, "__wrapped__", None), ConvertOutputsToFp32):
        forward = vars(model).get("_original_forward", forward)
    return None if getattr(forward, "__func__", None) is type(model).forward else forward


@contextmanager
def without_autocast_wrapper(model: nn.Module) -> Iterator[None]:
    """Within this context accelerate's wrapper is off the model. A user's patch stays in effect."""
    attributes = vars(model)
    if not has_autocast_wrapper(model):
        yield
        return
    patch = patched_forward(model)
    set_aside: dict[str, Any] = {}
    for name in ("forward", "_original_forward"):
        if name in attributes:
            set_aside[name] = attributes.pop(name)
    if patch:
        attributes["forward"] = patch
    try:
        yield
    finally:
        attributes.update(set_aside)

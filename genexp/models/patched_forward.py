"""Telling a `forward` that someone has set on a model from accelerate's, which only adds autocast.

accelerate sets its wrapper on the instance, and keeps what was there before as `_original_forward`. A patch may lie
under that wrapper or over it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn


def patched_forward(model: nn.Module) -> Callable[..., Any] | None:
    """Return the `forward` that replaces the class's own, or None if there is none but accelerate's."""
    forward = vars(model).get("forward")
    if isinstance(getattr(forward, "__wrapped__", None), ConvertOutputsToFp32):
        forward = vars(model).get("_original_forward", forward)
    return None if getattr(forward, "__func__", None) is type(model).forward else forward


@contextmanager
def without_autocast_wrapper(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model has a `forward` of its own only if it is patched."""
    attributes = vars(model)
    if "_original_forward" not in attributes:
        yield
        return
    patch = patched_forward(model)
    set_aside: dict[str, Any] = {
        name: attributes.pop(name) for name in ("forward", "_original_forward") if name in attributes
    }
    if patch:
        attributes["forward"] = patch
    try:
        yield
    finally:
        attributes.update(set_aside)

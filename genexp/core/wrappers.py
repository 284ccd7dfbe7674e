"""Reaching the model inside DDP, torch.compile and PEFT wrappers, and patching an object's attributes for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch.nn import DataParallel
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def unwrap(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model without its DDP and torch.compile wrappers. A PEFT wrapper stays."""
    if isinstance(model, DistributedDataParallel | DataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model


def base_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model inside a PEFT wrapper, or the model itself if it has none."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes on this instance, and restore what it had when the block ends."""
    instance_dict = vars(owner)
    originals = {name: instance_dict[name] for name in attributes if name in instance_dict}
    instance_dict.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del instance_dict[name]
        instance_dict.update(originals)

"""The model inside its wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torch.nn import DataParallel
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def unwrap(model: PreTrainedModel) -> PreTrainedModel:
    """Out of DDP and torch.compile. A PEFT wrapper stays."""
    if isinstance(model, DistributedDataParallel | DataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model


def base_of(model: PreTrainedModel) -> PreTrainedModel:
    """Out of a PEFT wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes on this one object, for a while."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)

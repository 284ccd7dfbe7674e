"""How many tokens a model can read at once, according to its config."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Most configs translate their own name to `max_position_embeddings`. These are the names that some don't translate:
# MPT's, Whisper's and LED's, and those of models that bring their own code.
_OTHER_NAMES = (
    "max_seq_len",
    "max_target_positions",
    "max_encoder_position_embeddings",
    "n_positions",
    "n_ctx",
    "seq_length",
    "max_seq_length",
    "max_sequence_length",
    "context_length",
    "model_max_length",
)

# These number their tokens from just after the padding token's id, so RoBERTa's 514 positions hold 512 tokens.
_COUNT_FROM_PADDING = frozenset(
    "camembert data2vec-text ibert longformer luke mpnet roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl "
    "xmod".split()
)


def declared_positions(config: PreTrainedConfig) -> int | None:
    """The config's own figure, or None if it states no limit."""
    # A saved config may carry keys that its architecture ignores, such as BLOOM's `seq_length` and T5's `n_positions`.
    parameters = inspect.signature(type(config)).parameters
    other_names = [name for name in _OTHER_NAMES if name in parameters]
    for name in ("max_position_embeddings", *other_names):
        positions = getattr(config, name, None)
        if isinstance(positions, int) and positions > 0:  # XLNet writes -1 for no limit
            return positions
    return None


def usable_positions(config: PreTrainedConfig) -> int | None:
    """The declared positions, less those that the architecture keeps for itself."""
    positions = declared_positions(config)
    if positions is None:
        return None
    if config.model_type in _COUNT_FROM_PADDING:
        return positions - (config.pad_token_id or 0) - 1
    if config.model_type == "prophetnet":  # It also looks one position ahead.
        return positions - (config.pad_token_id or 0) - 2
    return positions

"""What training teaches a model to write for a reference answer."""

from dataclasses import replace
from typing import NamedTuple

from genexp.codecs.causal import CausalCodec
from genexp.codecs.chat.turns import conversation_of
from genexp.codecs.codec import Codec
from genexp.data.example import Example

# An answer's tokens depend only on the text just before it, so this much of a prompt is tokenised with it.
_PROMPT_END_CHARACTERS = 24


class Taught(NamedTuple):
    text: str
    """The reference with all that the separator or the chat template puts around it."""
    tokens: list[int]
    """The tokens of that text, up to the one that the model stops with. They are not cut to any length."""


def taught_for(codec: Codec, example: Example, reference: str) -> Taught:
    if not isinstance(codec, CausalCodec):
        unlimited = replace(example, spec=replace(example.spec, too_long="truncate", max_length=None))
        tokens, _ = codec.target_ids(unlimited, reference, training=True)
        return Taught(reference, tokens)

    if example.messages:
        is_own_turn = example.answer and reference in example.references
        message = example.answer if is_own_turn else {"role": "assistant", "content": reference}
        turn = codec.chat.last_turn(conversation_of(example, message))  # type: ignore[arg-type]
        prompt, text = turn.context, turn.written
    else:
        prompt, text = codec.split_text(example, reference, training=True)
    prompt_end = prompt[-_PROMPT_END_CHARACTERS:]
    tokens = codec.continuation(example, prompt_end, codec.prompt_ids(example, prompt_end), text)
    return Taught(text, tokens if codec.eos_id is None else [*tokens, codec.eos_id])

"""Tokenising a conversation for a decoder-only model, with loss on what the assistant writes.

Every answer is trained after the prompt that it would get when served. Some templates rewrite earlier turns, as Qwen3's
does when it removes their `<think>` blocks. One conversation then becomes several sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from genexp.codecs.chat.fitting import shortened
from genexp.codecs.chat.template import Conversation
from genexp.codecs.chat.turns import ChatTemplate, Turn, conversation_of, trained_turns
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.data.conversations import Message
from genexp.data.example import Example

if TYPE_CHECKING:
    from genexp.codecs.chat.answers import AnswerReader

TURN_BY_TURN = "turn by turn"
"""The note on an extra sequence, which holds an earlier answer that the template rewrites in later prompts."""


class DecoderCodec(Protocol):
    """What `ChatSequences` needs from the codec that uses it. `CausalCodec` provides all of it."""

    chat: ChatTemplate
    answers: AnswerReader
    tokenizer: Any
    eos_id: int | None

    def tokenize(self, text: str) -> list[int]: ...

    def prompt_ids(self, example: Example, text: str) -> list[int]: ...

    def continuation(self, example: Example, prompt: str, prompt_ids: list[int], answer: str) -> list[int]: ...

    def must_cut(self, example: Example, length: int, limit: int) -> bool: ...

    def encoded(
        self, example: Example, ids: Sequence[int], labels: Sequence[int] | None = None, **more: Any
    ) -> Encoded: ...


class _Sequence(NamedTuple):
    context: Conversation
    """The turns before the sequence's last answer."""
    ids: list[int]
    labels: list[int] | None
    notes: tuple[str, ...]


class ChatSequences:
    """Encodes an example's conversation in at most `limit` tokens, shortening it if need be."""

    def __init__(self, codec: DecoderCodec) -> None:
        self._codec = codec
        self._chat = codec.chat

    def prompt(self, example: Example, limit: int) -> Encoded:
        """Return the prompt from which the model generates the next turn."""

        def encode(conversation: Conversation) -> list[_Sequence]:
            turn = self._chat.served(conversation)
            return [_Sequence(conversation, self._codec.prompt_ids(example, turn.context), None, turn.notes)]

        prompt = self._encode_to_fit(example, conversation_of(example), encode, limit)[0]
        return replace(prompt, notes=prompt.notes + self._codec.answers.check_round_trip(example))

    def answered(self, example: Example, answer: Message, limit: int, training: bool) -> list[Encoded]:
        """Return sequences that together put loss on every trained turn once. The last one ends with the last turn."""

        def encode(conversation: Conversation) -> list[_Sequence]:
            return self._cover_trained_turns(example, conversation, training)

        conversation = conversation_of(example, answer)
        trained = trained_turns(conversation.messages)
        if not trained:
            raise GenexpError(f"{example.origin}: every assistant turn has `weight` 0, so nothing carries loss")
        # What follows the last trained turn is never read, so it mustn't take that turn's room.
        return self._encode_to_fit(example, conversation.up_to(trained[-1] + 1), encode, limit)

    def choice(self, example: Example, text: str, limit: int) -> Encoded:
        """Return the conversation with `text` as its answer, and with labels on that answer alone."""

        def encode(conversation: Conversation) -> list[_Sequence]:
            turn = self._with_preamble_in_context(self._chat.last_turn(conversation))
            sequence, _ = self._sequence(example, conversation.up_to(-1), turn, {}, training=False)
            return [sequence]

        conversation = conversation_of(example, {"role": "assistant", "content": text})
        return self._encode_to_fit(example, conversation, encode, limit)[0]

    def _with_preamble_in_context(self, turn: Turn) -> Turn:
        """Move what the template writes before a choice, such as an empty `<think></think>`, out of the scored text."""
        marks = self._chat.reasoning
        _, after_reasoning = marks.split(turn.written, marks.is_open(turn.context))
        choice = after_reasoning or ""
        if marks.before_answer:
            choice = choice.lstrip().removeprefix(marks.before_answer)
        choice = choice.removeprefix(self._codec.answers.fixed_start(choice))
        return Turn(turn.context + turn.written.removesuffix(choice), choice, turn.notes)

    def _cover_trained_turns(self, example: Example, conversation: Conversation, training: bool) -> list[_Sequence]:
        """Make a sequence for the last turn that has no loss yet, and repeat until every trained turn has some."""
        remaining = trained_turns(conversation.messages)
        turns = {position: self._chat.last_turn(conversation.up_to(position + 1)) for position in remaining}
        sequences: list[_Sequence] = []
        while remaining:
            last = remaining.pop()
            context = conversation.up_to(last)
            # Labels can't be lined up across an image, whose tokens the processor fills in.
            earlier = {
                position: turns[position]
                for position in remaining
                if conversation.up_to(position).images == context.images
            }
            sequence, labelled = self._sequence(example, context, turns[last], earlier, training)
            if sequences:
                sequence = sequence._replace(notes=(*sequence.notes, TURN_BY_TURN))
            sequences.append(sequence)
            remaining = [position for position in remaining if position not in labelled]
        return sequences[::-1]

    def _sequence(
        self, example: Example, context: Conversation, turn: Turn, earlier: dict[int, Turn], training: bool
    ) -> tuple[_Sequence, list[int]]:
        """Return the sequence that ends with `turn`, and the positions of the `earlier` turns that it labels too."""
        context_ids = self._codec.prompt_ids(example, turn.context)
        answer_ids = self._answer_ids(example, turn, context_ids, training)
        context_labels, labelled = self._label_earlier_turns(turn.context, context_ids, earlier)
        notes = turn.notes
        for position in labelled:
            notes += earlier[position].notes
        return _Sequence(context, context_ids + answer_ids, context_labels + answer_ids, notes), labelled

    def _answer_ids(self, example: Example, turn: Turn, context_ids: list[int], training: bool) -> list[int]:
        codec = self._codec
        end_of_turn = self._chat.end_of_turn
        # No token reaches across a special token, so only the text from the last end of a turn is tokenised again.
        tail_start = turn.context.rfind(end_of_turn) if end_of_turn else 0
        if tail_start > 0:
            tail = turn.context[tail_start:]
            answer_ids = codec.continuation(example, tail, codec.tokenize(tail), turn.written)
        else:
            answer_ids = codec.continuation(example, turn.context, context_ids, turn.written)
        if training and not end_of_turn and codec.eos_id is not None and answer_ids[-1:] != [codec.eos_id]:
            answer_ids.append(codec.eos_id)
        return answer_ids

    def _label_earlier_turns(
        self, context: str, context_ids: list[int], earlier: dict[int, Turn]
    ) -> tuple[list[int], list[int]]:
        """Return the context's labels, and the positions of the earlier turns that have loss in them."""
        labels = [IGNORED_LABEL] * len(context_ids)
        spans = {}
        for position, turn in earlier.items():
            if span := self._chat.span_in(context, turn):
                spans[position] = span
        tokenizer = self._codec.tokenizer
        if not spans or not tokenizer.is_fast:
            return labels, []

        tokens = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens_before = {end: count for count, (_, end) in enumerate(tokens["offset_mapping"], 1)}
        labelled = []
        for position, (start, end) in spans.items():
            # If one token joins a turn to the text around it, that turn needs a sequence of its own.
            if start in tokens_before and end in tokens_before:
                turn_tokens = slice(tokens_before[start], tokens_before[end])
                labels[turn_tokens] = context_ids[turn_tokens]
                labelled.append(position)
        return labels, labelled

    def _encode_to_fit(
        self, example: Example, whole: Conversation, encode: Callable[[Conversation], list[_Sequence]], limit: int
    ) -> list[Encoded]:
        """Encode the conversation. If it is too long, `too_long` says whether to shorten it, only mark it, or raise."""
        sequences = encode(whole)
        cut = self._codec.must_cut(example, _longest(sequences), limit)
        if cut and example.spec.too_long != "skip":
            last = whole.messages[-1]
            last_length = len(self._codec.tokenize(last.get("reasoning_content", "") + last["content"]))
            spare_answer = last["role"] == "assistant" and last_length <= limit // 2
            shorter = shortened(whole, lambda candidate: _longest(encode(candidate)) <= limit, spare_answer)
            if shorter is None:
                raise GenexpError(
                    f"{example.origin}: {limit} tokens fit, too few even for the system turn, the tools, the calls and "
                    "the template's own tokens. Raise `max_length`, or set `too_long: skip`."
                )
            sequences = encode(shorter)
        return [
            self._codec.encoded(_with_context(example, context), ids, labels, cut=cut, notes=notes)
            for context, ids, labels, notes in sequences
        ]


def _longest(sequences: list[_Sequence]) -> int:
    return max((len(sequence.ids) for sequence in sequences), default=0)


def _with_context(example: Example, context: Conversation) -> Example:
    """Return the example with only the turns and images of `context`."""
    images = example.images[: context.images]
    return replace(example, messages=context.messages, image=next(iter(images), None), more_images=images[1:])

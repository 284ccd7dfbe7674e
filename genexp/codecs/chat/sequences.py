"""A conversation as a decoder's tokens, with loss on what the assistant writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from genexp.codecs.chat.fitting import shortened
from genexp.codecs.chat.template import Conversation
from genexp.codecs.chat.turns import Turn, conversation_of, trained_turns
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.data.conversations import Message
from genexp.data.example import Example

if TYPE_CHECKING:
    from genexp.codecs.causal import CausalCodec

TURN_BY_TURN = "turn by turn"
"""Notes a sequence for an earlier turn, which the rest of its conversation would have shown in another context."""


class _Sequence(NamedTuple):
    context: Conversation
    ids: list[int]
    labels: list[int] | None
    notes: tuple[str, ...]


class ChatSequences:
    def __init__(self, codec: CausalCodec) -> None:
        self._codec, self._chat = codec, codec.chat

    def prompt(self, example: Example, limit: int) -> Encoded:
        def encode(conversation: Conversation) -> list[_Sequence]:
            text, _, notes = self._chat.served(conversation)
            return [_Sequence(conversation, self._codec.prompt_ids(example, text), None, notes)]

        prompt = self._fitted(example, conversation_of(example), encode, limit)[0]
        return replace(prompt, notes=prompt.notes + self._codec.answers.check_round_trip(example))

    def answered(self, example: Example, answer: Message, limit: int, training: bool) -> list[Encoded]:
        """One sequence if the template keeps earlier turns as they were written, and otherwise as many as it takes."""

        def encode(conversation: Conversation) -> list[_Sequence]:
            waiting, sequences = trained_turns(conversation.messages), list[_Sequence]()
            turns = {at: self._chat.last_turn(conversation.up_to(at + 1)) for at in waiting}
            while waiting:
                last = waiting.pop()
                context = conversation.up_to(last)
                # Labels can't be lined up across an image, whose tokens the processor fills in.
                earlier = {at: turns[at] for at in waiting if conversation.up_to(at).images == context.images}
                sequence, held = self._sequence(example, context, turns[last], earlier, training)
                sequences.append(sequence._replace(notes=sequence.notes + (TURN_BY_TURN,) * bool(sequences)))
                waiting = [at for at in waiting if at not in held]
            return sequences[::-1]

        conversation = conversation_of(example, answer)
        if not (trained := trained_turns(conversation.messages)):
            raise GenexpError(f"{example.origin}: every assistant turn has `weight` 0, so nothing carries loss")
        # What follows the last trained turn is never read, so it mustn't take that turn's room.
        return self._fitted(example, conversation.up_to(trained[-1] + 1), encode, limit)

    def choice(self, example: Example, text: str, limit: int) -> Encoded:
        def encode(conversation: Conversation) -> list[_Sequence]:
            turn = self._chat.last_turn(conversation)
            # Such as an empty reasoning block, which is no part of the choice.
            rest = self._chat.reasoning.split(turn.written, self._chat.reasoning.is_open(turn.context))[1] or ""
            rest = rest.lstrip().removeprefix(marks) if (marks := self._chat.reasoning.before_answer) else rest
            rest = rest.removeprefix(self._codec.answers.fixed_start(rest))
            turn = Turn(turn.context + turn.written.removesuffix(rest), rest, turn.notes)
            return [self._sequence(example, conversation.up_to(-1), turn, {}, training=False)[0]]

        return self._fitted(example, conversation_of(example, {"role": "assistant", "content": text}), encode, limit)[0]

    def _sequence(
        self, example: Example, context: Conversation, turn: Turn, earlier: dict[int, Turn], training: bool
    ) -> tuple[_Sequence, list[int]]:
        """Also which of the earlier turns it holds."""
        codec = self._codec
        ids = codec.prompt_ids(example, turn.context)
        # No token reaches across a special one, so the turn's tokens depend only on what follows the last of those.
        tail = (
            turn.context[max(0, turn.context.rfind(self._chat.end_of_turn)) :]
            if self._chat.end_of_turn
            else turn.context
        )
        written = codec.continuation(example, tail, ids if tail == turn.context else codec.tokenize(tail), turn.written)
        if training and not self._chat.end_of_turn and codec.eos_id is not None and written[-1:] != [codec.eos_id]:
            written.append(codec.eos_id)
        labels, held = [IGNORED_LABEL] * len(ids), []
        spans = {at: span for at, each in earlier.items() if (span := self._chat.span_in(turn.context, each))}
        if spans and codec.tokenizer.is_fast:
            tokens = codec.tokenizer(turn.context, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ending_at = {end: count for count, (_, end) in enumerate(tokens["offset_mapping"], 1)}
            for at, (start, end) in spans.items():
                if start in ending_at and end in ending_at:  # or a token joins the turn to what is around it
                    labels[ending_at[start] : ending_at[end]] = ids[ending_at[start] : ending_at[end]]
                    held.append(at)
        notes = tuple(note for each in (turn, *(earlier[at] for at in held)) for note in each.notes)
        return _Sequence(context, ids + written, labels + written, notes), held

    def _fitted(
        self, example: Example, whole: Conversation, encode: Callable[[Conversation], list[_Sequence]], limit: int
    ) -> list[Encoded]:
        def longest(sequences: list[_Sequence]) -> int:
            return max((len(each.ids) for each in sequences), default=0)

        sequences = encode(whole)
        cut = self._codec.must_cut(example, longest(sequences), limit)
        if cut and example.spec.too_long != "skip":
            last = whole.messages[-1]
            answer = self._codec.tokenize(last.get("reasoning_content", "") + last["content"])
            spare = last["role"] == "assistant" and len(answer) <= limit // 2
            shorter = shortened(whole, lambda each: longest(encode(each)) <= limit, spare)
            if shorter is None:
                raise GenexpError(
                    f"{example.origin}: {limit} tokens fit, too few even for the system turn, the tools, the calls and "
                    "the template's own tokens. Raise `max_length`, or set `too_long: skip`."
                )
            sequences = encode(shorter)
        return [
            self._codec.encoded(_with_context(example, each.context), each.ids, each.labels, cut=cut, notes=each.notes)
            for each in sequences
        ]


def _with_context(example: Example, context: Conversation) -> Example:
    images = example.images[: context.images]
    return replace(example, messages=context.messages, image=next(iter(images), None), more_images=images[1:])

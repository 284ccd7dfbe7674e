"""Tokenising a preference pair: the prompt as evaluation has it, and two answers that continue those very tokens."""

from typing import NamedTuple

from genexp.codecs.audit import Audit
from genexp.codecs.causal import CausalCodec
from genexp.codecs.chat.turns import REASONING_IS_OFF, Turn, conversation_of
from genexp.data.example import Example

_EQUAL = "have the same `chosen` and `rejected`, and are left out"
_EQUAL_WHEN_CUT = "have answers that differ only beyond `max_length`, and are left out"
_OTHER_PROMPT = (
    "have an answer of several turns, whose start the chat template rewrites once more turns follow. They are left out"
)
_NO_REASONING = (
    "have reasoning, which the chat template's generation prompt turns off. They are left out. "
    "To keep them, set `template_args`, such as {enable_thinking: true}"
)


class EncodedPair(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]
    cut: bool


def encode_pair(example: Example, codec: CausalCodec, audit: Audit) -> EncodedPair | None:
    """Return the pair's tokens, or None if it is left out. `audit` gets the reason, and any other remark."""
    sides = [side for side in (example.chosen, example.rejected) if side]
    turns = [_chat_turn(side, codec) if example.messages else _plain_turn(side, codec) for side in sides]
    prompt_text = codec.prompt_text(example) if example.messages else turns[0].context
    prompt = codec.prompt_ids(example, prompt_text)
    answers = []
    for turn in turns:
        text = turn.context + turn.written
        if not text.startswith(prompt_text):
            audit.findings.add(_NO_REASONING if REASONING_IS_OFF in turn.notes else _OTHER_PROMPT, example.origin)
            return None
        answer = codec.continuation(example, prompt_text, prompt, text[len(prompt_text) :])
        has_its_end = bool(example.messages and codec.chat.end_of_turn) or answer[-1:] == [codec.eos_id]
        answers.append(answer if has_its_end or codec.eos_id is None else [*answer, codec.eos_id])
    if answers[0] == answers[1]:
        audit.findings.add(_EQUAL, example.origin)
        return None

    limit, longest = codec.max_length(example), max(map(len, answers))
    cut = codec.must_cut(example, len(prompt) + longest, limit)
    if cut and example.spec.too_long == "truncate":
        # The prompt is shortened first, down to half of the room. Then the answers lose their ends.
        room = min(longest, max(limit - len(prompt), limit // 2))
        if len(prompt) + room > limit:
            prompt = codec.prompt(example, room).ids.tolist()
        answers = [answer[: limit - len(prompt)] for answer in answers]
        if answers[0] == answers[1]:
            audit.findings.add(_EQUAL_WHEN_CUT, example.origin)
            return None

    # Both sides are audited, and a remark counts once for the row.
    row_audit = audit.afresh()
    for side, turn, answer in zip(sides, turns, answers, strict=True):
        row_audit.note(side, [codec.encoded(side, prompt + answer, cut=cut, notes=turn.notes + example.remarks)])
    for remark, where in row_audit.findings.first.items():
        audit.findings.add(remark, where)
    audit.findings.unknown_tokens += row_audit.findings.unknown_tokens
    return None if cut and example.spec.too_long == "skip" else EncodedPair(prompt, answers[0], answers[1], cut)


def _chat_turn(side: Example, codec: CausalCodec) -> Turn:
    conversation = conversation_of(side, side.answer or {"role": "assistant", "content": side.references[0]})
    turn = codec.chat.last_turn(conversation)
    # TRL counts the line break that a template writes after the end of a turn. With it, the losses are TRL's own.
    finished = codec.chat.template.render(conversation)
    trailing_space = finished[len(finished.rstrip()) :]
    if codec.chat.end_of_turn and finished.endswith(turn.written + trailing_space):
        return turn._replace(written=turn.written + trailing_space)
    return turn


def _plain_turn(side: Example, codec: CausalCodec) -> Turn:
    answer = side.references[0]
    # TRL's texts bring their own space, as in "The sky is" and " blue". So do answers split off a shared start.
    is_split_off = not side.spec.prompt
    if side.spec.separator == " " and (answer[:1].isspace() or is_split_off):
        return Turn(side.prompt or "", answer)
    return Turn(*codec.split_text(side, answer, training=True))

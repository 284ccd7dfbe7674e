"""Finding and removing the text that a template writes around every answer, such as "Answer: ".

A model that is trained with the template learns to write that text, but it is no part of the answer to be scored.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from genexp.codecs.chat.calls import PROBE_CALLS
from genexp.codecs.chat.template import ANSWER, NAME, QUESTION, REASONING, REPLY, TAG, Conversation, Template
from genexp.data.conversations import Message

_PIECE = re.compile(rf"{TAG.pattern}|\w+|\S")
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": NAME, "parameters": {"type": "object", "properties": {}}},
}


@dataclass
class FixedText:
    """The texts seen before and after answers. A template may write different ones after reasoning or beside a call."""

    before: set[str] = field(default_factory=set)
    after: set[str] = field(default_factory=set)
    alone: set[str] = field(default_factory=set)
    """The text of a turn that has only tool calls, once the calls are taken out. Such a turn has no answer."""

    def learn(self, text: str) -> None:
        """Record what stands around the placeholder ANSWER in `text`, which was read from a rendered probe."""
        before, answer, after = text.partition(ANSWER)
        if ANSWER in after:  # a template that repeats the answer has no fixed text after it
            return
        if answer:
            self.before.add(before)
            self.after.add(after)
        else:
            self.alone.add(text.strip())

    def for_function(self, name: str) -> "FixedText":
        """Return a copy with `name` for the probe's tool, as some templates announce a function before its call."""
        groups = (self.before, self.after, self.alone)
        return FixedText(*({text.replace(NAME, name) for text in texts} for texts in groups))

    def removed_from(self, text: str, is_whole: bool) -> str:
        """Return the answer without the fixed text. One that is not whole may stop in the middle of the fixed text."""
        if text.strip() in self.alone or (not is_whole and any(before.startswith(text) for before in self.before)):
            return ""
        return self._without_end(self._without_start(text), is_whole)

    def _without_start(self, text: str) -> str:
        for before in _longest_first(self.before):
            if text.startswith(before):
                return text.removeprefix(before)
            if before.strip() and text.lstrip().startswith(before.strip()):  # decoding may drop a leading space
                return text.lstrip().removeprefix(before.strip()).lstrip()
        return text

    def _without_end(self, text: str, is_whole: bool) -> str:
        for after in _longest_first(self.after):
            if text.endswith(after):
                return text.removesuffix(after)
            if after.strip() and text.rstrip().endswith(after.strip()):
                return text.rstrip().removesuffix(after.strip()).rstrip()
            if is_whole:
                continue
            for length in range(len(after) - 1, 0, -1):
                if after[:length].strip() and text.endswith(after[:length]):
                    return text[:-length]
        return text


def probe_conversations(template: Template) -> Iterator[Conversation]:
    """Each kind of answer in each kind of context that a template is likely to tell apart."""
    question = {"role": "user", "content": QUESTION}
    earlier = {"role": "assistant", "content": QUESTION}  # not ANSWER, which must occur only in the last turn
    calling: Message = {"role": "assistant", "content": "", "tool_calls": PROBE_CALLS[:1]}
    plain: Message = {"role": "assistant", "content": ANSWER}
    usual_answers = [plain, calling, calling | {"content": ANSWER}]
    parallel_calls = calling | {"tool_calls": PROBE_CALLS}
    answers = [*usual_answers, parallel_calls, *(answer | {"reasoning_content": REASONING} for answer in usual_answers)]
    conversations = [Conversation((question, answer)) for answer in answers]
    conversations += [Conversation((question, answer), tools=[_PROBE_TOOL]) for answer in answers]
    conversations += [Conversation((question, calling, REPLY, answer), tools=[_PROBE_TOOL]) for answer in answers]
    conversations.append(Conversation((question, earlier, question, plain)))
    conversations.append(Conversation(({"role": "system", "content": QUESTION}, question, plain)))
    yield from conversations
    if template.reads("enable_thinking"):
        for thinking in (True, False):
            for answer in answers:
                yield Conversation((question, answer), arguments={"enable_thinking": thinking})


def without_empty_answer(written: str, before: str, after: str) -> str:
    """Remove the fixed text of an empty answer from the start of `written`.

    With `<answer>` before and `</answer>` after an answer, `<answer></answer><tool_call>` becomes `<tool_call>`.
    """
    if not written.lstrip().startswith(before.strip()):
        return written
    rest = written.lstrip().removeprefix(before.strip())
    # Before a call, a template may write only the start of `after`, or space it differently. So go tag by tag.
    for piece, fixed_piece in zip(_PIECE.findall(rest), _PIECE.findall(after), strict=False):
        if piece != fixed_piece:
            break
        rest = rest.lstrip().removeprefix(piece)
    return rest


def _longest_first(texts: set[str]) -> list[str]:
    return sorted(filter(None, texts), key=lambda text: (len(text.strip()), len(text), text), reverse=True)

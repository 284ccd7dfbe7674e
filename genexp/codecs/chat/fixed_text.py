"""The text that a template writes around every answer, such as "Answer: ". A model learns it, and it is no answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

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
    """There can be several of each, because a template may write another one after reasoning or beside a call."""

    before: set[str] = field(default_factory=set)
    after: set[str] = field(default_factory=set)
    alone: set[str] = field(default_factory=set)
    """What is left of a turn that has only calls."""

    def learn(self, text: str) -> None:
        """`text` is what was read of a probe's answer."""
        before, answer, after = text.partition(ANSWER)
        if ANSWER in after:  # a template that repeats the answer has no fixed text after it
            return
        if answer:
            self.before.add(before)
            self.after.add(after)
        else:
            self.alone.add(text.strip())

    def for_function(self, name: str) -> "FixedText":
        """Some templates announce the function's name before its call."""
        groups = (self.before, self.after, self.alone)
        return FixedText(*({text.replace(NAME, name) for text in texts} for texts in groups))

    def removed_from(self, text: str, is_whole: bool) -> str:
        """A text that is not whole may stop in the middle of the fixed text."""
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
            for length in range(len(after) - 1, 0, -1) if not is_whole else ():
                if after[:length].strip() and text.endswith(after[:length]):
                    return text[:-length]
        return text


def probe_conversations(template: Template) -> Iterator[Conversation]:
    """Each kind of answer in each kind of context that a template is likely to tell apart."""
    question, earlier = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": QUESTION}
    calling: Message = {"role": "assistant", "content": "", "tool_calls": PROBE_CALLS[:1]}
    plain: Message = {"role": "assistant", "content": ANSWER}
    answers = [plain, calling, calling | {"content": ANSWER}, calling | {"tool_calls": PROBE_CALLS}]
    answers += [answer | {"reasoning_content": REASONING} for answer in answers[:3]]
    conversations = [Conversation((question, answer)) for answer in answers]
    conversations += [Conversation((question, answer), tools=[_PROBE_TOOL]) for answer in answers]
    conversations += [Conversation((question, calling, REPLY, answer), tools=[_PROBE_TOOL]) for answer in answers]
    conversations.append(Conversation((question, earlier, question, plain)))
    conversations.append(Conversation(({"role": "system", "content": QUESTION}, question, plain)))
    yield from conversations
    for thinking in (True, False) if template.reads("enable_thinking") else ():
        for answer in answers:
            yield replace(conversations[0].having(question, answer), arguments={"enable_thinking": thinking})


def without_empty_answer(written: str, before: str, after: str) -> str:
    """Return `written` without the fixed text `before` an answer, and as much of that `after` one as follows it."""
    if not written.lstrip().startswith(before.strip()):
        return written
    rest = written.lstrip().removeprefix(before.strip())
    for piece, fixed_piece in zip(_PIECE.findall(rest), _PIECE.findall(after), strict=False):
        if piece != fixed_piece:
            break
        rest = rest.lstrip().removeprefix(piece)
    return rest


def _longest_first(texts: set[str]) -> list[str]:
    return sorted(filter(None, texts), key=lambda text: (len(text.strip()), len(text), text), reverse=True)

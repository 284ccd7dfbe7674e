"""Shortening a conversation by exchanges or text. The system turn, images and the template's tokens stay."""

import bisect
import itertools
from collections.abc import Callable

from genexp.codecs.chat.template import Conversation
from genexp.data.conversations import IMAGE_TAG, Message, split_reasoning

_KEPT_ROLES = ("system", "developer")


def shortened(whole: Conversation, fits: Callable[[Conversation], bool], spare_answer: bool) -> Conversation | None:
    """The most of it that fits, if any does. The oldest exchanges go first, and then the longest texts shrink."""
    messages = whole.messages
    questions = [at for at, each in enumerate(messages) if each["role"] == "user"]
    exchanges = [range(*each) for each in itertools.pairwise(questions)]
    if whole.images:
        pictured = [at for at, each in enumerate(messages) if IMAGE_TAG in each["content"]] or questions[:1]
        exchanges = [each for each in exchanges if not set(each) & set(pictured)]

    def without(count: int) -> Conversation:
        dropped = {at for exchange in exchanges[:count] for at in exchange}
        return whole.having(*(m for at, m in enumerate(messages) if at not in dropped or m["role"] in _KEPT_ROLES))

    count = bisect.bisect_left(range(len(exchanges) + 1), True, key=lambda count: fits(without(count)))
    if count <= len(exchanges):
        return without(count)

    last = without(len(exchanges))
    longest = max(len(each["content"]) + len(each.get("reasoning_content", "")) for each in last.messages)
    for spared in (1, 0) if spare_answer else (0,):

        def capped(most: int, end: int = len(last.messages) - spared) -> Conversation:
            return last.having(*(_capped(each, most) for each in last.messages[:end]), *last.messages[end:])

        if fits(capped(1)):
            return capped(max(1, bisect.bisect_left(range(1, longest), True, key=lambda most: not fits(capped(most)))))
    return None


def _capped(message: Message, most: int) -> Message:
    """A question keeps its end, and an answer its start."""
    content = message["content"]
    if message["role"] in _KEPT_ROLES:
        return message
    if message["role"] != "assistant":
        return message | {"content": IMAGE_TAG.join(each[-most:] for each in content.split(IMAGE_TAG))}
    inline, said = split_reasoning(content)
    if inline is not None and max(len(inline), len(said)) > most:
        content = f"<think>{inline[:most]}</think>{said[:most]}"
    field = {"reasoning_content": message["reasoning_content"][:most]} if "reasoning_content" in message else {}
    return message | field | {"content": content[:most] if inline is None else content}

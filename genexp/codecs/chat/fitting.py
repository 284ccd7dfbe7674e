"""Shortening a conversation that is too long for the model.

An exchange is a user's turn with all that follows it before the next one. The oldest exchanges go first. If the last
alone is still too long, its longest texts are cut. System turns, images and the template's own tokens always stay.
"""

import bisect
import itertools
from collections.abc import Callable

from genexp.codecs.chat.template import Conversation
from genexp.data.conversations import IMAGE_TAG, Message, split_reasoning

_KEPT_ROLES = ("system", "developer")


def shortened(whole: Conversation, fits: Callable[[Conversation], bool], spare_answer: bool) -> Conversation | None:
    """Return as much of the conversation as fits, or None if no shortening is enough.

    With `spare_answer`, the last turn is cut only if cutting all the others is not enough.
    """
    exchanges = _droppable_exchanges(whole)
    # This is a binary search for the fewest exchanges to drop.
    count = bisect.bisect_left(range(len(exchanges) + 1), True, key=lambda n: fits(_without(whole, exchanges[:n])))
    if count <= len(exchanges):
        return _without(whole, exchanges[:count])

    rest = _without(whole, exchanges)
    if spare_answer and (shorter := _cut_to_fit(rest, fits, end=len(rest.messages) - 1)):
        return shorter
    return _cut_to_fit(rest, fits, end=len(rest.messages))


def _droppable_exchanges(conversation: Conversation) -> list[range]:
    """Return the positions of each exchange's turns, except for the last exchange and any that has an image."""
    messages = conversation.messages
    questions = [position for position, message in enumerate(messages) if message["role"] == "user"]
    exchanges = [range(start, end) for start, end in itertools.pairwise(questions)]
    if not conversation.images:
        return exchanges
    tagged = {position for position, message in enumerate(messages) if IMAGE_TAG in message["content"]}
    with_image = tagged or set(questions[:1])  # Images without a tag belong to the first question.
    return [exchange for exchange in exchanges if with_image.isdisjoint(exchange)]


def _without(conversation: Conversation, exchanges: list[range]) -> Conversation:
    dropped = set(itertools.chain.from_iterable(exchanges))
    kept = [
        message
        for position, message in enumerate(conversation.messages)
        if position not in dropped or message["role"] in _KEPT_ROLES
    ]
    return conversation.having(*kept)


def _cut_to_fit(conversation: Conversation, fits: Callable[[Conversation], bool], end: int) -> Conversation | None:
    """Cut the turns before `end` to the greatest number of characters that fits. Return None if none does."""
    messages = conversation.messages

    def cut_to(max_chars: int) -> Conversation:
        return conversation.having(*(_cut_message(message, max_chars) for message in messages[:end]), *messages[end:])

    if not fits(cut_to(1)):
        return None
    longest = max(len(message["content"]) + len(message.get("reasoning_content", "")) for message in messages)
    most_that_fit = bisect.bisect_left(range(1, longest), True, key=lambda max_chars: not fits(cut_to(max_chars)))
    return cut_to(max(1, most_that_fit))


def _cut_message(message: Message, max_chars: int) -> Message:
    """Keep the end of a question or a tool's reply, and the start of an answer and of its reasoning."""
    content = message["content"]
    if message["role"] in _KEPT_ROLES:
        return message
    if message["role"] != "assistant":
        return message | {"content": IMAGE_TAG.join(text[-max_chars:] for text in content.split(IMAGE_TAG))}
    inline_reasoning, answer = split_reasoning(content)
    if inline_reasoning is None:
        content = content[:max_chars]
    elif max(len(inline_reasoning), len(answer)) > max_chars:
        content = f"<think>{inline_reasoning[:max_chars]}</think>{answer[:max_chars]}"
    shorter = message | {"content": content}
    if "reasoning_content" in message:
        shorter["reasoning_content"] = message["reasoning_content"][:max_chars]
    return shorter

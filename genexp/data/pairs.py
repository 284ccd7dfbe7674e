"""Reading a preference pair, however it was saved, into one prompt and the two answers that follow it.

The answers may stand alone beside a prompt, or be two whole conversations that start alike, as texts or as turns.
"""

import ast
import copy
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from genexp.core.errors import GenexpError
from genexp.data.chat_rows import holds_turns
from genexp.data.conversations import Conversation, read_conversation, without_padding
from genexp.data.row import Row
from genexp.data.tools import listed

SIDES = ("chosen", "rejected")
_SEVERAL_TURNS = (
    "have an answer of several turns. DPO compares all that follows the prompt, also what a user or a tool says there"
)
_PROMPT_NOT_REPEATED = "have whole conversations that don't hold the row's prompt, which is not used"
_PROMPT_REPEATED = "have two answers that both start with the prompt, so the model reads it twice"
# Anthropic's transcripts, as in hh-rlhf.
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_ASSISTANT = "\n\nAssistant:"
_ROLE_IN_TEXT = re.compile(r"""['"](role|from)['"]\s*:\s*['"](system|user|assistant|human|gpt|function_call)['"]""")


class BrokenPair(Exception):
    """The row's two sides are not answers to one prompt."""


class TextPair(NamedTuple):
    prompt: str
    answers: tuple[str, ...]
    """The chosen answer and the rejected one."""
    remarks: tuple[str, ...] = ()


class ChatPair(NamedTuple):
    conversations: tuple[Conversation, ...]
    """The chosen and the rejected conversation, each from its start."""
    prompt_turns: int
    """How many turns they share."""
    remarks: tuple[str, ...] = ()


def read_pair(row: Row, values: Mapping[str, Any], chat: bool) -> TextPair | ChatPair:
    """Return the pair in a row's fields: `chosen`, `rejected`, and perhaps `prompt` or `messages`."""
    prompt = values.get("messages", values.get("prompt"))
    prompt_key = "messages" if "messages" in values else "prompt"
    prompt_turns = turns_in(prompt, prompt_key, row) or values.get("messages")
    turns_by_side = {side: turns_in(values[side], side, row) for side in SIDES}
    if prompt_turns is None and not any(turns_by_side.values()):
        chosen, rejected = (str(values[side]) for side in SIDES)
        are_transcripts = all(_is_transcript(text) for text in (chosen, rejected))
        if prompt is not None and not are_transcripts:
            is_repeated = chosen.startswith(str(prompt)) and rejected.startswith(str(prompt))
            return TextPair(prompt, (chosen, rejected), (_PROMPT_REPEATED,) if is_repeated else ())
        if not chat:
            is_unused = prompt is not None and str(prompt).strip() not in chosen
            return _split_texts(chosen, rejected)._replace(remarks=(_PROMPT_NOT_REPEATED,) if is_unused else ())
        if not are_transcripts:
            raise BrokenPair(
                "`chat` needs `prompt` or `messages`, or texts whose turns start with Human: and Assistant:"
            )
        turns_by_side = {"chosen": _transcript_turns(chosen), "rejected": _transcript_turns(rejected)}

    sides = []
    for side, turns in turns_by_side.items():
        sides.append(_conversation(turns or [{"role": "assistant", "content": str(values[side])}], side, row))
    if prompt is None:
        return _split_conversations(sides)
    if prompt_turns is None:
        prompt_turns = [{"role": "user", "content": prompt}]
    start = _conversation(prompt_turns, prompt_key, row)
    if len(start.messages) > 1 and _gist(start.messages[-1]) == _gist(sides[0].messages[-1]):
        start.messages.pop()  # UltraFeedback's `messages` repeats the chosen conversation, answer and all.
    whole_sides = [_after_prompt(start, side) for side in sides]
    remarks = () if all(whole_sides) else (_PROMPT_NOT_REPEATED,)
    return _split_conversations([whole or side for whole, side in zip(whole_sides, sides, strict=True)], remarks)


def turns_in(value: Any, key: str, row: Row) -> list[Any] | None:
    """Return the turns that a cell holds, also as JSON or as Python prints them, or None if it holds a text."""
    if holds_turns(value):
        return listed(value)
    if isinstance(value, Mapping | list | tuple | bytes):
        raise GenexpError(
            f"{row.origin}: `{key}` must be a text, or turns that each have a `role` and a `content`, "
            f"not {type(value).__name__}. Pick from it with a template."
        )
    text = value.strip() if isinstance(value, str) else ""
    if not (text.startswith(("[", "{")) and _ROLE_IN_TEXT.search(text)):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            parsed = parse(text)
            # An answer may be JSON about something else that has a role, such as a user's account.
            return listed(parsed) if holds_turns(parsed) and all(map(_says_something, listed(parsed))) else None
    if row.table and text.startswith("["):
        raise GenexpError(
            f"{row.origin}: `{key}` looks like turns that were written into a cell, and is not valid JSON"
        )
    return None


def _says_something(turn: Mapping[str, Any]) -> bool:
    return any(key in turn for key in ("content", "value", "tool_calls", "function_call"))


def _conversation(turns: Any, key: str, row: Row) -> Conversation:
    return read_conversation(without_padding(turns) if row.columnar else turns, f"{row.origin}, `{key}`")


def _is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and _ASSISTANT in text


def _transcript_turns(text: str) -> list[dict[str, str]]:
    speakers_and_texts = _SPEAKER.split(text)[1:]
    turns = zip(speakers_and_texts[::2], speakers_and_texts[1::2], strict=True)
    return [{"role": speaker, "content": content.strip()} for speaker, content in turns]


def _split_texts(chosen: str, rejected: str) -> TextPair:
    """Take the texts' shared start as the prompt, through its last "Assistant:" or else its last whole word."""
    shared = os.path.commonprefix([chosen, rejected])
    if _is_transcript(chosen) and _is_transcript(rejected):
        end = shared.rindex(_ASSISTANT) + len(_ASSISTANT) if _ASSISTANT in shared else 0
    elif re.search(r"\s", shared.strip()) or shared[-1:].isspace():
        end = len(re.sub(r"\S+\Z", "", shared).rstrip())
    else:  # Chinese, for one, has no spaces between its words.
        end = 0 if shared.isascii() else min(len(shared), len(chosen) - 1, len(rejected) - 1)
    if not end:
        raise BrokenPair("`chosen` and `rejected` share no start. If a column has their prompt, name it with `prompt`")
    for name, text in zip(SIDES, (chosen, rejected), strict=True):
        if not text[end:].strip():
            raise BrokenPair(f"`{name}` has no answer after the start that both texts share")
    return TextPair(shared[:end], (chosen[end:], rejected[end:]))


def _after_prompt(prompt: Conversation, side: Conversation) -> Conversation | None:
    """Return the side with whatever it lacks of the prompt before it, or None if it has another prompt of its own."""
    asked, given = [_gist(turn) for turn in prompt.messages], [_gist(turn) for turn in side.messages]
    if len(asked) == 1 and asked[0] in given:  # UltraFeedback's `prompt` repeats one turn of the conversations.
        return side
    for repeated in range(min(len(asked), len(given)), 0, -1):
        if asked[-repeated:] == given[:repeated] and repeated < len(given):
            return _joined(prompt, len(asked) - repeated, side)
    has_own_prompt = side.messages[0]["role"] in ("system", "user") and prompt.messages[-1]["role"] == "user"
    return None if has_own_prompt else _joined(prompt, len(asked), side)


def _joined(prompt: Conversation, turns: int, side: Conversation) -> Conversation:
    """Return the prompt's first `turns` turns, and then the side."""
    unread_keys = [key for key in prompt.unread_keys if key.position < turns]
    unread_keys += [key._replace(position=key.position + turns) for key in side.unread_keys]
    # Rendering edits the messages, so each side needs its own.
    messages = copy.deepcopy(prompt.messages[:turns]) + side.messages
    return Conversation(messages, (prompt.image_parts if turns else []) + side.image_parts, unread_keys)


def _split_conversations(sides: list[Conversation], remarks: tuple[str, ...] = ()) -> ChatPair:
    """Find where two whole conversations part. Equal ones part at their last turn."""
    chosen, rejected = (side.messages for side in sides)
    for name, messages in zip(SIDES, (chosen, rejected), strict=True):
        if messages[-1]["role"] != "assistant":
            raise BrokenPair(f"`{name}` must end with the assistant's answer")
        if not (messages[-1]["content"].strip() or "tool_calls" in messages[-1]):
            raise BrokenPair(f"the last turn of `{name}` is empty")
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and _gist(chosen[shared]) == _gist(rejected[shared]):
        shared += 1
    if not shared:
        advice = ". If a column has their prompt, name it with `prompt` or `messages`"
        raise BrokenPair("`chosen` and `rejected` share no start" + (advice if len(chosen) == 1 else ""))
    if chosen[shared]["role"] != "assistant" or rejected[shared]["role"] != "assistant":
        raise BrokenPair(f"`chosen` and `rejected` part at turn {shared + 1}, so they don't answer the same prompt")
    if max(len(chosen), len(rejected)) > shared + 1:
        remarks += (_SEVERAL_TURNS,)
    return ChatPair(tuple(sides), shared, remarks)


def _gist(turn: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return what makes two turns the same, which leaves out ids and the white space around the text."""
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return turn["role"], turn["content"].strip(), turn.get("reasoning_content"), calls

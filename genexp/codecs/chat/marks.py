r"""Finding the marks that a template puts around an assistant's reasoning, and the tokens that end its turn.

Both are read off rendered probes. Qwen3 writes `<think>\ngenexpR\n</think>\n\ngenexpA<|im_end|>`, so its reasoning
marks are `<think>` and `</think>`, and `<|im_end|>` ends its turn.
"""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from genexp.codecs.chat.template import ANSWER, KEY, NAME, REASONING, TAG, VALUE, Template, call, probe

_USUAL_MARKS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"))
_CLOSING_TAG = re.compile(r"</[^<>]+>|\[/\w+\]")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_MAX_PREFILL_CHARS = 200
_CALL = call(NAME, {KEY: VALUE})


class Reasoning(NamedTuple):
    """The marks that open and close a model's reasoning."""

    open: str = _USUAL_MARKS[0][0]
    close: str = _USUAL_MARKS[0][1]
    known: bool = False
    """Whether the template itself knows these. Any model may have learned the usual ones from its data."""
    before_answer: str = ""
    """The mark that opens the answer itself, if there is one. gpt-oss has `<|channel|>final<|message|>`."""

    def is_open(self, prompt: str) -> bool:
        """Whether the prompt ends in the opening mark, so that the model starts inside its reasoning."""
        return prompt.rstrip().endswith(self.open)

    def split(self, text: str, is_open: bool = False) -> tuple[str | None, str | None]:
        """Return (reasoning, the text after it). The first is None if there is none, the second if it never ends."""
        if text.lstrip().startswith(self.open):
            text, is_open = text.lstrip().removeprefix(self.open), True
        reasoning, closed, rest = text.partition(self.close)
        # A closing mark alone shows that reasoning came before it. But not with gpt-oss, whose closing mark also
        # stands between other parts of a turn. Such a template has a `before_answer` mark.
        if closed and (is_open or (self.known and not self.before_answer)):
            return reasoning, rest.lstrip()
        return (text, None) if is_open else (None, text)

    def prefill(self, prompt: str) -> str:
        """The reasoning marks that end a prompt: an opening one, or an empty block, which turns reasoning off."""
        opening, closing = re.escape(self.open), re.escape(self.close)
        match = re.search(rf"(?:{opening}\s*(?:{closing})?|{closing})\s*\Z", prompt[-_MAX_PREFILL_CHARS:])
        return match[0] if match and (self.known or self.is_open(prompt)) else ""


class Endings(NamedTuple):
    """The tokens with which an assistant stops writing."""

    of_turn: str
    """The token that ends an answer. Empty if the template writes none."""
    written: tuple[str, ...]
    """Every token that ends a turn: `of_turn`, and any that ends a tool call (`<|call|>`) or an earlier answer."""
    of_next_turn: tuple[str, ...]
    """The tokens that open the next turn, if none ends this one. GLM stops with `<|user|>` or `<|observation|>`."""
    after_answer: str
    """The fixed text between an answer and the token that ends its turn, such as `</answer>`."""


def find_reasoning(template: Template) -> Reasoning:
    """Return the template's reasoning marks, or the usual ones if it has none."""
    with_reasoning = template.after_question(probe(content=ANSWER, reasoning_content=REASONING))
    before_plain_answer = template.after_question(probe(content=ANSWER)).partition(ANSWER)[0]
    generation_prompt = _generation_prompt(template)
    # The text with reasoning is: before, REASONING, between, ANSWER.
    before, _, between = with_reasoning.partition(ANSWER)[0].partition(REASONING)

    # Case 1: the marks are a pair of tags, such as <think> and </think>.
    if closing_tag := _CLOSING_TAG.search(between):
        opening = closing_tag[0].replace("/", "", 1)
        if opening in before:
            return Reasoning(opening, closing_tag[0], known=True)

    # Case 2: the template writes a reasoning block for every answer, even an empty one. Then comparing with the
    # plain answer can't show where the marks start.
    if before.strip() and between.strip() and _without_spaces(before_plain_answer) == _without_spaces(before + between):
        return _marks_of_constant_block(template, before, between, generation_prompt)

    # Case 3: the marks are whatever the text with reasoning has beyond the plain one, as with gpt-oss's channels.
    header = _common_start(before, before_plain_answer, generation_prompt)
    before_answer = before_plain_answer[len(header) :].strip()
    opening = before[len(header) :].strip()
    closing = between.strip().removesuffix(before_answer).strip()
    if opening and closing:
        return Reasoning(opening, closing, known=True, before_answer=before_answer)

    # Case 4: the template renders no reasoning, but its source or its generation prompt may still name the marks.
    for opening, closing in _USUAL_MARKS:
        if closing in template.source or opening in generation_prompt:
            return Reasoning(opening, closing, known=True)
    return Reasoning()


def _marks_of_constant_block(template: Template, before: str, between: str, generation_prompt: str) -> Reasoning:
    """Return the marks nearest to the reasoning. The closing one follows it both before an answer and before a call.

    If `before` is "<|bot|>Thoughts:" and `between` is "<|done|>Reply:", the marks are "Thoughts:" and "<|done|>".
    """
    opening = before.removeprefix(generation_prompt).strip() if before.startswith(generation_prompt) else ""
    calling = probe(tool_calls=[_CALL], reasoning_content=REASONING)
    before_calls = template.after_question(calling).partition(REASONING)[2]
    closing = _common_start(between, before_calls).strip() or between
    return Reasoning(opening or _marks_in(before)[-1], _marks_in(closing)[0], known=True)


def _generation_prompt(template: Template) -> str:
    """Return what follows the question in a prompt: the end of the user's turn, and the assistant's header."""
    return template.after_question(probe().up_to(1), prompt=True)


def _common_start(*texts: str) -> str:
    """Return the texts' common prefix, without a tag that it would cut in two."""
    return _UNFINISHED_TAG.sub("", os.path.commonprefix(texts))


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _marks_in(text: str) -> list[str]:
    """Return the text's tags, and the lines of plain text between them."""
    return [piece.strip() for piece in re.split(f"({TAG.pattern})|\n", text) if piece and piece.strip()]


def find_endings(template: Template, reasoning: Reasoning, added_tokens: Collection[str]) -> Endings:
    """Return which of the tokenizer's added tokens the template ends an assistant's turn with."""
    generation_prompt = _generation_prompt(template)
    tokens = _possible_endings(template, added_tokens, generation_prompt)

    # Three renderings show what follows an assistant's turn: when it ends the conversation, when a user's turn comes
    # after it, and when it is a tool call. VALUE is the user's text in the second, and an argument in the third.
    after_last = template.after_question(probe(content=ANSWER)).rpartition(ANSWER)[2]
    continued = template.after_question(probe({"role": "user", "content": VALUE}, content=ANSWER))
    after_earlier = continued.partition(ANSWER)[2].partition(VALUE)[0]
    fixed_text = _text_before_the_ending(after_last, after_earlier, generation_prompt, tokens)
    after_last = after_last.removeprefix(fixed_text)
    after_earlier = after_earlier.removeprefix(fixed_text)
    after_call = template.after_question(probe(tool_calls=[_CALL])).partition(VALUE)[2].rstrip()

    # Of several tokens in a row, the later ones count only if they close an earlier turn too. Phi writes
    # <|end|> after every turn, and adds EOS only to the whole text.
    leading = _leading_tokens(after_last, tokens)
    closers = leading[:1] + [token for token in leading[1:] if token in after_earlier]
    if not closers:  # no token ends a turn, so the model stops with the one that opens the next
        from_reply_on = _text_after_call_with_reply(template, after_call)
        openers = []
        if not after_last.strip():
            openers = _leading_tokens(after_earlier, tokens)[:1] + _leading_tokens(from_reply_on, tokens)[:1]
        return Endings(of_turn="", written=(), of_next_turn=tuple(openers), after_answer=after_last.strip())

    of_turn = closers[-1]
    written = [of_turn]
    if of_call := _ending_of_calls(template, after_call, of_turn, tokens):
        written.append(of_call)
    # gpt-oss ends its last answer with <|return|>, and an earlier one with <|end|>. That token also closes its
    # reasoning, and so it can't count as an ending.
    for token in _leading_tokens(after_earlier, tokens)[:1]:
        if token not in closers and token not in reasoning.close:
            written.append(token)
    after_answer = (fixed_text + after_last.partition(of_turn)[0]).strip()
    return Endings(of_turn=of_turn, written=tuple(written), of_next_turn=(), after_answer=after_answer)


def _possible_endings(template: Template, added_tokens: Collection[str], generation_prompt: str) -> list[str]:
    """Leave out a token that stands between an answer's words and its calls. It closes the words, and not the turn."""
    words_and_call = template.after_question(probe(content=ANSWER, tool_calls=[_CALL]))
    before_call, has_call, _ = words_and_call.partition(ANSWER)[2].partition(NAME)
    closes_words = TAG.match(before_call.lstrip()) if has_call else None
    if not closes_words or closes_words[0] in generation_prompt:
        return list(added_tokens)
    return [token for token in added_tokens if token != closes_words[0]]


def _leading_tokens(text: str, tokens: Collection[str]) -> list[str]:
    """Return the tokens that the text consists of. If it also has other text, return at most the one that starts it."""
    leading = []
    text = text.lstrip()
    while longest := max((token for token in tokens if text.startswith(token)), key=len, default=""):
        leading.append(longest)
        text = text.removeprefix(longest).lstrip()
    return leading[:1] if text else leading


def _text_after_call_with_reply(template: Template, after_call: str) -> str:
    """Return the text that a tool's reply adds to a conversation that ended in a call."""
    if not after_call:
        return ""
    replied = probe({"role": "tool", "content": ANSWER}, tool_calls=[_CALL])
    return template.after_question(replied).partition(VALUE)[2].removeprefix(after_call)


def _ending_of_calls(template: Template, after_call: str, of_turn: str, tokens: Collection[str]) -> str:
    """Return the token that ends a turn of calls in place of `of_turn`, such as gpt-oss's `<|call|>`, or else ""."""
    last_token = max((token for token in tokens if after_call.endswith(token)), key=len, default="")
    if not last_token or of_turn in after_call:
        return ""
    # Some templates close every call with a token, and end the turn as usual only after two calls or more. A token
    # that closes each of two calls doesn't end the turn.
    after_first_of_two = template.after_question(probe(tool_calls=[_CALL, _CALL])).partition(VALUE)[2]
    if of_turn in after_first_of_two or after_first_of_two.count(last_token) > 1:
        return ""
    return last_token


def _text_before_the_ending(
    after_last: str, after_earlier: str, generation_prompt: str, tokens: Collection[str]
) -> str:
    """Return the fixed text between an answer and the token that ends its turn, or "" if there is no such token.

    `after_last` follows a conversation's last answer, and `after_earlier` follows an earlier answer.
    """
    places = sorted((after_last.index(token), token) for token in tokens if token in after_last)
    # The token that ends the user's turn is the likeliest. Tokens before it, such as </answer>, are fixed text.
    for place, token in places:
        if generation_prompt.lstrip().startswith(token) and token in after_earlier:
            return after_last[:place]
    # Otherwise the assistant has an ending of its own, which is the first token after the answer. Some templates add
    # the generation prompt after every conversation, and its tokens are no ending.
    for place, token in places:
        is_only_the_prompts = token in generation_prompt and token not in after_earlier
        if not is_only_the_prompts:
            return after_last[:place]
    return ""

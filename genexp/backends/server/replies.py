"""Reading a completion as an answer, or as a likelihood."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from genexp.backends.client import Refused, as_text
from genexp.codecs.chat.calls import Syntax, Tools
from genexp.codecs.chat.marks import Reasoning
from genexp.core.requests import IGNORED_LABEL, Answer, Generate, Likelihood
from genexp.data.conversations import REASONING_KEYS

# With these the server broke the answer off, and not the model.
_FAILED_FINISH_REASONS = ("content_filter", "error", "abort", "insufficient_system_resource")
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def read_answer(choice: Mapping[str, Any], tools: Tools | None, options: Generate) -> tuple[Answer, bool]:
    """Return the answer up to its stop string, and whether the length limit cut it off instead. Or raise `Refused`."""
    finish_reason = choice.get("finish_reason")
    if finish_reason in _FAILED_FINISH_REASONS:
        raise Refused(f"the server ended the answer with the finish_reason {finish_reason!r}")
    ran_out = finish_reason == "length"
    try:
        is_chat = isinstance(choice.get("message"), dict)
        whole = _read_message(choice["message"], tools, ran_out) if is_chat else Answer(as_text(choice["text"]))
    except _UNREADABLE as error:
        raise Refused(f"the reply can't be read: {type(error).__name__}") from None
    text = options.cut_at_stop(whole.text)
    return whole._replace(text=text), ran_out and text == whole.text


def _read_message(message: Mapping[str, Any], tools: Tools | None, ran_out: bool) -> Answer:
    """A server with no parser for this model leaves the reasoning and the calls in the text, so look there too."""
    content = as_text(message.get("content")) or as_text(message.get("refusal"))
    reasoning = next(filter(None, (as_text(message.get(key)).strip() for key in REASONING_KEYS)), "")
    calls = [_read_call(call) for call in message.get("tool_calls") or ()]
    if reasoning:
        text = content.lstrip()
        if ran_out and not (text or calls):
            return Answer("", reasoning, unfinished=True)
    else:
        inline_reasoning, after_reasoning = Reasoning(known=True).split(content)
        reasoning = (inline_reasoning or "").strip()
        if after_reasoning is None:
            return Answer("", reasoning, unfinished=True)
        text = after_reasoning
    if calls:
        return Answer(text.rstrip(), reasoning, tuple(filter(None, calls)), malformed=None in calls)
    if tools is not None:
        written = Syntax().read(text, tools)
        if written.calls or written.malformed:
            return Answer(written.text.rstrip(), reasoning, tuple(written.calls), written.malformed)
    return Answer(text, reasoning)


def _read_call(call: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return None for a malformed call. The model wrote it, so that is a wrong answer and no failure of the server."""
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
    except _UNREADABLE:
        return None
    return {"name": name, "arguments": arguments} if isinstance(name, str) and isinstance(arguments, dict) else None


def echoed_logprobs(choice: Mapping[str, Any]) -> list[tuple[float, bool]]:
    """Return (log-probability, whether it was the likeliest) for each token but the first, which has no context.

    The list is empty if the reply doesn't have them all.
    """
    try:
        logprobs = choice["logprobs"]
        pairs = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
        echoed = [(float(logprob), logprob >= max(alternatives.values())) for logprob, alternatives in pairs]
    except _UNREADABLE:
        return []
    return [] if any(math.isnan(logprob) for logprob, _ in echoed) else echoed


def read_likelihood(choice: Mapping[str, Any], labels: Sequence[int]) -> Likelihood:
    """Return the likelihood of the tokens that have a label, or raise `Refused`."""
    echoed = echoed_logprobs(choice)
    # One new token follows the prompt's, unless the model ended there.
    if len(echoed) not in (len(labels) - 1, len(labels)):
        raise Refused(f"the reply has {len(echoed)} log-probabilities for a prompt of {len(labels)} tokens")
    scored = [token for token, label in zip(echoed, labels[1:], strict=False) if label != IGNORED_LABEL]
    nll = -math.fsum(logprob for logprob, _ in scored)
    return Likelihood(nll, tokens=len(scored), correct=sum(is_likeliest for _, is_likeliest in scored))

"""Answering a batch of Inspect's turns with the model: their prompts, their decoding settings and their replies."""

import functools
import hashlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from genexp.backends.protocol import Model
from genexp.codecs.messages import MessageCodec
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Encoded, FailedGeneration, Generate, Generation
from genexp.core.settings import build
from genexp.data.example import Example
from genexp.evaluators.agents.protocol import Episode, Reply, Turn

log = logging.getLogger(__name__)

_INSPECTS_MAX_TOKENS = 2048
_SAMPLING_KEYS = ("temperature", "top_k", "top_p")
# Inspect's name of a setting, and genexp's.
_RENAMED = {"max_tokens": "max_new_tokens", "stop_seqs": "stop", "num_choices": "num_return_sequences"}
# The protocol has no status for this. These are the words of vLLM, SGLang, llama.cpp and the large hosted APIs.
_CONTEXT_IS_FULL = re.compile(
    r"context[ _](length|size|window)|maximum model length|(prompt|input) is too long|maximum number of tokens allowed",
    re.IGNORECASE,
)


def options_of(decoding: Mapping[str, Any], overrides: Mapping[str, Any], context_length: int | None) -> Generate:
    """Return a task's decoding settings with the config's `generate` over them. It samples only if one asks to."""
    values = {"max_new_tokens": min(_INSPECTS_MAX_TOKENS, (context_length or 4 * _INSPECTS_MAX_TOKENS) // 4)}
    values |= {_RENAMED.get(name, name): value for name, value in decoding.items() if name != "seed"}
    task_samples = values.get("temperature") != 0 and any(name in values for name in _SAMPLING_KEYS)
    values["do_sample"] = overrides.get("do_sample", task_samples)
    if values.get("temperature") == 0:
        del values["temperature"]
    if not values["do_sample"]:
        for name in (*_SAMPLING_KEYS, "num_return_sequences"):
            values.pop(name, None)
    return build(Generate, {**values, **overrides}, "generate")


def context_length_of(codec: Any) -> int | None:
    """A back end that takes messages doesn't tell."""
    return None if isinstance(codec, MessageCodec) else codec.context_length


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@dataclass(frozen=True)
class Answerer:
    model: Model
    codec: Any
    examples: Mapping[Episode, Example]
    overrides: Mapping[str, Any]
    unanswered: dict[Episode, str] = field(default_factory=dict)
    """Why a server gave no answer to one of an episode's turns."""

    def __call__(self, turns: Sequence[Turn]) -> list[Reply]:
        replies = []
        prompts_by_options: dict[Generate, list[tuple[Turn, Any]]] = defaultdict(list)
        for turn in sorted(turns, key=lambda turn: (self.examples[turn.episode].index, turn.number)):
            options = options_of(turn.decoding, self.overrides, context_length_of(self.codec))
            try:
                prompt = self._prompt(turn)
            except GenexpError as error:
                # Later turns hold what the model wrote, which a template may refuse. The first holds only the task's.
                if turn.number == 0 or isinstance(error, SettingError):
                    raise
                replies.append(Reply(turn.episode, turn.number, error=str(error)))
                continue
            room = self._room_after(prompt)
            if room is not None and room < max(1, options.min_new_tokens or 0):
                replies.append(Reply(turn.episode, turn.number, stop_reason="model_length"))
                continue
            if room is not None and room < options.max_new_tokens:
                options = replace(options, max_new_tokens=room)
            prompts_by_options[options].append((turn, prompt))

        for options, pairs in prompts_by_options.items():
            generations = self.model.generate([prompt for _, prompt in pairs], options)
            for (turn, prompt), generation in zip(pairs, generations, strict=True):
                replies.append(self._reply(turn, prompt, generation, options))
        return replies

    def _prompt(self, turn: Turn) -> Any:
        example = replace(
            self.examples[turn.episode],
            index=_sampling_index(turn),
            messages=tuple(turn.messages),
            tools=tuple(turn.tools) or None,
            image=turn.images[0] if turn.images else None,
            more_images=tuple(turn.images[1:]),
        )
        prompt = self.codec.prompt(example)
        for note in getattr(prompt, "notes", ()):
            _warn_once(f"Some turns of {example.origin.partition(',')[0]} {note}.")
        return prompt if turn.tools else replace(prompt, tools=None)

    def _room_after(self, prompt: Any) -> int | None:
        """Return how many tokens may follow the prompt, if that is limited. A conversation is never shortened."""
        if not isinstance(prompt, Encoded):
            return None
        if prompt.cut:
            return 0
        context_length = context_length_of(self.codec)
        return None if context_length is None else context_length - len(prompt.ids)

    def _reply(self, turn: Turn, prompt: Any, generation: Generation, options: Generate) -> Reply:
        if isinstance(generation, FailedGeneration):
            # An agent that talks until its context is full is scored, as a local one is. To leave it out would raise
            # the score. The first prompt is the task's alone, so there it is no fault of the model's.
            if turn.number > 0 and _CONTEXT_IS_FULL.search(generation.error):
                return Reply(turn.episode, turn.number, stop_reason="model_length")
            self.unanswered[turn.episode] = generation.error
            return Reply(turn.episode, turn.number, error=generation.error)
        answers = generation.answers
        written = ""
        for answer in answers:
            written += answer.reasoning + answer.text + "".join(map(json.dumps, answer.tool_calls))
        if isinstance(prompt, Encoded):
            input_tokens, output_tokens = len(prompt.ids), len(self.codec.tokenize(written))
        else:  # Inspect's `token_limit` needs some count, and a token is about four characters.
            input_tokens, output_tokens = len(json.dumps([turn.messages, turn.tools])) // 4, len(written) // 4
        if not options.do_sample:  # Greedy decoding would give the same choice every time.
            answers *= turn.decoding.get("num_choices", 1)
        stop_reason: Any = "max_tokens" if generation.truncated else "stop"
        return Reply(turn.episode, turn.number, answers, stop_reason, input_tokens, output_tokens)


def _sampling_index(turn: Turn) -> int:
    """Return the number that gives this turn its own random draws, whichever rank and batch it is in."""
    identity = repr((*turn.episode, turn.number, turn.decoding.get("seed")))
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7])

"""Between Inspect's messages, tools, settings and outputs, and genexp's."""

import base64
import hashlib
import json
import mimetypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic_core
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    Content,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ModelOutput,
    ModelUsage,
)
from inspect_ai.tool import ToolCall, ToolInfo

from genexp.core import secrets
from genexp.core.errors import GenexpError
from genexp.core.requests import Answer
from genexp.data.conversations import IMAGE_TAG
from genexp.evaluators.agents.protocol import Message, Reply

_DECODING = ("max_tokens", "temperature", "top_p", "top_k", "stop_seqs", "num_choices", "seed")
# Inspect itself acts on these, or the provider does, or they change no answer.
_HANDLED_ELSEWHERE = (
    "system_message max_tool_output reasoning_history parallel_tool_calls internal_tools fail_on_refusal cache "
    "cache_prompt max_connections adaptive_connections max_retries timeout attempt_timeout stream_idle_timeout"
).split()
_HINTS = {
    "reasoning_effort": " If the chat template takes it, set it in `template_args`.",
    "frequency_penalty": " There is `generate.repetition_penalty`.",
    "presence_penalty": " There is `generate.repetition_penalty`.",
}


def plain(value: Any) -> Any:
    """Return the value as it would be read back from a samples file."""
    return json.loads(json.dumps(pydantic_core.to_jsonable_python(value, fallback=_plain_item, bytes_mode="base64")))


def saved_json(value: Any) -> str:
    """Return JSON without secrets. A tool may print the environment, and a provider's error may quote its key."""
    return secrets.scrub(json.dumps(plain(value)), eagerly=False)


def _plain_item(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else str(item)


def decoding_of(config: GenerateConfig) -> dict[str, Any]:
    """Return the settings that decoding follows. One that nothing would follow is refused."""
    values = config.model_dump(exclude_none=True)
    for name, value in values.items():
        asks_nothing = not value or (name == "best_of" and value == 1)
        if not (name in _DECODING or name in _HANDLED_ELSEWHERE or asks_nothing):
            raise GenexpError(f"the task's GenerateConfig sets `{name}`, which genexp can't do.{_HINTS.get(name, '')}")
    return {name: values[name] for name in _DECODING if name in values}


def tool_schema(tool: ToolInfo) -> dict[str, Any]:
    parameters = plain(tool.parameters.model_dump(exclude_none=True, by_alias=True))
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def message_for_template(message: ChatMessage, with_images: bool = False) -> Message:
    text, reasoning = _text_and_reasoning(message, IMAGE_TAG if with_images else "")
    converted: Message = {"role": message.role, "content": text}
    if reasoning:
        converted["reasoning_content"] = reasoning
    if message.role == "assistant" and message.tool_calls:
        converted["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _call(call)} for call in message.tool_calls
        ]
    if message.role == "tool":
        converted |= {"tool_call_id": message.tool_call_id, "name": message.function}
        if message.error:
            converted["content"] = f"Error: {message.error.message}"  # as Inspect's own providers put it
    return converted


def transcript_of(messages: Sequence[ChatMessage]) -> list[Message]:
    transcript = []
    for message in messages:
        text, reasoning = _text_and_reasoning(message, IMAGE_TAG)
        entry: Message = {"role": message.role, "content": text}
        if reasoning:
            entry["reasoning"] = reasoning
        if message.role == "assistant" and message.tool_calls:
            entry["tool_calls"] = [_call(call) for call in message.tool_calls]
        if message.role == "tool":
            entry["name"] = message.function
            if message.error:
                entry["error"] = message.error.message
        transcript.append(entry)
    return transcript


def saved_images(messages: Sequence[ChatMessage], folder: Path) -> list[Path]:
    """Write the messages' images to files, as genexp's codecs take them. Inspect has made each a data URI by now."""
    paths = []
    for part in _parts(messages):
        if part.type in ("audio", "video", "document"):
            raise GenexpError(f"the task shows the model {part.type} content, and genexp takes only text and images")
        if part.type == "image":
            header, _, encoded = part.image.partition(",")
            suffix = mimetypes.guess_extension(header.removeprefix("data:").partition(";")[0]) or ""
            paths.append(folder / f"{hashlib.sha256(encoded.encode()).hexdigest()}{suffix}")
            if not paths[-1].exists():
                paths[-1].write_bytes(base64.b64decode(encoded))
    return paths


def output_of(reply: Reply, model_name: str, most_calls: int | None) -> ModelOutput:
    choices = []
    for answer in reply.answers or [Answer("")]:
        content: str | list[Content] = answer.text
        if answer.reasoning:
            content = [ContentReasoning(reasoning=answer.reasoning), ContentText(text=answer.text)]
        calls = _calls_in(answer, reply.number)[:most_calls]
        message = ChatMessageAssistant(content=content, tool_calls=calls or None, model=model_name, source="generate")
        stop_reason = "tool_calls" if calls and reply.stop_reason == "stop" else reply.stop_reason
        choices.append(ChatCompletionChoice(message=message, stop_reason=stop_reason))
    tokens = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
    usage = ModelUsage(**tokens, total_tokens=reply.input_tokens + reply.output_tokens)
    return ModelOutput(model=model_name, choices=choices, usage=usage)


def _calls_in(answer: Answer, turn_number: int) -> list[ToolCall]:
    calls = [ToolCall("", call["name"], call["arguments"]) for call in answer.tool_calls]
    if answer.malformed:  # Inspect then tells the model, which may try again.
        calls.append(ToolCall("", "unknown", {}, parse_error="The tool call could not be parsed."))
    # Some templates show the id, so it can't be random. Mistral's needs nine letters or digits.
    for position, call in enumerate(calls):
        call.id = f"c{turn_number:05d}{position:03d}"
    return calls


def _call(call: ToolCall) -> dict[str, Any]:
    return {"name": call.function, "arguments": plain(call.arguments)}


def _parts(messages: Sequence[ChatMessage]) -> Iterator[Content]:
    for message in messages:
        if not isinstance(message.content, str):
            yield from message.content


def _text_and_reasoning(message: ChatMessage, image_tag: str) -> tuple[str, str]:
    if isinstance(message.content, str):
        return message.content, ""
    text, reasonings, follows_text = "", [], False
    for part in message.content:
        if part.type == "reasoning":
            reasonings.append(part.reasoning)
        elif part.type == "image":
            text += image_tag
            follows_text = False
        elif part.type == "text":
            text += f"\n{part.text}" if follows_text else part.text  # Inspect joins texts with line breaks.
            follows_text = True
    return text, "\n\n".join(reasonings)

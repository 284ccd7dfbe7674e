"""Writing a prompt and its generation settings as the fields of a request."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from genexp.backends.client import Route
from genexp.codecs.messages import MessageRequest
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Generate
from genexp.data.chat_rows import first_question
from genexp.data.conversations import IMAGE_TAG, Message
from genexp.data.images import load_image

Software = Literal["vllm", "llamacpp", "transformers", "other"]
Fields = dict[str, Any]

_MESSAGE_KEYS = ("role", "content", "name", "reasoning_content", "tool_call_id")
_MOST_STOP_STRINGS = 4  # OpenAI's limit
_EXIF_ORIENTATION = 0x0112
# OpenAI's protocol has no field for these settings. Each stands with the value at which it does nothing.
_NOT_IN_THE_PROTOCOL = {
    "num_beams": 1,
    "top_k": 0,
    "min_new_tokens": 0,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "length_penalty": 1,
    "early_stopping": False,
}
# Those that a server has a field of its own for, with the same meaning as in transformers.
_EXTENSIONS: dict[Software, tuple[str, ...]] = {
    "vllm": ("top_k", "min_new_tokens", "repetition_penalty"),
    "llamacpp": ("top_k",),
    "transformers": ("top_k", "min_new_tokens", "repetition_penalty"),
    "other": (),
}


def route_of(request: MessageRequest) -> Route:
    """Only a message can hold an image."""
    return "chat" if request.messages or request.images else "text"


def prompt_fields(request: MessageRequest) -> Fields:
    if route_of(request) == "text":
        return {"prompt": request.text}
    messages = _standard_messages(request.messages or [{"role": "user", "content": request.text or ""}])
    if request.images:
        _insert_images(messages, request)
    optional = {"tools": list(request.tools or ()), "chat_template_kwargs": dict(request.template_args)}
    return {"messages": messages} | {name: value for name, value in optional.items() if value}


def extensions_needed(options: Generate) -> list[str]:
    """Return the settings in use that OpenAI's protocol has no field for."""
    return [name for name, idle in _NOT_IN_THE_PROTOCOL.items() if getattr(options, name) not in (None, idle)]


def decoding_fields(options: Generate, route: Route, software: Software, seed: int) -> Fields:
    """Return the fields that ask for one answer, or raise if the server has no field for one of the settings."""
    for name in extensions_needed(options):
        if name not in _EXTENSIONS[software]:
            raise SettingError(
                f"generate.{name}",
                f"is {getattr(options, name)}, and OpenAI's protocol has no field for it. Set it to "
                f"{json.dumps(_NOT_IN_THE_PROTOCOL[name])}. A server's own field can go in model.request",
            )
    fields: Fields = {"max_tokens": options.max_new_tokens, "temperature": 0}
    if options.do_sample:
        fields |= {"temperature": options.temperature, "top_p": options.top_p, "seed": seed}
    # A server would also stop inside a chat model's reasoning, or before its calls. So genexp cuts those itself.
    if options.stop_strings and route == "text":
        fields["stop"] = list(options.stop_strings[:_MOST_STOP_STRINGS])
    return fields | _own_fields(options, software)


def _own_fields(options: Generate, software: Software) -> Fields:
    """Return the server's extensions. Each of these servers has defaults that would change what is sampled."""
    if software == "vllm":
        sampling = {"top_k": options.top_k or -1, "min_p": 0} if options.do_sample else {}
        return sampling | {"min_tokens": options.min_new_tokens, "repetition_penalty": options.repetition_penalty}
    if software == "llamacpp" and options.do_sample:
        return {"top_k": options.top_k, "samplers": ["temperature", "top_k", "top_p"]}  # in transformers' order
    if software == "transformers":
        # It decodes greedily at any temperature, unless the model's or this generation config says `do_sample`.
        config: Fields = {"do_sample": True, "top_k": options.top_k} if options.do_sample else {}
        for name in ("min_new_tokens", "repetition_penalty"):
            if getattr(options, name) is not None:
                config[name] = getattr(options, name)
        return {"generation_config": json.dumps(config)} if config else {}
    return {}


def _standard_messages(messages: Sequence[Message]) -> list[Message]:
    """Return copies with only the protocol's keys. It wants each call to have an id, which the reply repeats."""
    standard = []
    unanswered_ids: list[str] = []
    for turn_number, message in enumerate(messages):
        turn = {key: message[key] for key in _MESSAGE_KEYS if key in message}
        if message.get("tool_calls"):
            turn["tool_calls"] = list(_standard_calls(message["tool_calls"], turn_number))
            unanswered_ids = [call["id"] for call in turn["tool_calls"]]
        elif message["role"] == "tool" and unanswered_ids:
            if turn.get("tool_call_id") not in unanswered_ids:
                turn["tool_call_id"] = unanswered_ids[0]
            unanswered_ids.remove(turn["tool_call_id"])
        standard.append(turn)
    return standard


def _standard_calls(calls: Sequence[dict[str, Any]], turn_number: int) -> Iterator[dict[str, Any]]:
    for position, call in enumerate(calls):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        yield {
            "id": str(call.get("id") or f"c{turn_number:04}n{position:03}"),  # Mistral wants nine letters or digits.
            "type": "function",
            "function": {"name": call["function"]["name"], "arguments": arguments},
        }


def check_image_tags(request: MessageRequest) -> None:
    texts = [message["content"] for message in request.messages] if request.messages else [request.text or ""]
    tags = sum(text.count(IMAGE_TAG) for text in texts)
    if request.images and tags not in (0, len(request.images)):
        raise GenexpError(f"{request.origin}: has {tags} {IMAGE_TAG} tags for {len(request.images)} images")


def _insert_images(messages: list[Message], request: MessageRequest) -> None:
    """Put each image where its tag stands. Where no turn says where they go, they open the first question."""
    if not any(IMAGE_TAG in message["content"] for message in messages):
        question = first_question(messages)
        question["content"] = IMAGE_TAG * len(request.images) + question["content"]
    images = iter(request.images)
    for message in messages:
        if IMAGE_TAG not in message["content"]:
            continue
        parts: list[dict[str, Any]] = []
        for position, text in enumerate(message["content"].split(IMAGE_TAG)):
            if position:
                parts.append({"type": "image_url", "image_url": {"url": _data_url(next(images), request.origin)}})
            if text:
                parts.append({"type": "text", "text": text})
        message["content"] = parts


def _data_url(path: Path, origin: str) -> str:
    """Return the pixels that a local model would see. A file goes as it is if no server could read it otherwise."""
    from PIL import Image

    with Image.open(path) as image:
        is_upright_rgb = image.mode == "RGB" and image.getexif().get(_EXIF_ORIENTATION, 1) == 1
        is_plain = image.format in ("JPEG", "PNG") and is_upright_rgb and not image.has_transparency_data
        media_type = image.get_format_mimetype() if is_plain else "image/png"
    if is_plain:
        content = path.read_bytes()
    else:
        encoded = io.BytesIO()
        load_image(path, origin).save(encoded, "PNG")
        content = encoded.getvalue()
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"

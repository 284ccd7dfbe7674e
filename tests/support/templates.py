"""The real chat templates that TRL ships, on a tokenizer of bytes and the family's control tokens."""

import importlib.util
import re
from pathlib import Path

from genexp.codecs.kinds import make_codec
from genexp.core.requests import IGNORED_LABEL
from genexp.models.tiny import tiny_config, tiny_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_CONTROL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|s)>"
    r"|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK|ARGS|[A-Z]+_[A-Z]+)\]"
)


def family_tokenizer(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    controls = sorted(set(_CONTROL_TOKEN.findall(source)) - {"<|endoftext|>"})
    return tiny_tokenizer(bos_token="<s>", extra_special_tokens=controls, chat_template=source)


def codec_of(tokenizer):
    return make_codec("causal", tiny_config(vocab_size=len(tokenizer), n_positions=8192), tokenizer)


def with_loss(sequence, tokenizer):
    return tokenizer.decode(sequence.labels[sequence.labels != IGNORED_LABEL])


def tool(name, /, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def call(name, /, **arguments):
    return {"id": name.ljust(9, "0")[:9], "type": "function", "function": {"name": name, "arguments": arguments}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", **more):
    return {"role": "assistant", "content": content, **more}

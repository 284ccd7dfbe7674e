"""An example, and how one is made from a row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from genexp.data.fields import Field
from genexp.data.images import image_path
from genexp.data.row import Row, cell, is_blank
from genexp.data.spec import DataSpec
from genexp.errors import GenexpError

Message = dict[str, Any]

FIELD_KEYS = ("text", "text_pair", "prompt", "target", "messages", "image", "label", "prediction")
_MAY_BE_EMPTY = ("image", "prediction")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    """One row, rendered. Fields that the data spec doesn't set are None or empty."""

    index: int
    origin: str
    spec: DataSpec = field(repr=False)
    row: Mapping[str, Any] = field(repr=False)
    text: str | None = None
    text_pair: str | None = None
    prompt: str | None = None
    messages: tuple[Message, ...] | None = None
    """The conversation so far. Its final assistant turn is in `references`."""
    references: tuple[str, ...] = ()
    image: Path | None = None
    choices: tuple[str, ...] = ()
    label: Any = None
    prediction: Any = None
    context: Any = field(default=None, repr=False)
    """Whatever the evaluator's `prepare` attached."""


class EmptyFieldError(GenexpError):
    """A field that must hold something is empty."""


class Renderer:
    """Makes examples from rows, by one spec."""

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec
        self._fields = {key: Field(key, source) for key in FIELD_KEYS if (source := getattr(spec, key)) is not None}
        choices = (spec.choices,) if isinstance(spec.choices, str) else spec.choices or ()
        self._choices = [Field("choices", source) for source in choices]
        self._joined = self._fields.pop("prediction", None) if spec.prediction_path else None
        inputs = [each for each in (*self._fields.values(), *self._choices) if each.key != "prediction"]
        self.input_columns = sorted({name for each in inputs for name in each.columns})
        self.columns = self.input_columns + (self._fields["prediction"].columns if "prediction" in self._fields else [])

    def inputs(self, example: Example) -> list[Any]:
        """The cells that the example was made from, apart from any prediction."""
        return [cell(Row(example.row, example.origin), name) for name in self.input_columns]

    def __call__(self, row: Row, index: int, prefix: str = "") -> Example:
        spec, origin = self.spec, row.origin
        values = {key: self._value(each, row) for key, each in self._fields.items()}
        text, text_pair, prompt = (
            _text(values[key], key, origin) if key in values else None for key in ("text", "text_pair", "prompt")
        )
        references = _texts(values["target"], "target", origin) if "target" in values else ()
        if prefix or spec.instruction:
            prompt = prefix + (spec.instruction or "") + (prompt or "")
        messages = None
        if "messages" in values:
            messages = _conversation(values["messages"], origin)
            if messages[-1]["role"] == "assistant":
                references = (_text(messages.pop()["content"], "the last assistant turn", origin),)
                if not references[0].strip() or not messages:
                    raise EmptyFieldError(f"{origin}: `messages` needs a prompt and an answer that isn't empty")
        elif spec.chat:
            messages = [{"role": "user", "content": prompt or ""}]
        if messages and spec.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": spec.system})
        image = values.get("image")
        return Example(
            index=index,
            origin=origin,
            spec=spec,
            # Embedded images stay out of memory.
            row={name: None if _is_embedded_image(value) else value for name, value in row.values.items()},
            text=text,
            text_pair=text_pair,
            prompt=prompt,
            messages=tuple(messages) if messages else None,
            references=tuple(each for each in references if each.strip()),
            image=None if image is None else image_path(image, row, spec.image_root),
            choices=tuple(text for each in self._choices for text in _texts(self._value(each, row), "choices", origin)),
            label=values.get("label"),
            prediction=values.get("prediction"),
        )

    def with_prediction(self, example: Example, saved: Row) -> Example:
        """The prediction comes from the second file alone, even if the data has a column of the same name."""
        prediction = self._joined(saved) if self._joined else None
        return replace(example, row={**saved.values, **example.row}, prediction=prediction)

    def _value(self, source: Field, row: Row) -> Any:
        value = source(row)
        if source.key == "label" and value is None and [] in (cell(row, name) for name in source.columns):
            return []  # a multi-label row may have no label
        if is_blank(value) and source.key not in _MAY_BE_EMPTY and not (source.key == "label" and value == []):
            raise EmptyFieldError(f"{row.origin}: `{source.key}` is empty")
        return value


def _is_embedded_image(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("data:image/")
    return isinstance(value, bytes) or hasattr(value, "save") or (isinstance(value, Mapping) and "bytes" in value)


def _text(value: Any, key: str, origin: str) -> str:
    if value is None or isinstance(value, Mapping | list | tuple | bytes):
        raise GenexpError(f"{origin}: `{key}` must be text, not {type(value).__name__}. Pick from it with a template.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise GenexpError(f"{origin}: `{key}` holds half of a surrogate pair, which is not text") from None
    return text


def _texts(value: Any, key: str, origin: str) -> tuple[str, ...]:
    return tuple(_text(each, key, origin) for each in (value if isinstance(value, list | tuple) else [value]))


def _conversation(value: Any, origin: str) -> list[Message]:
    problem = GenexpError(f"{origin}: `messages` must be a list of objects, each with a `role` and a `content`")
    try:
        turns = json.loads(value) if isinstance(value, str) else value
        messages = [
            {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
            if "from" in turn
            else {key: each for key, each in turn.items() if each is not None}
            for turn in turns
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise problem from None
    if not messages:
        raise problem
    for message in messages:
        content = message.get("content", "" if "tool_calls" in message else None)
        if "role" not in message or content is None:
            raise problem
        if isinstance(content, list):  # text parts; the row's `image` field supplies the picture
            content = "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
        message["content"] = _text(content, "content", origin)
    return messages


def label_names(label: Any) -> list[str]:
    """A label, or a list of them, as names. `1` and `"1"` are one label, whichever file format they came from."""
    labels = label if isinstance(label, list | tuple) else [label]
    names = (int(each) if isinstance(each, float) and each.is_integer() else each for each in labels)
    return list(dict.fromkeys(name for each in names if (name := str(each).strip())))

"""Making examples from rows."""

import ast
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data import chat_rows
from genexp.data.conversations import IMAGE_TAG, Read, read_conversation, split_reasoning, without_padding
from genexp.data.example import Example
from genexp.data.fields import Field
from genexp.data.images import image_path
from genexp.data.row import Row, cell, column_key, is_blank, matching_columns
from genexp.data.sources import read_rows
from genexp.data.spec import DataSpec
from genexp.data.tools import defines_tools, listed, unread_tool_keys

log = logging.getLogger(__name__)

FIELD_KEYS = ("text", "text_pair", "prompt", "target", "messages", "tools", "image", "label", "prediction")
_MAY_BE_EMPTY = ("image", "tools", "template_args", "system", "prediction")
_MAY_BE_MISSING = ("image", "tools", "template_args")
_ROWS_TO_LOOK_IN = 100_000
_MAY_BE_LISTS = ("target", "choices", "label", "prediction")
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")
_LIST_OF_TEXTS = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED})[\s,]*+)++\]\s*")
_LIST_ADVICE = "Set `list_cells` to true to read its items, or to false to read it as text."
_TURNS_IN_A_ROW = (
    "have two assistant turns in a row. They stay separate turns, and only a conversation's last turn is its reference"
)
_REPLACED = "end with an assistant's turn, which `target` replaces"


class EmptyFieldError(GenexpError):
    """A field that must hold something is empty."""

    def __init__(self, origin: str, key: str, advice: str | None = None) -> None:
        """`advice` replaces the usual one to skip the row, where that would hide the cause."""
        super().__init__(f"{origin}: `{key}` is empty")
        self.key, self.advice = key, advice


class Renderer:
    """Makes examples from rows, by one spec."""

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec
        self._fields = {key: Field(key, source) for key in FIELD_KEYS if (source := getattr(spec, key)) is not None}
        if isinstance(spec.template_args, str):
            self._fields["template_args"] = Field("template_args", spec.template_args)
        if re.fullmatch(r"\{\{[^{}]+\}\}", spec.system or ""):  # any other system prompt is text, braces and all
            self._fields["system"] = Field("system", spec.system or "")
        choices = (spec.choices,) if isinstance(spec.choices, str) else spec.choices or ()
        self._choices = [Field("choices", source) for source in choices]
        self._warned_of_lists = False
        self._in_other_rows: dict[str, bool] = {}
        self._joined = self._fields.pop("prediction", None) if spec.prediction_path else None
        inputs = [each for each in (*self._fields.values(), *self._choices) if each.key != "prediction"]
        self.empty_cells: Counter[tuple[str, str]] = Counter()
        """How often a template had nothing to show for a column, by field and column."""
        self.input_columns = sorted({name for each in inputs for name in each.columns})
        self._question_columns = self.columns_of("text", "text_pair", "prompt")
        self.columns = self.input_columns + (self._fields["prediction"].columns if "prediction" in self._fields else [])
        self._named_columns = set(map(column_key, self.columns))

    def columns_of(self, *keys: str) -> list[str]:
        return [name for key in keys if key in self._fields for name in self._fields[key].columns]

    def inputs(self, example: Example) -> list[Any]:
        """The cells that the example was made from, apart from any prediction."""
        row = Row(example.row, example.origin)
        return [cell(row, name) for name in self.input_columns if matching_columns(name, row.values)]

    def __call__(self, row: Row, index: int, prefix: str = "") -> Example:
        spec, origin = self.spec, row.origin
        values = {key: self._value(each, row) for key, each in self._fields.items()}
        text, text_pair, prompt = (
            _text(values[key], key, origin) if key in values else None for key in ("text", "text_pair", "prompt")
        )
        if "messages" in values and chat_rows.holds_turns(values.get("target")):  # TRL's `prompt` and `completion`
            values["completion"] = values.pop("target")
        references = _texts(values["target"], "target", origin) if "target" in values else ()
        questions = self._questions(row, text, text_pair, prompt)
        if lead := prefix + (spec.instruction or ""):
            if text is not None and prompt is None and not references:
                text = lead + text
            elif "messages" not in values:
                prompt = lead + (prompt or text or "")
        image = values.get("image")
        fields: dict[str, Any] = {
            "references": tuple(each for each in references if each.strip()) or (("",) if "target" in values else ()),
            "images": [each for each in (image if isinstance(image, list | tuple) else [image]) if not is_blank(each)],
        }
        if "messages" in values:
            fields |= self._conversation(row, values, lead, fields["images"], fields["references"])
        elif spec.chat:
            question = Read([{"role": "user", "content": prompt or text or ""}], [], [])
            fields |= self._chat(row, values, question, fields["images"]) | _answer_of(fields["references"])
        fields.setdefault("questions", questions)
        images = [image_path(each, row, spec.image_root) for each in fields.pop("images")]
        return Example(
            index=index,
            origin=origin,
            spec=spec,
            # Embedded images stay out of memory.
            row={column: chat_rows.without_embedded_images(value) for column, value in row.values.items()},
            text=text,
            text_pair=text_pair,
            prompt=prompt,
            image=next(iter(images), None),
            more_images=tuple(images[1:]),
            choices=tuple(text for each in self._choices for text in _texts(self._value(each, row), "choices", origin)),
            label=values.get("label"),
            prediction=values.get("prediction"),
            **fields,
        )

    def _lacks(self, row: Row, column: str) -> bool:
        """Conversations with and without images or tools share a file."""
        if not self.spec.messages or matching_columns(column, row.values):
            return False
        if column not in self._in_other_rows:
            others = itertools.islice(read_rows(self.spec), _ROWS_TO_LOOK_IN)
            self._in_other_rows[column] = any(matching_columns(column, each.values) for each in others)
        return self._in_other_rows[column]

    def _questions(self, row: Row, *texts: str | None) -> tuple[str, ...]:
        if not (rendered := "".join(filter(None, texts))):
            return ()
        cells = (cell(row, name) for name in self._question_columns)
        bare = "\0".join(str(each) for each in cells if not is_blank(each))
        return (rendered, bare) if bare and bare != rendered else (rendered,)

    def _conversation(
        self, row: Row, values: Mapping[str, Any], lead: str, images: list[Any], targets: tuple[str, ...]
    ) -> dict[str, Any]:
        """The example's fields. With `targets` the conversation is the prompt, and otherwise it ends in the answer."""
        conversation = _read_messages(row, values)
        messages = conversation.messages
        for message in messages:
            _text(message["content"], "content", row.origin)
        if "image" not in values and any(IMAGE_TAG in message["content"] for message in messages):
            usual = chat_rows.usual_cell(row, *chat_rows.IMAGE_COLUMNS[: None if conversation.image_parts else 2])
            images = listed(usual)
        fields = self._chat(row, values, conversation, images)
        fields["questions"] = ("".join(message["content"] for message in messages if message["role"] == "user"),)
        chat_rows.first_question(messages)["content"] = lead + chat_rows.first_question(messages)["content"]
        if any(one["role"] == following["role"] == "assistant" for one, following in itertools.pairwise(messages)):
            fields["remarks"] += (_TURNS_IN_A_ROW,)
        *earlier, last = messages
        if last["role"] != "assistant":
            return fields | _answer_of(targets)
        if not earlier:
            raise EmptyFieldError(row.origin, "the prompt in messages")
        fields["messages"] = tuple(earlier)
        reference = split_reasoning(last["content"])[1]
        if targets == (reference,) and "tool_calls" not in last:
            return fields | {"answer": last | {"weight": 1}}
        if targets:
            unread = tuple(key for key in fields["unread_keys"] if key.place == "tool" or key.position < len(earlier))
            return fields | _answer_of(targets) | {"remarks": (*fields["remarks"], _REPLACED), "unread_keys": unread}
        if not reference.strip() and "tool_calls" not in last:
            advice = None
            for key in fields["unread_keys"]:
                if key.changes == "target" and key.position == len(earlier):
                    advice = f"If its key `{key.name}` holds the answer, move that to `content` or `tool_calls`."
            raise EmptyFieldError(row.origin, "the last turn of messages", advice)
        return fields | {"answer": last, "references": (reference,)}

    def _chat(self, row: Row, values: Mapping[str, Any], conversation: Read, images: list[Any]) -> dict[str, Any]:
        spec, messages, unread = self.spec, conversation.messages, conversation.unread_keys
        if images := chat_rows.placed_images(messages, conversation.image_parts, images, row.origin):
            chat_rows.without_leading_tags(messages, len(images))
        # A column that the config has given another job is not looked at a second time.
        others = {name: value for name, value in row.values.items() if column_key(name) not in self._named_columns}
        unnamed = row._replace(values=others)
        system = values.get("system", chat_rows.usual_system(unnamed) if spec.system is None else spec.system)
        if not is_blank(system) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(system, "system", row.origin)})
            unread = [key._replace(position=key.position + 1) for key in unread]
        if "tools" in values:
            tools = chat_rows.tools_of(row, values["tools"])
        else:
            tools = chat_rows.usual_tools(unnamed, is_conversation=bool(spec.messages))
        if spec.system is not None:  # the config has said what the system prompt is
            unnamed = row._replace(values={name: value for name, value in others.items() if defines_tools(value)})
        own = values.get("template_args") or chat_rows.usual_cell(row, "chat_template_kwargs")
        fixed = spec.template_args if isinstance(spec.template_args, dict) else {}
        return {
            "messages": tuple(messages),
            "images": images,
            "tools": tools,
            "template_args": chat_rows.arguments_of(row, own) | fixed,
            "unread_keys": (*unread, *unread_tool_keys(tools or ())),
            "remarks": tuple(chat_rows.unused_columns(unnamed, messages, has_tools=bool(tools or spec.tools))),
        }

    def with_prediction(self, example: Example, saved: Row) -> Example:
        """The prediction comes from the second file alone, even if the data has a column of the same name."""
        prediction = self._joined(saved) if self._joined else None
        return replace(example, row={**saved.values, **example.row}, prediction=prediction)

    def _value(self, source: Field, row: Row) -> Any:
        if source.is_column and source.key in _MAY_BE_MISSING and self._lacks(row, source.columns[0]):
            return None
        key, value = source.key, source(row)
        if row.table and source.is_column and key in _MAY_BE_LISTS and isinstance(value, str):
            value = self._list_in_cell(value, key, row)
        cells = [cell(row, name) for name in source.columns]
        if not is_blank(value) or key in _MAY_BE_EMPTY:
            self.empty_cells.update((key, name) for name in source.shown if is_blank(cell(row, name)) and value)
            return (
                [each for each in value if not is_blank(each)] if key == "target" and isinstance(value, list) else value
            )
        no_items = value == [] or (value is None and [] in cells)
        if (key == "label" and no_items) or (
            key == "target" and (self.spec.unanswerable or row.values.get("reference_calls"))
        ):
            return []  # a multi-label row may have no label, and a question no answer
        if key == "target" and no_items:
            raise EmptyFieldError(row.origin, key, "If the question has no answer, set `unanswerable: true`.")
        if not any(map(is_blank, cells)):
            raise EmptyFieldError(row.origin, key, "Its columns are not, so check its template.")
        raise EmptyFieldError(row.origin, key)

    def _list_in_cell(self, text: str, key: str, row: Row) -> str | list[str]:
        """pandas writes a list into a cell as Python prints it, which could also be an answer's own text."""
        is_python = _LIST_OF_TEXTS.fullmatch(text)
        if self.spec.list_cells or (self.spec.list_cells is None and key == "choices"):
            with suppress(ValueError, SyntaxError, RecursionError):
                if is_python:
                    return [ast.literal_eval(each) for each in re.findall(_QUOTED, text)]
                if isinstance(items := json.loads(text), list):
                    return items
        elif self.spec.list_cells is None and is_python and key != "prediction":
            problem = f"{row.origin}: `{key}` looks like a list that was written into a cell. {_LIST_ADVICE}"
            if "'" in text.replace(" ", "")[:2]:
                raise GenexpError(problem)
            if not self._warned_of_lists:  # JSON is a usual thing for a model to write
                log.warning("%s", problem)
                self._warned_of_lists = True
        return text


def _read_messages(row: Row, values: Mapping[str, Any]) -> Read:
    """Read `messages`, and after them the turns that `target` holds, if it holds turns."""
    clean = without_padding if row.columnar else lambda value: value
    is_prompt = "target" in values or "completion" in values
    conversation = read_conversation(clean(values["messages"]), row.origin, is_prompt)
    if "completion" in values:
        completion = read_conversation(listed(clean(values["completion"])), f"{row.origin}, `target`")
        for key in completion.unread_keys:
            conversation.unread_keys.append(key._replace(position=key.position + len(conversation.messages)))
        conversation.messages.extend(completion.messages)
        conversation.image_parts.extend(completion.image_parts)
    return conversation


def _answer_of(targets: tuple[str, ...]) -> dict[str, Any]:
    """A chat target's reasoning is trained, and is no part of the reference."""
    if len(targets) != 1 or "</think>" not in targets[0]:
        return {}
    return {"answer": {"role": "assistant", "content": targets[0]}, "references": (split_reasoning(targets[0])[1],)}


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

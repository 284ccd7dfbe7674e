"""Turning a raw row into an `Example`, by evaluating the spec's fields on it and reading any conversation."""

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
from genexp.data import chat_rows, pairs
from genexp.data.conversations import (
    IMAGE_TAG,
    Conversation,
    Message,
    read_conversation,
    split_reasoning,
    without_padding,
)
from genexp.data.example import Example
from genexp.data.fields import Field
from genexp.data.images import image_path
from genexp.data.row import Row, cell, column_key, is_blank, matching_columns
from genexp.data.sources import read_rows
from genexp.data.spec import DataSpec
from genexp.data.tools import defines_tools, listed, unread_tool_keys

log = logging.getLogger(__name__)

FIELD_KEYS = (
    "text",
    "text_pair",
    "prompt",
    "target",
    "messages",
    *pairs.SIDES,
    "tools",
    "image",
    "label",
    "prediction",
)
_MAY_BE_EMPTY = ("image", "tools", "template_args", "system", "prediction")
_MAY_BE_MISSING = ("image", "tools", "template_args")
_ROWS_TO_LOOK_IN = 100_000
_MAY_BE_LISTS = ("target", "choices", "label", "prediction")
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]|\\.)*+{quote}" for quote in "'\"")
_LIST_OF_TEXTS = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED})[\s,]*+)++\]\s*")
_LIST_ADVICE = "Set `list_cells` to true to read its items, or to false to read it as text."
TURNS_IN_A_ROW = (
    "have two assistant turns in a row. They stay separate turns, and only a conversation's last turn is its reference"
)
_REPLACED = "end with an assistant's turn, which `target` replaces"


class EmptyFieldError(GenexpError):
    """A field that must hold something is empty."""

    def __init__(self, origin: str, key: str, advice: str | None = None, problem: str | None = None) -> None:
        """`advice` replaces the usual one to skip the row, where that would hide the cause."""
        super().__init__(f"{origin}: {problem or f'`{key}` is empty'}")
        self.key, self.advice = key, advice


class Renderer:
    """Makes examples from rows, by one spec."""

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec
        self._fields = {key: Field(key, getattr(spec, key)) for key in FIELD_KEYS if getattr(spec, key) is not None}
        if isinstance(spec.template_args, str):
            self._fields["template_args"] = Field("template_args", spec.template_args)
        if re.fullmatch(r"\{\{[^{}]+\}\}", spec.system or ""):  # any other system prompt is text, braces and all
            self._fields["system"] = Field("system", spec.system or "")
        choices = (spec.choices,) if isinstance(spec.choices, str) else spec.choices or ()
        self._choices = [Field("choices", source) for source in choices]
        self._warned_of_lists = False
        self._in_other_rows: dict[str, bool] = {}
        self._saved_prediction_field = self._fields.pop("prediction", None) if spec.prediction_path else None
        inputs = [field for field in (*self._fields.values(), *self._choices) if field.key != "prediction"]
        self.empty_cells: Counter[tuple[str, str]] = Counter()
        """How often a template had nothing to show for a column, by field and column."""
        self.input_columns = sorted({name for field in inputs for name in field.columns})
        self._question_columns = self.columns_of("text", "text_pair", "prompt")
        self.columns = self.input_columns + (self._fields["prediction"].columns if "prediction" in self._fields else [])
        self._named_columns = set(map(column_key, self.columns))

    def columns_of(self, *keys: str) -> list[str]:
        return [name for key in keys if key in self._fields for name in self._fields[key].columns]

    def inputs(self, example: Example) -> list[Any]:
        """Return the cells that the example was made from, apart from any prediction."""
        row = Row(example.row, example.origin)
        return [cell(row, name) for name in self.input_columns if matching_columns(name, row.values)]

    def __call__(self, row: Row, index: int, prefix: str = "") -> Example:
        """Return the row's example. `prefix` goes before its prompt, and includes any shots."""
        values = {key: self._value(field, row) for key, field in self._fields.items()}
        if "chosen" in values:
            return self._pair(row, values, index, prefix)
        if chat_rows.holds_turns(values.get("prompt")):  # TRL's data calls a conversation so far a prompt.
            values["messages"] = values.pop("prompt")
        return self._example(row, values, index, prefix)

    def _pair(self, row: Row, values: dict[str, Any], index: int, prefix: str) -> Example:
        """Return the example of a pair's prompt, which holds an example for each of the two answers."""
        try:
            pair = pairs.read_pair(row, values, self.spec.chat)
        except pairs.BrokenPair as error:
            raise EmptyFieldError(
                row.origin, "chosen", "To leave such rows out, set `on_empty: skip`.", str(error)
            ) from None
        shared = {key: value for key, value in values.items() if key not in ("prompt", "messages", *pairs.SIDES)}
        side_values: list[dict[str, Any]]
        if isinstance(pair, pairs.TextPair):
            side_values = [{"prompt": pair.prompt, "target": answer} for answer in pair.answers]
            answer_turns = 1
        else:
            side_values = [{"messages": conversation} for conversation in pair.conversations]
            answer_turns = len(pair.conversations[0].messages) - pair.prompt_turns
        chosen, rejected = (self._example(row, shared | side, index, prefix) for side in side_values)
        prompt = replace(chosen, answer=None, references=(), unread_keys=(), remarks=pair.remarks)
        if chosen.messages:
            # A side's `messages` are all its turns but the last.
            prompt = replace(prompt, messages=chosen.messages[: len(chosen.messages) + 1 - answer_turns])
        return replace(prompt, chosen=chosen, rejected=rejected)

    def _example(self, row: Row, values: dict[str, Any], index: int, prefix: str) -> Example:
        spec, origin = self.spec, row.origin
        text, text_pair, prompt = (
            _text(values[key], key, origin) if key in values else None for key in ("text", "text_pair", "prompt")
        )
        if "messages" in values and chat_rows.holds_turns(values.get("target")):  # TRL's `prompt` and `completion`
            values["completion"] = values.pop("target")
        references = _texts(values["target"], "target", origin) if "target" in values else ()
        questions = self._questions(row, text, text_pair, prompt)
        lead = prefix + (spec.instruction or "")
        if lead:
            if text is not None and prompt is None and not references:
                text = lead + text
            elif "messages" not in values:
                prompt = lead + (prompt or text or "")
        references = tuple(reference for reference in references if reference.strip())
        if "target" in values and not references:
            references = ("",)  # The question is unanswerable, so the right answer is the empty one.
        image_cell = values.get("image")
        image_cells = image_cell if isinstance(image_cell, list | tuple) else [image_cell]
        fields: dict[str, Any] = {
            "references": references,
            "images": [image for image in image_cells if not is_blank(image)],
        }
        if "messages" in values:
            fields |= self._conversation_fields(row, values, lead, fields["images"], fields["references"])
        elif spec.chat:
            question = Conversation([{"role": "user", "content": prompt or text or ""}], [], [])
            fields |= self._chat_fields(row, values, question, fields["images"]) | _answer_of(fields["references"])
        fields.setdefault("questions", questions)
        images = [image_path(image, row, spec.image_root) for image in fields.pop("images")]
        choices: list[str] = []
        for field in self._choices:
            choices += _texts(self._value(field, row), "choices", origin)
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
            choices=tuple(choices),
            label=values.get("label"),
            prediction=values.get("prediction"),
            **fields,
        )

    def _only_other_rows_have(self, row: Row, column: str) -> bool:
        """Return whether the row lacks a column that other rows have. Only some conversations have images or tools."""
        if not (self.spec.messages or self.spec.chosen) or matching_columns(column, row.values):
            return False
        if column not in self._in_other_rows:
            rows = itertools.islice(read_rows(self.spec), _ROWS_TO_LOOK_IN)
            self._in_other_rows[column] = any(matching_columns(column, other_row.values) for other_row in rows)
        return self._in_other_rows[column]

    def _questions(self, row: Row, *texts: str | None) -> tuple[str, ...]:
        """Return `Example.questions`: the rendered texts joined, and the raw cells joined if that differs."""
        rendered = "".join(filter(None, texts))
        if not rendered:
            return ()
        cells = (cell(row, name) for name in self._question_columns)
        bare = "\0".join(str(value) for value in cells if not is_blank(value))
        return (rendered, bare) if bare and bare != rendered else (rendered,)

    def _conversation_fields(
        self, row: Row, values: Mapping[str, Any], lead: str, images: list[Any], targets: tuple[str, ...]
    ) -> dict[str, Any]:
        """Return the `Example` fields of a row that has `messages`. `lead` goes before the first user turn.

        With `targets` the conversation is the prompt, and otherwise its last turn is the answer.
        """
        conversation = _read_messages(row, values)
        messages = conversation.messages
        for message in messages:
            _text(message["content"], "content", row.origin)
        if "image" not in values and any(IMAGE_TAG in message["content"] for message in messages):
            # A tag may be ordinary text, so columns such as `file_name` count only if the turns have image parts.
            columns = chat_rows.IMAGE_COLUMNS if conversation.image_parts else ("images", "image")
            images = listed(chat_rows.usual_cell(row, *columns))
        fields = self._chat_fields(row, values, conversation, images)
        fields["questions"] = ("".join(message["content"] for message in messages if message["role"] == "user"),)
        question = chat_rows.first_question(messages)
        question["content"] = lead + question["content"]
        if any(turn["role"] == following["role"] == "assistant" for turn, following in itertools.pairwise(messages)):
            fields["remarks"] += (TURNS_IN_A_ROW,)
        return _with_answer(fields, messages, targets, row.origin)

    def _chat_fields(
        self, row: Row, values: Mapping[str, Any], conversation: Conversation, images: list[Any]
    ) -> dict[str, Any]:
        """Return the `Example` fields that every chat row has: messages, images, tools and template arguments."""
        spec = self.spec
        messages = conversation.messages
        unread = conversation.unread_keys
        images = chat_rows.placed_images(messages, conversation.image_parts, images, row.origin)
        if images:
            chat_rows.remove_leading_tags(messages, len(images))
        # A column that the config has given another job is not looked at a second time.
        unnamed_cells = {
            name: value for name, value in row.values.items() if column_key(name) not in self._named_columns
        }
        unnamed = row._replace(values=unnamed_cells)
        system = values.get("system", chat_rows.usual_system(unnamed) if spec.system is None else spec.system)
        if not is_blank(system) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(system, "system", row.origin)})
            unread = [key._replace(position=key.position + 1) for key in unread]
        if "tools" in values:
            tools = chat_rows.tools_of(row, values["tools"])
        else:
            tools = chat_rows.usual_tools(unnamed, is_conversation="messages" in values)
        if spec.system is not None:
            # The config sets the system prompt, so only columns of tools are worth a remark.
            unnamed = row._replace(
                values={name: value for name, value in unnamed_cells.items() if defines_tools(value)}
            )
        row_arguments = values.get("template_args") or chat_rows.usual_cell(row, "chat_template_kwargs")
        spec_arguments = spec.template_args if isinstance(spec.template_args, dict) else {}
        return {
            "messages": tuple(messages),
            "images": images,
            "tools": tools,
            "template_args": chat_rows.arguments_of(row, row_arguments) | spec_arguments,
            "unread_keys": (*unread, *unread_tool_keys(tools or ())),
            "remarks": tuple(chat_rows.unused_columns(unnamed, messages, has_tools=bool(tools or spec.tools))),
        }

    def with_prediction(self, example: Example, saved: Row) -> Example:
        """Return the example with the prediction of `saved`, even if the data has a column of the same name."""
        prediction = self._saved_prediction_field(saved) if self._saved_prediction_field else None
        return replace(example, row={**saved.values, **example.row}, prediction=prediction)

    def _value(self, field: Field, row: Row) -> Any:
        """Return the field's value in this row. Raise `EmptyFieldError` if it is empty and may not be."""
        if field.is_column and field.key in _MAY_BE_MISSING and self._only_other_rows_have(row, field.columns[0]):
            return None
        key = field.key
        value = field(row)
        if row.table and field.is_column and key in _MAY_BE_LISTS and isinstance(value, str):
            value = self._list_in_cell(value, key, row)
        cells = [cell(row, name) for name in field.columns]
        if not is_blank(value) or key in _MAY_BE_EMPTY:
            self.empty_cells.update((key, name) for name in field.shown if is_blank(cell(row, name)) and value)
            if key == "target" and isinstance(value, list):
                return [answer for answer in value if not is_blank(answer)]
            return value
        no_items = value == [] or (value is None and [] in cells)
        if key == "label" and no_items:
            return []  # A multi-label row may have no label.
        if key == "target" and (self.spec.unanswerable or row.values.get("reference_calls")):
            return []  # The question has no answer, or is answered by tool calls.
        if key == "target" and no_items:
            raise EmptyFieldError(row.origin, key, "If the question has no answer, set `unanswerable: true`.")
        if not any(map(is_blank, cells)):
            raise EmptyFieldError(row.origin, key, "Its columns are not, so check its template.")
        raise EmptyFieldError(row.origin, key)

    def _list_in_cell(self, text: str, key: str, row: Row) -> str | list[str]:
        """Return the list that a table's cell spells out, or else its text.

        pandas writes a list into a cell as Python prints it, but an answer's own text could look the same.
        """
        is_python = _LIST_OF_TEXTS.fullmatch(text)
        if self.spec.list_cells or (self.spec.list_cells is None and key == "choices"):
            with suppress(ValueError, SyntaxError, RecursionError):
                if is_python:
                    return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, text)]
                items = json.loads(text)
                if isinstance(items, list):
                    return items
        elif self.spec.list_cells is None and is_python and key != "prediction":
            problem = f"{row.origin}: `{key}` looks like a list that was written into a cell. {_LIST_ADVICE}"
            starts_with_single_quote = "'" in text.replace(" ", "")[:2]
            if starts_with_single_quote:
                raise GenexpError(problem)
            if not self._warned_of_lists:  # JSON is a usual thing for a model to write
                log.warning("%s", problem)
                self._warned_of_lists = True
        return text


def _read_messages(row: Row, values: Mapping[str, Any]) -> Conversation:
    """Conversation `messages`, and after them the turns that `target` holds, if it holds turns."""
    if isinstance(values["messages"], Conversation):  # One side of a pair, which has been read already.
        return values["messages"]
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


def _with_answer(
    fields: dict[str, Any], messages: list[Message], targets: tuple[str, ...], origin: str
) -> dict[str, Any]:
    """Return the fields with the answer set apart from the prompt. It is `targets`, or else the last turn."""
    *earlier, last = messages
    if last["role"] != "assistant":
        return fields | _answer_of(targets)
    if not earlier:
        raise EmptyFieldError(origin, "the prompt in messages")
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
        raise EmptyFieldError(origin, "the last turn of messages", advice)
    return fields | {"answer": last, "references": (reference,)}


def _answer_of(targets: tuple[str, ...]) -> dict[str, Any]:
    """Return the fields for a chat target with think tags: training learns all of it, and scoring only the answer."""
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
    return tuple(_text(item, key, origin) for item in (value if isinstance(value, list | tuple) else [value]))

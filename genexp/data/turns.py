"""Splitting conversations into one example for each of the assistant's turns, each with its true history."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from genexp.core.errors import GenexpError
from genexp.data.conversations import IMAGE_TAG, Message, split_reasoning
from genexp.data.example import Example, Turn
from genexp.data.loading import iter_examples
from genexp.data.predictions import Predictions, prediction_columns
from genexp.data.rendering import TURNS_IN_A_ROW, Renderer
from genexp.data.row import Row, matching_columns
from genexp.data.spec import DataSpec

_COLUMNS_OF_A_TURNS_SAMPLE = {"index", "conversation", "turn"}


def read_turns(spec: DataSpec) -> list[Example]:
    """Return an example for each turn to score. The spec's `limit`, `where` and `shuffle` choose whole conversations.

    Saved predictions are either a list in each row, or a samples file that has a line for each turn.
    """
    saved_columns = prediction_columns(spec.prediction_path) if spec.prediction_path else []
    has_line_per_turn = _COLUMNS_OF_A_TURNS_SAMPLE.issubset(saved_columns)
    row_spec = replace(spec, prediction=None, prediction_path=None) if has_line_per_turn else spec
    examples: list[Example] = []
    for conversation in iter_examples(row_spec, for_scoring=True):
        turns = _turns_of(conversation)
        if row_spec.prediction and conversation.messages:
            turns = _with_listed_predictions(turns, conversation)
        for turn in turns:
            examples.append(replace(turn, index=len(examples), spec=spec))
    return list(_with_saved_samples(examples, spec)) if has_line_per_turn else examples


def turn_in_sample(example: Example) -> Turn | None:
    """Return which turn the row is, if it comes from the samples file of an evaluator that scored every turn."""
    row = example.row
    is_sample = example.spec.prediction and not example.messages and _COLUMNS_OF_A_TURNS_SAMPLE.issubset(row)
    if is_sample and isinstance(row["conversation"], int) and isinstance(row["turn"], int):
        return Turn(row["conversation"], row["turn"])
    return None


def is_scored(messages: Sequence[Message], position: int) -> bool:
    """Whether a turn of the history is an answer of the assistant's, and not a greeting, empty, or only context."""
    message = messages[position]
    if message["role"] != "assistant" or not message.get("weight", 1):
        return False
    follows_a_question = any(earlier["role"] not in ("system", "developer") for earlier in messages[:position])
    return follows_a_question and bool("tool_calls" in message or split_reasoning(message["content"])[1].strip())


def _turns_of(conversation: Example) -> list[Example]:
    messages = conversation.messages
    if not messages:
        return [conversation]
    turns = []
    for position in range(len(messages)):
        if is_scored(messages, position):
            turns.append(_up_to(conversation, messages[:position], messages[position]))
    # A log may end with a tool's reply, and then has no last answer. One with no answer at all is refused later.
    if conversation.references or not turns:
        turns.append(conversation)
    return [_numbered(turn) for turn in turns]


def _up_to(conversation: Example, history: tuple[Message, ...], answer: Message) -> Example:
    """Return the example that the row would give if its conversation ended with `answer`."""
    later_messages = (conversation.messages or ())[len(history) :]
    later_questions = "".join(message["content"] for message in later_messages if message["role"] == "user")
    later_images = sum(message["content"].count(IMAGE_TAG) for message in later_messages)
    images = conversation.images[: len(conversation.images) - later_images]
    unread_keys = [key for key in conversation.unread_keys if key.place == "tool" or key.position <= len(history)]
    return replace(
        conversation,
        messages=history,
        answer=answer,
        references=(split_reasoning(answer["content"])[1],),
        image=images[0] if images else None,
        more_images=images[1:],
        questions=tuple(question.removesuffix(later_questions) for question in conversation.questions),
        unread_keys=tuple(unread_keys),
        # This column holds the calls of the row's last turn.
        row={name: value for name, value in conversation.row.items() if name != "reference_calls"},
    )


def _numbered(example: Example) -> Example:
    """Return the example with its `turn`. Its index is still its conversation's."""
    number = 1 + sum(message["role"] == "assistant" for message in example.messages or ())
    # As a column, the number can be named by `group_by`. A column of the data's own keeps its name.
    row = example.row if matching_columns("turn", example.row) else {**example.row, "turn": number}
    return replace(
        example,
        turn=Turn(example.index, number),
        origin=f"{example.origin}, the assistant's turn {number}",
        row=row,
        remarks=tuple(remark for remark in example.remarks if remark != TURNS_IN_A_ROW),
    )


def _with_listed_predictions(turns: list[Example], conversation: Example) -> list[Example]:
    """Give each turn its item of the row's list of predictions. A single turn's prediction needs no list."""
    saved: Any = conversation.prediction
    if saved is None:  # A list of nothing but empty answers is read as an empty cell.
        return turns
    predictions = saved if isinstance(saved, list) else [saved]
    if len(predictions) == len(turns):
        return [replace(turn, prediction=prediction) for turn, prediction in zip(turns, predictions, strict=True)]
    if len(turns) == 1:  # The list holds that turn's parallel calls, or its samples.
        return turns
    raise GenexpError(
        f"{conversation.origin}: `turns: all` scores {len(turns)} turns here, and `prediction` has {len(predictions)}. "
        "Give a list with one prediction for each turn."
    )


def _with_saved_samples(turns: Sequence[Example], spec: DataSpec) -> Iterator[Example]:
    render, predictions = Renderer(spec), Predictions(str(spec.prediction_path))
    for turn in turns:
        yield render.with_prediction(turn, predictions.of(Row(turn.row, turn.origin), turn))
    if spec.limit is None:
        predictions.check_all_used(None)

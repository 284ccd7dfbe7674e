"""One evaluator's samples at every step, packed for report.html. Notices tell the reader what was left out to fit."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from genexp import compat
from genexp.core.files import DamagedError
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.sample import Sample
from genexp.reporting.answers import as_text, call_text, said_in, score_in, shown_answer
from genexp.reporting.pictures import MOST_PICTURES, Pictures
from genexp.reporting.saved_evaluation import ScoreColumn, score_column
from genexp.reporting.summary import RunSummary
from genexp.runs.folder import RunFolder
from genexp.runs.records import DeclaredMetric

# These keep the page quick to open.
_MOST_ANSWERS = 100_000
_MOST_CHARACTERS = 48_000_000
_SHORTEST_CUT = 2_000


def samples_of(summary: RunSummary, name: str, share: float, pictures: Pictures) -> dict[str, Any] | None:
    """Return what page/sample_data.js reads, or None without predictions. It may fill `share` of the size limits."""
    run = summary.run
    steps = run.sample_steps(name)
    rows = _first_readable_samples(run, name, steps[::-1])
    if all(row.prediction is None and not row.failure(None) for row in rows):
        return None
    presentation, declared = summary.presentations[name], summary.manifest["evaluators"][name]
    column, higher_is_better = _score_column(presentation, declared, rows) or (None, True)
    # An untrained model often writes much more than a trained one, or much less.
    first_rows = _first_readable_samples(run, name, steps) if len(steps) > 1 else rows
    stride, max_chars = _limits(first_rows, rows, presentation, len(steps), share)
    if len(first_rows) == len(rows):  # A row that failed lacks texts such as its choices, which another step has.
        rows = [first if last.failure(None) else last for first, last in zip(first_rows, rows, strict=True)]
    shown_rows = rows[::stride]

    shown_steps, means, answers, notices = [], [], [], []
    packer = _AnswerPacker(presentation, column, max_chars)
    for step in steps:
        step_rows = _samples_if_readable(run, name, step)
        if len(step_rows) != len(rows):
            problem = f"has {len(step_rows):,} of {len(rows):,} rows" if step_rows else "is damaged"
            notices.append(f"Step {step} is left out: its file {problem}.")
            continue
        shown_steps.append(step)
        means.append(_mean_score(step_rows, column))
        answers.append(packer.pack_step(step_rows[::stride]))

    if stride > 1:
        notices.append(
            f"Showing a subset: {len(shown_rows):,} of {len(rows):,} examples, evenly spaced. "
            "The samples folder has them all."
        )
    if max_chars:
        notices.append(
            f"Texts over {max_chars:,} characters keep only their two ends here, and search sees only those."
        )
    examples = _examples(shown_rows, presentation, max_chars, pictures)
    if missing := sum(isinstance(picture, str) for example in examples for picture in example.get("pictures", ())):
        notices.append(f"Pictures not shown: {missing:,}. Their files moved, or they follow the first {MOST_PICTURES}.")
    return {
        "steps": [step for step, file_step in summary.scored_steps(name).items() if file_step in shown_steps],
        "view": presentation.view,
        "graded": presentation.graded,
        "metric": _metric_name(presentation, declared, column, rows),
        # A metric that the evaluator computes itself, such as a judge's, need not run from 0 to 1.
        "hasOwnScale": column in declared and not declared[column]["mean_of"],
        "higherIsBetter": higher_is_better,
        "means": means,
        "notices": notices,
        "examples": examples,
        "answers": answers,
    }


def _score_column(
    presentation: Presentation, declared: Mapping[str, DeclaredMetric], rows: list[Sample]
) -> ScoreColumn | None:
    if presentation.view == "pairwise":
        return ScoreColumn("win", higher_is_better=True)
    return score_column(declared, next((row for row in rows if not row.failure(None)), rows[0]))


def _metric_name(
    presentation: Presentation, declared: Mapping[str, DeclaredMetric], column: str | None, rows: list[Sample]
) -> str | None:
    """Return the name of the metric that a row's score counts towards. Tasks may each have their own."""
    for name, metric in declared.items():
        if metric["better"] and (presentation.view == "pairwise" or (column and metric["mean_of"] == column)):
            return name
    names = dict.fromkeys(row.get("score_metric") or compat.score_metric_of(row) for row in rows)
    return " or ".join(filter(None, names)) or column


class _AnswerPacker:
    """Packs an answer as [score, version, parts], or as [score] if its parts are as at the step before.

    Two of a row's answers have the same version if the model said the same, also in what was cut from the page.
    """

    def __init__(self, presentation: Presentation, score_column: str | None, max_chars: int | None) -> None:
        self._presentation, self._score_column, self._max_chars = presentation, score_column, max_chars
        self._previous: dict[int, dict[str, Any]] = {}
        self._versions: dict[int, dict[int, int]] = {}

    def pack_step(self, rows: list[Sample]) -> list[list[Any]]:
        answers = []
        for position, row in enumerate(rows):
            answer = shown_answer(row, self._presentation, self._score_column)
            packed: list[Any] = [score_in(row, self._score_column)]
            if answer != self._previous.get(position):
                versions = self._versions.setdefault(position, {})
                packed += [versions.setdefault(hash(said_in(answer)), len(versions)), _cut(answer, self._max_chars)]
            self._previous[position] = answer
            answers.append(packed)
        return answers


def _mean_score(rows: list[Sample], column: str | None) -> float | None:
    scores = [score_in(row, column) for row in rows]
    finite = [score for score in scores if score is not None]
    return math.fsum(finite) / len(finite) if finite else None


def _first_readable_samples(run: RunFolder, name: str, steps: list[int]) -> list[Sample]:
    for step in steps:
        if samples := _samples_if_readable(run, name, step):
            return samples
    return []


def _samples_if_readable(run: RunFolder, name: str, step: int) -> list[Sample]:
    try:
        return run.samples(name, step)
    except DamagedError:
        return []


def _limits(
    first_rows: list[Sample], last_rows: list[Sample], presentation: Presentation, step_count: int, share: float
) -> tuple[int, int | None]:
    """Return (stride, max_chars): keep every stride-th row, and cut texts to max_chars, unless that is None."""
    stride = math.ceil(len(last_rows) * step_count / (_MOST_ANSWERS * share))

    def answer_lengths(rows: list[Sample]) -> list[int]:
        return list(_lengths([shown_answer(row, presentation, None) for row in rows[::stride]]))

    lengths = answer_lengths(first_rows) + answer_lengths(last_rows) * (step_count - 1)
    lengths += [len(rest) for _, rest in _front_coded([as_text(row.prompt) for row in last_rows[::stride]])]
    lengths += _lengths([_fixed_texts(row, presentation) for row in last_rows[::stride]])

    # Texts are cut first. More rows are dropped only if the shortest cut still doesn't fit.
    room = _MOST_CHARACTERS * share
    max_chars = max(lengths)
    size = sum(lengths)
    while size > room and max_chars > _SHORTEST_CUT:
        max_chars = max(_SHORTEST_CUT, max_chars // 2)
        size = sum(min(length, max_chars) for length in lengths)
    stride *= max(1, math.ceil(size / room))
    return stride, max_chars if max_chars < max(lengths) else None


def _lengths(value: Any) -> Iterator[int]:
    """Yield the length of each text or number in the value."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _lengths(item)
    else:
        yield len(str(value))


def _fixed_texts(row: Sample, presentation: Presentation) -> dict[str, Any]:
    """Return a sample's texts, other than its prompt, that are the same at every step."""
    references = [*map(as_text, row.references), *map(call_text, row.reference_calls)]
    texts: dict[str, Any] = {"references": list(filter(None, references))}
    if presentation.view == "choices" and row.choices:
        texts["choices"] = row.choices
    if presentation.view == "pairwise" and "against" in row:
        texts["against"] = as_text(row["against"])
    return texts


def _examples(
    rows: list[Sample], presentation: Presentation, max_chars: int | None, pictures: Pictures
) -> list[dict[str, Any]]:
    """Return the parts of each sample that are the same at every step, such as its prompt and references."""
    examples = []
    for row, prompt in zip(rows, _front_coded([_cut(as_text(row.prompt), max_chars) for row in rows]), strict=True):
        optional = {
            "id": as_text(row.get("id")),
            "group": row.get(presentation.group_column or "") if row.group is None else row.group,
            "seen": row.seen_in_training,
            "pictures": [pictures.of(path) for path in row.images],
            "questionLength": _question_length(row, max_chars),
        }
        example = {"index": row.index, "prompt": prompt, **_cut(_fixed_texts(row, presentation), max_chars)}
        examples.append(example | {key: value for key, value in optional.items() if value})
    return examples


def _question_length(row: Sample, max_chars: int | None) -> int | None:
    """Return how much of the prompt's end is the question, where the evaluator says so and it isn't cut."""
    if not isinstance(row.get("question_start"), int):
        return None
    prompt = as_text(row.prompt)
    question = prompt[row["question_start"] :]
    return _length_in_javascript(question) if _cut(prompt, max_chars).endswith(question) else None


def _front_coded(texts: list[str]) -> list[tuple[int, str]]:
    """Return each text as (length of the prefix shared with the text before, the rest).

    This stores few-shot examples and instructions once, where every prompt starts with them.
    """
    common = (os.path.commonprefix(pair) for pair in zip(["", *texts], texts, strict=False))
    return [(_length_in_javascript(start), text[len(start) :]) for start, text in zip(common, texts, strict=True)]


def _length_in_javascript(text: str) -> int:
    """JavaScript counts UTF-16 units."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def _cut(value: Any, max_chars: int | None) -> Any:
    """Return the value with each of its texts that is too long reduced to its two ends."""
    if not max_chars:
        return value
    if isinstance(value, dict):
        return {key: _cut(item, max_chars) for key, item in value.items()}
    if isinstance(value, list):
        return [_cut(item, max_chars) for item in value]
    if not isinstance(value, str) or len(value) <= max_chars:
        return value
    start, end = value[: max_chars // 2], value[-max_chars // 2 :]
    return f"{start}\n[… {len(value) - max_chars:,} characters left out …]\n{end}"

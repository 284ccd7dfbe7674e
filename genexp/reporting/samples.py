"""One evaluator's samples at every step, packed for report.html. Notices tell the reader what was left out to fit."""

import base64
import io
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.core.files import DamagedError
from genexp.data.images import load_image
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.sample import Sample
from genexp.reporting.saved_evaluation import score_column
from genexp.reporting.summary import RunSummary
from genexp.runs.folder import RunFolder

# These keep the page quick to open.
_MOST_ANSWERS = 100_000
_MOST_CHARACTERS = 48_000_000
_MOST_PICTURES = 300
_SHORTEST_CUT = 2_000
_THUMBNAIL_SIDE = 224


class Pictures:
    """The report's thumbnails, as data URLs. A file is encoded once, however many samples show it."""

    def __init__(self) -> None:
        self.encoded: list[str] = []
        self._known: dict[str, int | str] = {}

    def of(self, path: str) -> int | str:
        """Return the picture's index in `encoded`, or a text that says why it isn't shown."""
        if path not in self._known:
            has_room = len(self.encoded) < _MOST_PICTURES
            self._known[path] = self._encode(path) if has_room else f"not included: {path}"
        return self._known[path]

    def _encode(self, path: str) -> int | str:
        encoded = io.BytesIO()
        try:
            load_image(Path(path), "report", at_most=_THUMBNAIL_SIDE).save(encoded, "JPEG", quality=80)
        except GenexpError:
            return f"missing or unreadable: {path}"
        self.encoded.append("data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode())
        return len(self.encoded) - 1


def samples_of(summary: RunSummary, name: str, share: float, pictures: Pictures) -> dict[str, Any] | None:
    """Return what page/samples.js shows, or None without predictions. It may fill `share` of the size limits."""
    run = summary.run
    steps = run.sample_steps(name)
    rows = _latest_readable_samples(run, name, steps)
    if all(row.prediction is None for row in rows):
        return None
    column, higher_is_better = score_column(summary.manifest["evaluators"][name], rows[0]) or (None, True)
    presentation = summary.presentations[name]
    stride, max_chars = _limits(rows, presentation, len(steps), share)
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
        notices.append(
            f"{missing:,} pictures are not shown: their files have moved, or they follow the first {_MOST_PICTURES}."
        )
    return {
        "steps": [step for step, file_step in summary.scored_steps(name).items() if file_step in shown_steps],
        "score": column,
        "higherIsBetter": higher_is_better,
        "means": means,
        "notices": notices,
        "examples": examples,
        "answers": answers,
    }


class _AnswerPacker:
    """Packs an answer as [score, text, details] or [score, text], or as [score] if it is as at the step before."""

    def __init__(self, presentation: Presentation, score_column: str | None, max_chars: int | None) -> None:
        self._presentation, self._score_column, self._max_chars = presentation, score_column, max_chars
        self._previous: dict[int, tuple[str, dict[str, str]]] = {}

    def pack_step(self, rows: list[Sample]) -> list[list[Any]]:
        answers = []
        for position, row in enumerate(rows):
            text = _answer(row)
            details = {label: _text(row[key]) for key, label in self._presentation.details.items() if row.get(key)}
            packed: list[Any] = [_score(row, self._score_column)]
            if (text, details) != self._previous.get(position):
                packed.append(_cut(text, self._max_chars))
                if details:
                    packed.append({label: _cut(detail, self._max_chars) for label, detail in details.items()})
            self._previous[position] = text, details
            answers.append(packed)
        return answers


def _mean_score(rows: list[Sample], column: str | None) -> float | None:
    scores = [_score(row, column) for row in rows]
    finite = [score for score in scores if score is not None]
    return math.fsum(finite) / len(finite) if finite else None


def _latest_readable_samples(run: RunFolder, name: str, steps: list[int]) -> list[Sample]:
    for step in reversed(steps):
        if samples := _samples_if_readable(run, name, step):
            return samples
    return []


def _samples_if_readable(run: RunFolder, name: str, step: int) -> list[Sample]:
    try:
        return run.samples(name, step)
    except DamagedError:
        return []


def _limits(rows: list[Sample], presentation: Presentation, step_count: int, share: float) -> tuple[int, int | None]:
    """Return (stride, max_chars): keep every stride-th row, and cut texts to max_chars, unless that is None."""
    stride = math.ceil(len(rows) * step_count / (_MOST_ANSWERS * share))
    answer_lengths = []
    for row in rows[::stride]:
        answer_lengths.append(len(_answer(row)))
        answer_lengths += [len(_text(row.get(key))) for key in presentation.details]
    prompt_lengths = [len(rest) for _, rest in _front_coded([_text(row.prompt) for row in rows[::stride]])]
    lengths = answer_lengths * step_count + prompt_lengths

    # Texts are cut first. More rows are dropped only if the shortest cut still doesn't fit.
    room = _MOST_CHARACTERS * share
    max_chars = max(lengths)
    size = sum(lengths)
    while size > room and max_chars > _SHORTEST_CUT:
        max_chars = max(_SHORTEST_CUT, max_chars // 2)
        size = sum(min(length, max_chars) for length in lengths)
    stride *= max(1, math.ceil(size / room))
    return stride, max_chars if max_chars < max(lengths) else None


def _examples(
    rows: list[Sample], presentation: Presentation, max_chars: int | None, pictures: Pictures
) -> list[dict[str, Any]]:
    """Return the parts of each sample that are the same at every step, such as its prompt and references."""
    examples = []
    for row, prompt in zip(rows, _front_coded([_cut(_text(row.prompt), max_chars) for row in rows]), strict=True):
        references = [reference for reference in (*row.references, *map(_call_text, row.reference_calls)) if reference]
        optional = {
            "id": _text(row.get("id")),
            "group": row.get(presentation.group_column or "") if row.group is None else row.group,
            "seen": row.seen_in_training,
            "pictures": [pictures.of(path) for path in row.images],
        }
        example = {
            "index": row.index,
            "prompt": prompt,
            "references": [_cut(_text(reference), max_chars) for reference in references],
        }
        examples.append(example | {key: value for key, value in optional.items() if value})
    return examples


def _front_coded(texts: list[str]) -> list[tuple[int, str]]:
    """Return each text as (length of the prefix shared with the text before, the rest).

    This stores few-shot examples and instructions once, where every prompt starts with them.
    """
    common = (os.path.commonprefix(pair) for pair in zip(["", *texts], texts, strict=False))
    # JavaScript counts UTF-16 units.
    return [
        (len(start.encode("utf-16-le", "surrogatepass")) // 2, text[len(start) :])
        for start, text in zip(common, texts, strict=True)
    ]


def _answer(row: Sample) -> str:
    return "\n".join(filter(None, [_text(row.prediction), *map(_call_text, row.predicted_calls)]))


def _call_text(call: Mapping[str, Any]) -> str:
    return f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"


def _score(row: Sample, column: str | None) -> float | None:
    value = row.get(column or "")
    if isinstance(value, bool):
        return int(value)
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


def _cut(text: str, max_chars: int | None) -> str:
    if not max_chars or len(text) <= max_chars:
        return text
    return f"{text[: max_chars // 2]}\n[… {len(text) - max_chars:,} characters left out …]\n{text[-max_chars // 2 :]}"

"""One evaluator's samples at every step, as the report holds them. Whatever is left out is said."""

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
from genexp.reporting.pairing import row_score
from genexp.reporting.summary import RunSummary
from genexp.runs.folder import RunFolder

# These keep the page quick to open.
_MOST_ANSWERS = 100_000
_MOST_CHARACTERS = 48_000_000
_MOST_PICTURES = 300
_SHORTEST_CUT = 2_000
_THUMBNAIL_SIDE = 224


class Pictures:
    def __init__(self) -> None:
        self.encoded: list[str] = []
        self._known: dict[str, int | str] = {}

    def of(self, path: str) -> int | str:
        """Its place in `encoded`, or why it isn't shown."""
        if path not in self._known:
            self._known[path] = self._added(path) if len(self.encoded) < _MOST_PICTURES else f"not included: {path}"
        return self._known[path]

    def _added(self, path: str) -> int | str:
        encoded = io.BytesIO()
        try:
            load_image(Path(path), "report", at_most=_THUMBNAIL_SIDE).save(encoded, "JPEG", quality=80)
        except GenexpError:
            return f"missing or unreadable: {path}"
        self.encoded.append("data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode())
        return len(self.encoded) - 1


def samples_of(summary: RunSummary, name: str, share: float, pictures: Pictures) -> dict[str, Any] | None:
    run, steps = summary.run, summary.run.sample_steps(name)
    rows = next(filter(None, (_readable(run, name, step) for step in reversed(steps))), [])
    if all(row.prediction is None for row in rows):
        return None
    field, higher = row_score(summary.manifest["evaluators"][name], rows[0]) or (None, True)
    presentation = summary.presentations[name]
    every, longest = _limits(rows, presentation, len(steps), share)
    examples, answers, means, notices = rows[::every], list[list[Any]](), [], []
    written: list[Any] = [None] * len(examples)
    for step in list(steps):
        if len(at_step := _readable(run, name, step)) != len(rows):
            problem = f"has {len(at_step):,} of {len(rows):,} rows" if at_step else "is damaged"
            notices.append(f"Step {step} is left out: its file {problem}.")
            steps.remove(step)
            continue
        scores = [score for row in at_step if (score := _score(row, field)) is not None]
        means.append(math.fsum(scores) / len(scores) if scores else None)
        answers.append([])
        for at, row in enumerate(at_step[::every]):
            now = _answer(row), {label: _text(row[key]) for key, label in presentation.details.items() if row.get(key)}
            # An answer that is as it was at the step before is only its score.
            texts = (
                [] if now == written[at] else [_cut(now[0], longest), {k: _cut(v, longest) for k, v in now[1].items()}]
            )
            answers[-1].append([_score(row, field), *texts][: 3 if now[1] else 2])
            written[at] = now
    if every > 1:
        notices.append(
            f"Showing a subset: {len(examples):,} of {len(rows):,} examples, evenly spaced. "
            "The samples folder has them all."
        )
    if longest:
        notices.append(f"Texts over {longest:,} characters keep only their two ends here, and search sees only those.")
    shown = _examples(examples, presentation, longest, pictures)
    if lacking := sum(isinstance(each, str) for example in shown for each in example.get("pictures", ())):
        notices.append(
            f"{lacking:,} pictures are not shown: their files have moved, or they follow the first {_MOST_PICTURES}."
        )
    return {
        "steps": [step for step, saved in summary.scored_steps(name).items() if saved in steps],
        "score": field,
        "higherIsBetter": higher,
        "means": means,
        "notices": notices,
        "examples": shown,
        "answers": answers,
    }


def _readable(run: RunFolder, name: str, step: int) -> list[Sample]:
    try:
        return run.samples(name, step)
    except DamagedError:
        return []


def _limits(rows: list[Sample], presentation: Presentation, steps: int, share: float) -> tuple[int, int | None]:
    """Every how-manyth row fits, and how long a text may be. Texts are cut before rows are dropped."""
    every = math.ceil(len(rows) * steps / (_MOST_ANSWERS * share))
    lengths = [
        len(text)
        for row in rows[::every]
        for text in (_answer(row), *(_text(row.get(key)) for key in presentation.details))
    ] * steps
    lengths += [len(own) for _, own in _front_coded([_text(row.prompt) for row in rows[::every]])]
    longest, room = max(lengths), _MOST_CHARACTERS * share
    while (size := sum(min(each, longest) for each in lengths)) > room and longest > _SHORTEST_CUT:
        longest = max(_SHORTEST_CUT, longest // 2)
    return every * max(1, math.ceil(size / room)), longest if longest < max(lengths) else None


def _examples(
    rows: list[Sample], presentation: Presentation, longest: int | None, pictures: Pictures
) -> list[dict[str, Any]]:
    examples = []
    for row, prompt in zip(rows, _front_coded([_cut(_text(row.prompt), longest) for row in rows]), strict=True):
        references = [each for each in (*row.references, *map(_call, row.reference_calls)) if each]
        optional = {
            "id": _text(row.get("id")),
            "group": row.get(presentation.group_column or "") if row.group is None else row.group,
            "seen": row.seen_in_training,
            "pictures": [pictures.of(path) for path in row.images],
        }
        example = {
            "index": row.index,
            "prompt": prompt,
            "references": [_cut(_text(each), longest) for each in references],
        }
        examples.append(example | {key: value for key, value in optional.items() if value})
    return examples


def _front_coded(texts: list[str]) -> list[tuple[int, str]]:
    """Shots and instructions are held once: each text is how much of the one before it repeats, and the rest."""
    common = (os.path.commonprefix(pair) for pair in zip(["", *texts], texts, strict=False))
    # JavaScript counts UTF-16 units.
    return [
        (len(start.encode("utf-16-le", "surrogatepass")) // 2, text[len(start) :])
        for start, text in zip(common, texts, strict=True)
    ]


def _answer(row: Sample) -> str:
    return "\n".join(filter(None, [_text(row.prediction), *map(_call, row.predicted_calls)]))


def _call(call: Mapping[str, Any]) -> str:
    return f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})"


def _score(row: Sample, field: str | None) -> float | None:
    value = row.get(field or "")
    return value + 0 if isinstance(value, int | float) and math.isfinite(value) else None


def _text(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def _cut(text: str, longest: int | None) -> str:
    if not longest or len(text) <= longest:
        return text
    return f"{text[: longest // 2]}\n[… {len(text) - longest:,} characters left out …]\n{text[-longest // 2 :]}"

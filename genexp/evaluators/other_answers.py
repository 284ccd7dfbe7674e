"""The answers that a judge's `against` names: finding them in a run or a file, and matching them to the rows."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from genexp.codecs.chat.marks import Reasoning
from genexp.core import files
from genexp.core.appending import whole_lines
from genexp.core.errors import GenexpError
from genexp.data.example import Example
from genexp.data.formats import format_of
from genexp.data.row import Row, is_blank, is_nan
from genexp.data.sources import read_rows
from genexp.data.spec import Source
from genexp.evaluation.registry import SERVED_SUFFIX
from genexp.evaluation.score import question_text
from genexp.evaluation.task import id_of

_SYSTEM_TURN = re.compile(r"\A(?:system|developer): .*?\n\n(?=user: )", re.DOTALL)


class OtherAnswer(NamedTuple):
    text: str | None
    """None if there is no answer to this row."""
    problem: str = ""
    """Why there is none."""
    failed: bool = False
    """Whether the other side was asked, and its server gave no answer."""
    truncated: bool = False
    """Whether it was cut off at the other side's `max_new_tokens`."""


def find_answers(against: str, name: str, examples: Sequence[Example]) -> list[OtherAnswer]:
    """Return the other side's answer to each example. `name` is that of the evaluator which asks.

    Of a run's evaluators, the one that answered most of these rows is taken, and among equals the one called `name`.
    """
    answers_by_file = {}
    for path, samples in _candidates(against).items():
        answers_by_file[path] = _matched(examples, samples, path)
    counts = {path: sum(answer.text is not None for answer in answers) for path, answers in answers_by_file.items()}
    most = max(counts.values())
    fullest = [path for path in answers_by_file if counts[path] == most]
    # What `evaluate --serve` adds to that run later must not change which answers these are.
    fullest = [path for path in fullest if not path.parent.name.endswith(SERVED_SUFFIX)] or fullest
    own_name = name.removesuffix(SERVED_SUFFIX)
    fullest = [path for path in fullest if path.parent.name.removesuffix(SERVED_SUFFIX) == own_name] or fullest
    texts = {tuple(answer.text for answer in answers_by_file[path]) for path in fullest}
    if len(texts) > 1:
        raise GenexpError(f"several files answer these rows differently. Name one: {', '.join(map(str, fullest))}")
    return answers_by_file[fullest[0]]


def answer_text(text: str, tool_calls: Iterable[Mapping[str, Any]]) -> str:
    """Return an answer as the judge reads it: its words, and then each tool call as a line of JSON."""
    calls = [json.dumps(call, ensure_ascii=False) for call in tool_calls]
    return "\n".join(filter(None, [text, *calls]))


# Finding the samples. Evaluators lie below `genexp.runs`, so this reads the files that docs/run-folder.md describes.


def _candidates(against: str) -> dict[Path, list[Row]]:
    """Return the samples of each file that may hold the answers."""
    path, step = files.split_step(against)
    if path.is_file() and step is None:
        if format_of(path) in ("text", None):
            raise GenexpError(f"{path} is plain text. Answers need their `prompt` or `id`, as in a samples file")
        samples = list(read_rows(Source(path=str(path)), (), ("prediction", "prompt", "id")))
        if not any("prediction" in sample.values for sample in samples):
            raise GenexpError(f"{path} has no rows with a `prediction`, as a samples file does")
        return {path: samples}
    if not (path / "run.json").is_file():
        raise GenexpError(f"{path} is neither a run folder nor a samples file")

    candidates = {}
    for file in _samples_files(path, step):
        samples = list(read_rows(Source(path=str(file))))
        has_texts = any(isinstance(sample.values.get("prediction"), str) for sample in samples)
        if has_texts and not _is_a_choice(samples[0].values):
            candidates[file] = samples
    if not candidates:
        raise GenexpError(f"{against} has no evaluator that generated answers. Add one with `evaluate`")
    return candidates


def _is_a_choice(sample: Mapping[str, Any]) -> bool:
    """Whether its prediction was picked from labels or choices, and not written. Generating reports `truncated`."""
    return "label" in sample and "truncated" not in sample


def _samples_files(run: Path, step: int | None) -> list[Path]:
    """Return every evaluator's samples of the weights of `step`, or else of the run's selected or last weights."""
    # An evaluator with `every: end` scores the selected weights, and its file is named after the run's last step.
    weights_steps = {}
    for line in whole_lines(run / "metrics.jsonl"):
        if b'"selected_step"' in line:
            event = json.loads(line)
            for key in event:
                if key.startswith("eval/"):
                    weights_steps[key.split("/")[1], event["step"]] = event["selected_step"]

    files_by_step = defaultdict(list)
    for path in sorted(run.glob("samples/*/step-*.jsonl")):
        number = path.stem.removeprefix("step-")
        if number.isdecimal():
            files_by_step[weights_steps.get((path.parent.name, int(number)), int(number))].append(path)
    steps = sorted(files_by_step)
    if step is None:
        if not (run / "results.json").is_file():
            raise GenexpError(f"{run} has not finished. Name one of its steps {steps}, as in {run}@STEP")
        results = files.read_versioned(run / "results.json")
        step = results["best"]["step"] if results.get("best") else results["step"]
    if step not in files_by_step:
        raise GenexpError(f"{run} has samples of steps {steps}, and not of step {step}")
    return files_by_step[step]


# Matching


def _matched(examples: Sequence[Example], samples: Sequence[Row], path: Path) -> list[OtherAnswer]:
    # A system turn that every row shares is a way of prompting the model. One that varies is part of the question.
    sides = ([sample.values.get("prompt") for sample in samples], list(map(_question_of, examples)))
    system_varies = any(len({_split_system(prompt)[0] for prompt in prompts}) > 1 for prompts in sides)

    def question_key(prompt: Any, images: Sequence[str]) -> Hashable | None:
        system, text = _split_system(prompt)
        return (system if system_varies else "", text, *_file_names(images)) if text or images else None

    by_question, by_id = defaultdict(list), defaultdict(list)
    for sample in samples:
        by_question[question_key(sample.values.get("prompt"), _images_in(sample.values))].append(sample)
        by_id[str(id_of(sample.values))].append(sample)

    times_used: Counter[str] = Counter()
    answers = []
    for example in examples:
        key = question_key(_question_of(example), _images_of(example))
        fitting = by_question.get(key, []) if key else []
        row_id = id_of(example.row)
        if not fitting and row_id is not None:
            fitting = [sample for sample in by_id.get(str(row_id), []) if _may_ask_the_same(sample, example)]
        if not fitting:
            answers.append(OtherAnswer(None, f"{path} has no row with this prompt"))
            continue
        # Rows that ask the same are told apart by their details, and after that are paired in order.
        sample = min(fitting, key=lambda sample: (_differences(sample, example), times_used[sample.origin]))
        times_used[sample.origin] += 1
        answers.append(_answer_in(sample))
    return answers


def _question_of(example: Example) -> Any:
    """With `mode=score`, the data may be a samples file, which has the prompt and the images in columns."""
    return question_text(example) or example.row.get("prompt")


def _images_of(example: Example) -> list[str]:
    return list(map(str, example.images)) or (_images_in(example.row) if example.spec.prediction else [])


def _images_in(values: Mapping[str, Any]) -> list[str]:
    paths = [values.get("image"), *(values.get("more_images") or ())]
    return [path for path in paths if isinstance(path, str) and path]


def _file_names(images: Sequence[str]) -> list[str]:
    """The other run may have had the images in another folder."""
    return [Path(image).name for image in images]


def _split_system(prompt: Any) -> tuple[str, str]:
    """Return (system turn, the rest). A single question is the same text whether or not it was put as a chat."""
    text = "" if is_blank(prompt) else str(prompt)
    match = _SYSTEM_TURN.match(text)
    system = match[0] if match else ""
    return system, text.removeprefix(system).removeprefix("user: ").strip()


def _may_ask_the_same(sample: Row, example: Example) -> bool:
    """For a sample with the row's id. Its prompt may have shots or a template around the row's own words."""
    saved_prompt, question = sample.values.get("prompt"), _question_of(example)
    saved_names, names = _file_names(_images_in(sample.values)), _file_names(_images_of(example))
    if saved_names and names and saved_names != names:
        return False
    if is_blank(saved_prompt) or is_blank(question):
        return True
    if example.spec.messages:  # Another history is another question, whatever its last turn.
        return False
    cells = example.questions[-1].split("\0") if example.questions else [str(question)]
    return all(re.search(rf"(?<!\w){re.escape(cell.strip())}(?!\w)", str(saved_prompt)) for cell in cells)


def _differences(sample: Row, example: Example) -> tuple[bool, ...]:
    """Return in which details they differ, the most telling first."""
    return (
        sample.values.get("prompt") != _question_of(example),
        str(id_of(sample.values)) != str(id_of(example.row)),
        _images_in(sample.values) != _images_of(example),
        sample.values.get("references") != list(example.references),
    )


def _answer_in(sample: Row) -> OtherAnswer:
    values = sample.values
    prediction, calls = values.get("prediction"), values.get("predicted_calls") or ()
    if prediction is None and values.get("error"):
        return OtherAnswer(None, f"{sample.origin} failed", failed=True)
    if prediction is None or is_nan(prediction) or isinstance(prediction, list | dict):
        return OtherAnswer(None, f"{sample.origin} has no text as its `prediction`")
    text = str(prediction)
    if "truncated" not in values:  # Only in a samples file has the reasoning been split off already.
        text = Reasoning().split(text)[1] or ""
    return OtherAnswer(answer_text(text, calls), truncated=values.get("truncated") in (True, 1))

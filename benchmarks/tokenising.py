"""Preparing training data: its speed, and the share of it that finding the overlap or the ceiling takes."""

import functools
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets

from benchmarks.measuring import CORES, Measurement, Pass, measure, median
from benchmarks.workloads import LARGE
from genexp.core.wrappers import replaced
from genexp.data.loading import iter_examples
from genexp.data.overlap import seen_in, training_keys
from genexp.data.spec import DataSpec
from genexp.evaluation import ceiling
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.task_setup import make_tasks
from genexp.models.blueprint import open_model
from genexp.models.options import ModelSettings
from genexp.training.dataset import prepare_dataset

_ROWS = 20_000
_GSM8K_TRAINING_ROWS = 7473
_FIELDS = {"prompt": "question", "target": "answer"}


def against_map(data: Path, repeats: int) -> tuple[Measurement, Measurement]:
    rounds = [[measure(functools.partial(contender, data)) for contender in (_map, _genexp)] for _ in range(repeats)]
    theirs, ours = map(median, zip(*rounds, strict=True))
    if theirs.answers != ours.answers:
        raise SystemExit(f"The token counts differ: {theirs.answers} and {ours.answers}")
    return theirs._replace(peak_bytes=0), ours


def cost_of_overlap(data: Path) -> tuple[Measurement, Measurement]:
    """Time preparing the data, and finding the overlap. Both run on one core, as tokenising also makes the keys."""

    def prepare() -> Pass:
        os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
        scratch, path = _fresh_file(data)
        spec, codec = DataSpec(path=path, **_FIELDS), open_model(ModelSettings(name=LARGE)).codec
        training = list(iter_examples(spec))
        held_out = list(iter_examples(DataSpec(path=str(data / "gsm8k/test.jsonl"), **_FIELDS)))

        def work() -> tuple[float, float]:
            with scratch:
                start = time.perf_counter()
                prepared, middle = prepare_dataset(spec, codec), time.perf_counter()
                list(map(training_keys, training))
                seen_in(prepared.key_files, held_out)
                return middle - start, time.perf_counter() - middle

        return work

    whole, overlap = measure(prepare).answers
    return Measurement(whole, 0, None), Measurement(overlap, 0, None)


def cost_of_ceiling(data: Path, chat: bool) -> tuple[Measurement, Measurement]:
    """Time preparing a GSM8K job's training and test rows, and apart from that, finding the test rows' ceiling."""

    def prepare() -> Pass:
        scratch, path = _fresh_file(data, _GSM8K_TRAINING_ROWS)
        codec = open_model(ModelSettings(name=f"{LARGE}-Instruct" if chat else LARGE)).codec
        fields = _FIELDS | {"chat": chat}
        evaluator = {
            "type": "exact_match",
            "data": {"path": str(data / "gsm8k/test.jsonl"), **fields},
            "extract": "#### *(-?[0-9.,]+)",
            "normalize": "numeric",
            "generate": {"max_new_tokens": 512, "stop": ["Question:"]},
        }
        evaluators = build_evaluators({"gsm8k": evaluator})
        find_ceiling, ceiling_seconds = ceiling.find_ceiling, []

        def timed_find_ceiling(*arguments: Any) -> ceiling.Ceiling:
            start = time.perf_counter()
            result = find_ceiling(*arguments)
            ceiling_seconds.append(time.perf_counter() - start)
            return result

        def work() -> float:
            with scratch, replaced(ceiling, find_ceiling=timed_find_ceiling):
                prepare_dataset(DataSpec(path=path, **fields), codec)
                make_tasks(evaluators, codec)
            (seconds,) = ceiling_seconds
            return seconds

        return work

    whole = measure(prepare)
    return Measurement(whole.seconds - whole.answers, 0, None), Measurement(whole.answers, 0, None)


def _fresh_file(data: Path, row_count: int = _ROWS) -> tuple[tempfile.TemporaryDirectory[str], str]:
    scratch = tempfile.TemporaryDirectory()
    lines = (data / "gsm8k/train_1000.jsonl").read_text(encoding="utf-8").splitlines()
    rows = (json.loads(lines[number % len(lines)]) for number in range(row_count))
    text = "".join(
        json.dumps(row | {"question": f"{number}. {row['question']}"}) + "\n" for number, row in enumerate(rows)
    )
    Path(scratch.name, "rows.jsonl").write_text(text, encoding="utf-8")
    os.environ |= {"GENEXP_CACHE": scratch.name, "TOKENIZERS_PARALLELISM": "true"}
    return scratch, f"{scratch.name}/rows.jsonl"


def _genexp(data: Path) -> Pass:
    (scratch, path), codec = _fresh_file(data), open_model(ModelSettings(name=LARGE)).codec

    def work() -> int:
        with scratch:
            return sum(prepare_dataset(DataSpec(path=path, **_FIELDS), codec).rows.data["length"].to_pylist())

    return work


def _map(data: Path) -> Pass:
    """Batched, with the tokenizer's own threads on every core. The prompt is tokenised too, to mask it."""
    (scratch, path), tokenizer = _fresh_file(data), open_model(ModelSettings(name=LARGE)).codec.tokenizer
    os.environ["RAYON_NUM_THREADS"] = str(CORES)

    def encode(batch: dict[str, list[str]]) -> dict[str, list]:
        pairs = [f"{q} {a}{tokenizer.eos_token}" for q, a in zip(batch["question"], batch["answer"], strict=True)]
        prompts, ids = tokenizer(batch["question"]).input_ids, tokenizer(pairs).input_ids
        labels = [[-100] * len(prompt) + row_ids[len(prompt) :] for prompt, row_ids in zip(prompts, ids, strict=True)]
        return {"input_ids": ids, "labels": labels, "length": list(map(len, ids))}

    def work() -> int:
        with scratch:
            rows = datasets.Dataset.from_json(path, cache_dir=scratch.name)
            return sum(rows.map(encode, batched=True, remove_columns=rows.column_names).data["length"].to_pylist())

    return work

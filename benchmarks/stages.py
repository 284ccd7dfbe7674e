"""The cost of a DPO or GRPO step in a run, against a plain TRL script that trains on the same rows."""

import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import transformers

from benchmarks.measuring import DEVICE, Measurement, rank_options
from tests.support.jobs import run
from tests.support.ranks import on_ranks

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON = {"max_steps": 5, "logging_steps": 1, "learning_rate": 1e-6, "disable_tqdm": True}
_OPTIONS: dict[str, dict[str, Any]] = {
    "dpo": {**_COMMON, "per_device_train_batch_size": 1},
    "grpo": {
        **_COMMON,
        "per_device_train_batch_size": 2,
        "num_generations": 2,
        "max_completion_length": 8,
        "beta": 0.04,
    },
}
_SUMS = [(17 + 7 * row, 12 + 5 * row) for row in range(8)]


def vowels(prediction: str, *_: Any) -> float:
    """A reward that varies between almost any two completions."""
    return sum(map(prediction.count, "aeiou")) / 10


def against_trl(method: str, repeats: int, model: str = _MODEL) -> tuple[Measurement, Measurement]:
    """Return the median step of the script and of the run. They take turns, and their losses must be equal."""
    script_steps, run_steps = [], []
    for _ in range(repeats):
        theirs, ours = _script(method, model), _run(method, model)
        if not all(math.isclose(a, b, abs_tol=1e-4) for a, b in zip(theirs["losses"], ours["losses"], strict=True)):
            raise SystemExit(f"The losses differ: {ours['losses']} and {theirs['losses']}")
        script_steps += theirs["seconds"]
        run_steps += ours["seconds"]
    return Measurement(statistics.median(script_steps), 0, None), Measurement(statistics.median(run_steps), 0, None)


class StepTimer(transformers.TrainerCallback):
    """Times from the start of one step to the start of the next, so that logging counts. The first step warms up."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._starts: list[float] = []
        self._losses: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._starts.append(time.perf_counter())

    def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
        if "loss" in logs:
            self._losses.append(logs["loss"])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        ends = [*self._starts[2:], time.perf_counter()]
        seconds = [end - start for start, end in zip(self._starts[1:], ends, strict=True)]
        self._path.write_text(json.dumps({"seconds": seconds, "losses": self._losses}))


def _rows(method: str) -> list[dict[str, Any]]:
    rows = []
    for a, b in _SUMS:
        row = {"prompt": f"Question: What is {a} + {b}?\nAnswer:"}
        if method == "dpo":
            row |= {"chosen": f" The sum of {a} and {b} is {a + b}.", "rejected": f" It is {a + b + 1}, I think."}
        rows.append(row)
    return rows


def _run(method: str, model: str) -> Any:
    def quietly() -> None:
        from genexp.tracking import console

        console._speaks = False
        transformers.logging.set_verbosity_error()

    rows = _rows(method)
    with tempfile.TemporaryDirectory() as folder:
        timer = {"_target_": "benchmarks.stages.StepTimer", "path": f"{folder}/steps.json"}
        trainer = {"method": method, "callbacks": [timer], **_OPTIONS[method]}
        if method == "grpo":
            trainer["reward"] = {"type": "function", "function": "benchmarks.stages.vowels"}
        values = {
            "model": {"name": model},
            "data": {"rows": rows, "separator": "", **{column: column for column in rows[0]}},
            "trainer": trainer,
            "launch": {"device": DEVICE},
            "wandb": {"mode": "offline"},
        }
        run(Path(folder, "run"), base=values, before=quietly, **rank_options(1))
        return json.loads(Path(timer["path"]).read_text())


def _script(method: str, model: str) -> Any:
    def train(folder: str) -> None:
        import trl

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
        options = {"use_cpu": DEVICE == "cpu", "bf16": False, "save_strategy": "no", **_OPTIONS[method]}
        common = {
            "train_dataset": datasets.Dataset.from_list(_rows(method)),
            "callbacks": [StepTimer(f"{folder}/steps.json")],
        }
        if method == "dpo":
            trainer = trl.DPOTrainer(model, args=trl.DPOConfig(folder, **options), **common)
        else:
            trainer = trl.GRPOTrainer(model, _vowels_of_all, trl.GRPOConfig(folder, **options), **common)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    with tempfile.TemporaryDirectory() as folder:
        on_ranks(1, train, folder, device=DEVICE, **rank_options(1))
        return json.loads(Path(folder, "steps.json").read_text())


def _vowels_of_all(completions: list[str], **_: Any) -> list[float]:
    return [vowels(completion) for completion in completions]

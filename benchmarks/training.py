"""Benchmarks that train: the cost of a step, and whether evaluations slow down or grow over a run."""

import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers

from benchmarks.measuring import DEVICE, FSDP_RANKS, Measurement, memory_bytes, rank_options
from genexp.codecs.kinds import codec_for
from genexp.core import ranks
from genexp.data.spec import DataSpec
from genexp.evaluation.session import Session
from genexp.models.gathering import is_sharded
from genexp.training.cpu_fsdp import enable_fsdp_on_cpu
from genexp.training.dataset import Collator, prepare_dataset
from tests.support.jobs import SHARDED, run
from tests.support.ranks import on_ranks

_STEPS = {"max_steps": 8, "per_device_train_batch_size": 2, "logging_steps": 10}


def genexp_step_seconds(model: str, data: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        _run(folder, model, data, {"trainer": _STEPS}, before=lambda: _note_steps(folder))
        return _median_step(folder)


def bare_step_seconds(model: str, data: Path) -> float:
    """transformers' Trainer with its own FSDP2, on the same batches. On CPU ranks it needs one switch to shard."""

    class Bare(transformers.Trainer):
        def create_accelerator_and_postprocess(self) -> None:
            super().create_accelerator_and_postprocess()
            enable_fsdp_on_cpu(self)

    def work(folder: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        _note_steps(folder)
        module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        codec = codec_for(module, transformers.AutoTokenizer.from_pretrained(model))
        options = {"save_strategy": "no", "remove_unused_columns": False, "disable_tqdm": True, **_STEPS}
        arguments = transformers.TrainingArguments(folder, fsdp=True, use_cpu=DEVICE == "cpu", **options)
        trainer = Bare(module, arguments, Collator(codec), prepare_dataset(DataSpec(**_text(data)), codec).rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        assert is_sharded(trainer.model)

    with tempfile.TemporaryDirectory() as folder:
        on_ranks(FSDP_RANKS, work, folder, grouped=True, device=DEVICE, **rank_options(FSDP_RANKS))
        return _median_step(folder)


def twenty_evaluations(model: str, data: Path, evaluator: dict[str, Any]) -> list[Measurement]:
    """Each evaluation's seconds, and the memory in use after it. A tiny learning rate keeps the answers as they are."""

    def note_evaluations(folder: str) -> None:
        evaluate = Session.evaluate

        def noted(*args: Any, **options: Any) -> Any:
            evaluation = evaluate(*args, **options)
            for result in evaluation.results.values():
                _note(folder, [result.metrics["seconds"], memory_bytes("VmRSS")])
            return evaluation

        Session.evaluate = noted  # type: ignore[method-assign]

    trainer = {"max_steps": 20, "eval_steps": 1, "eval_on_start": False, "learning_rate": 1e-9, "logging_steps": 100}
    layer = {"trainer": trainer | {"per_device_train_batch_size": 1}, "eval": {"timed": evaluator}}
    with tempfile.TemporaryDirectory() as folder:
        _run(folder, model, data, layer, before=lambda: note_evaluations(folder))
        return [Measurement(seconds, size, None) for seconds, size in _notes(folder)]


def _run(folder: str, model: str, data: Path, layer: dict[str, Any], before: Any) -> None:
    base = {"model": {"name": model}, "data": _text(data), "launch": {"device": DEVICE}, "wandb": {"mode": "offline"}}

    def quietly() -> None:
        from genexp.tracking import console

        console._speaks = False
        transformers.logging.set_verbosity_error()
        before()

    run(Path(folder, "run"), SHARDED, layer, base=base, ranks=FSDP_RANKS, before=quietly, **rank_options(FSDP_RANKS))


def _text(data: Path) -> dict[str, Any]:
    return {"path": str(data / "wikitext2_raw/wiki.valid.raw"), "limit": 200, "max_length": 64}


def _note_steps(folder: str) -> None:
    step = transformers.Trainer.training_step

    def noted(*args: Any, **kwargs: Any) -> Any:
        _note(folder, time.perf_counter())
        return step(*args, **kwargs)

    transformers.Trainer.training_step = noted


def _median_step(folder: str) -> float:
    """From the start of one step to the start of the next, without the first two."""
    return statistics.median(after - before for before, after in itertools.pairwise(_notes(folder)[2:]))


def _note(folder: str, value: Any) -> None:
    if ranks.rank() == 0:
        with Path(folder, "notes").open("a") as stream:
            print(json.dumps(value), file=stream)


def _notes(folder: str) -> list[Any]:
    return [json.loads(line) for line in Path(folder, "notes").read_text().splitlines()]

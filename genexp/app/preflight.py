"""Quick checks in the parent process, so that a wrong path or column is reported before any rank starts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from genexp.core.errors import SettingError, under_key
from genexp.data.fingerprints import shared_rows
from genexp.data.hub import is_dataset
from genexp.data.loading import iter_examples
from genexp.data.predictions import prediction_columns
from genexp.data.spec import DataSpec
from genexp.data.splits import parse_split, standard_name
from genexp.evaluation.capabilities import BringsExamples, has
from genexp.evaluation.columns import data_spec
from genexp.runs import lineage
from genexp.runs.config import RunConfig
from genexp.runs.method_fields import require_packages

log = logging.getLogger(__name__)


def preflight(config: RunConfig) -> None:
    if config.mode == "train":
        require_packages(config.trainer)
    name = config.model.name
    with_model = uses_a_model(config)
    loads_model = with_model and not config.server
    if loads_model and name.startswith(("/", ".", "~")) and not Path(name).expanduser().is_dir():
        raise SettingError("model.name", f"{name} is not a folder")
    if loads_model:
        lineage.check_can_start_from(name)
        has_adapter = config.model.adapter or lineage.is_adapter(Path(name).expanduser())
        config.model.check_quantize(config.fsdp.enabled, config.mode == "train" and not has_adapter)
    parts = config.data.parts if config.mode in ("train", "preview", "plan") and config.has_training_data else []
    for part in parts:
        if _is_quick_to_read(part.spec):
            with under_key(part.key):
                _read_first_row(part.spec)
    for evaluator_name, evaluator in config.evaluators.items():
        if has(evaluator, BringsExamples):
            continue
        if _is_quick_to_read(evaluator.data):
            with under_key(f"eval.{evaluator_name}"):
                _read_first_row(data_spec(evaluator, with_model=with_model))
        if config.mode == "plan":  # Looking for shared rows would read all the training data.
            continue
        if shared := sum(_shared_rows(part.spec, evaluator.data, evaluator_name) for part in parts):
            log.warning(
                "eval.%s: %d of its rows are training rows, so its scores are not held out. "
                "To split one file, use slices such as train[:90%%] and train[90%%:].",
                evaluator_name,
                shared,
            )
    if "per_device_eval_batch_size" in config.trainer:
        log.warning("trainer.per_device_eval_batch_size has no effect. Each evaluator has its own `batch_size`.")


def uses_a_model(config: RunConfig) -> bool:
    """Every job does, except `mode=score` and a preview that has only saved predictions to show."""
    if config.mode != "preview" or config.has_training_data or not config.evaluators:
        return config.mode != "score"
    for evaluator in config.evaluators.values():
        spec = evaluator.data
        if spec.text or spec.prompt or spec.messages or spec.image or not (spec.prediction or spec.prediction_path):
            return True
    return False


def _is_quick_to_read(spec: DataSpec) -> bool:
    """Hub datasets are checked by the ranks, still before any weights load."""
    return not is_dataset(spec)


def _read_first_row(spec: DataSpec) -> None:
    with _no_warnings():
        if spec.prediction_path:  # Predictions can't be matched to one row alone, so only their file is checked.
            prediction_columns(spec.prediction_path)
            spec = replace(spec, prediction_path=None, prediction=None)
        list(iter_examples(replace(spec, limit=1, shuffle=False)))


def _shared_rows(training: DataSpec, held_out: DataSpec, evaluator_name: str) -> int:
    """Count the evaluator's rows that are training rows too. Return 0 where counting would be slow."""
    training_splits, held_out_splits = _split_names(training), _split_names(held_out)
    if training.streaming:
        return 0
    needs_download = not _is_quick_to_read(training) and not Path(training.source).exists()
    if needs_download and training_splits.isdisjoint(held_out_splits):
        return 0
    with under_key(f"eval.{evaluator_name}"), _no_warnings():
        return shared_rows(training, held_out)


def _split_names(spec: DataSpec) -> set[str]:
    return {standard_name(part.name) for part in parse_split(spec.split)}


@contextmanager
def _no_warnings() -> Iterator[None]:
    logging.disable(logging.WARNING)  # the ranks read the whole file, and warn then
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)

"""Quick checks in the parent, so that a wrong path or column is reported before any rank starts."""

import logging
from dataclasses import replace
from pathlib import Path

from genexp.data.loading import iter_examples
from genexp.data.sources import find_files, is_dataset
from genexp.data.spec import DataSpec
from genexp.errors import SettingError, under_key
from genexp.evaluation.base import data_spec
from genexp.runs.config import RunConfig
from genexp.runs.folder import RunFolder

log = logging.getLogger(__name__)


def preflight(config: RunConfig) -> None:
    name = config.model.name
    if config.mode != "score" and name.startswith(("/", ".", "~")) and not Path(name).expanduser().is_dir():
        raise SettingError("model.name", f"{name} is not a folder")
    if config.mode != "score" and RunFolder(Path(name)).exists():
        raise SettingError(
            "model.name", f"{name} is a run folder. Give {Path(name, 'model')}, or one of its checkpoints."
        )
    trains = config.mode in ("train", "preview") and config.has_training_data
    if trains and _is_quick_to_read(config.data):
        with under_key("data"):
            _read_first_row(config.data)
    for instance, evaluator in config.evaluators.items():
        if _is_quick_to_read(evaluator.data):
            with under_key(f"eval.{instance}"):
                _read_first_row(data_spec(evaluator, with_model=config.mode != "score"))
            if trains and _files(config.data) & _files(evaluator.data):
                log.warning("eval.%s reads the training file, so its scores are not held out.", instance)
    if "per_device_eval_batch_size" in config.trainer:
        log.warning("trainer.per_device_eval_batch_size has no effect. Each evaluator has its own `batch_size`.")


def _is_quick_to_read(spec: DataSpec) -> bool:
    """Hub datasets are checked by the ranks, still before any weights load."""
    return not (spec.path and is_dataset(spec.path))


def _read_first_row(spec: DataSpec) -> None:
    logging.disable(logging.WARNING)  # the ranks read the whole file, and warn then
    try:
        list(iter_examples(replace(spec, limit=1, shuffle=False)))
    finally:
        logging.disable(logging.NOTSET)


def _files(spec: DataSpec) -> set[Path]:
    on_disk = spec.path and Path(spec.path).exists() and not is_dataset(spec.path)
    return {path.resolve() for path in find_files(spec)} if on_disk else set()

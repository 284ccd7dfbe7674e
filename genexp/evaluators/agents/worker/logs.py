"""One log for `inspect view`, merged from the episodes of all ranks."""

import json
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

from inspect_ai.log import EvalSample, EvalStats, condense_sample, write_eval_log
from inspect_ai.model import ModelUsage

from genexp.core import files, secrets
from genexp.evaluators.agents.worker import conversion, metrics
from genexp.evaluators.agents.worker.loading import Loaded


def record_of(sample: EvalSample) -> bytes:
    """Return an episode in a form that a rank can pass on without importing Inspect."""
    return zlib.compress(conversion.saved_json(condense_sample(sample).model_dump(exclude_none=True)).encode(), level=1)


def write_merged(loaded: Loaded, records: Sequence[bytes], path: Path) -> None:
    samples = [EvalSample.model_validate(json.loads(zlib.decompress(record))) for record in records]
    log = loaded.header.model_copy(update={"status": "success", "samples": samples, "stats": _stats_of(samples)})
    # The viewer takes logs with the same task id for retries of one evaluation, and shows only the last.
    identity = {name: uuid.uuid4().hex for name in ("eval_id", "run_id", "task_id")}
    arguments = {name: secrets.redact(getattr(log.eval, name)) for name in ("task_args", "task_args_passed")}
    log.eval = log.eval.model_copy(update=identity | arguments | {"created": log.stats.started_at or log.eval.created})
    episodes = [metrics.sample_scores(sample.scores or {}, sample.id, sample.metadata) for sample in samples]
    log.results, log.reductions = metrics.results_of(loaded.task, episodes)

    partial = path.with_name(f".{path.name}.partial")
    try:
        write_eval_log(log, str(partial), format="eval")
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise files.write_error(path, error) from error


def _stats_of(samples: Sequence[EvalSample]) -> EvalStats:
    stats = EvalStats(
        started_at=min((sample.started_at for sample in samples if sample.started_at), default=""),
        completed_at=max((sample.completed_at for sample in samples if sample.completed_at), default=""),
    )
    for sample in samples:
        for model, usage in sample.model_usage.items():
            stats.model_usage[model] = stats.model_usage.get(model, ModelUsage()) + usage
    return stats

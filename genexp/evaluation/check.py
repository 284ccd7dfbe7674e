"""`check_evaluator`, which lets a plugin's author test that an evaluator scores the same on any number of ranks."""

from __future__ import annotations

import datetime
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch
import torch.distributed as dist

from genexp.codecs.codec import Processor
from genexp.core.errors import describe
from genexp.evaluation.api import results_of
from genexp.evaluation.base import Evaluator
from genexp.evaluation.rank_errors import OtherRankError
from genexp.evaluation.registry import build_evaluators

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TIMEOUT = datetime.timedelta(minutes=5)


def check_evaluator(
    evaluator: Evaluator | Mapping[str, Any],
    model: PreTrainedModel | None = None,
    tokenizer: Processor | None = None,
    *,
    world_sizes: Sequence[int] = (1, 2, 3),
) -> dict[str, float]:
    """Raise AssertionError unless the metrics and samples are equal on real CPU ranks of each world size.

    The first world size also runs with a batch size of 1. With no model, a tiny random GPT-2 stands in, unless the
    data names a `prediction`. Returns the metrics. This starts processes, so a script must call it under
    `if __name__ == "__main__"`.
    """
    built = build_evaluators({"checked": evaluator})["checked"]
    if model is None and not (built.data.prediction or built.data.prediction_path):
        from genexp.models.tiny import tiny_model, tiny_tokenizer

        model, tokenizer = tiny_model(), tiny_tokenizer()
    cases = {f"{size} ranks": (size, evaluator) for size in world_sizes}
    unbatched = replace(built, batch_size=1) if built is evaluator else {**evaluator, "batch_size": 1}  # type: ignore[dict-item]
    cases["a batch size of 1"] = (world_sizes[0], unbatched)
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.modeling_utils"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(cloudpickle.dumps((model, tokenizer, list(cases.values()))))
        torch.multiprocessing.start_processes(
            _run_cases, (folder, os.getcwd()), nprocs=max(world_sizes), start_method="forkserver"
        )
        outcomes = dict(zip(cases, cloudpickle.loads(Path(folder, "output").read_bytes()), strict=True))
    for case, outcome in outcomes.items():
        if isinstance(outcome, str):
            raise AssertionError(f"with {case}, the evaluator failed: {outcome}")
    (first_case, expected), *later_cases = outcomes.items()
    for case, outcome in later_cases:
        if difference := _difference(expected, outcome):
            raise AssertionError(f"{first_case} and {case} disagree at {difference}")
    return dict(expected["metrics"])


def _run_cases(rank: int, folder: str, working_folder: str) -> None:
    """Run every case as one of its ranks. Rank 0 saves each outcome: the metrics and samples, or an error message."""
    os.chdir(working_folder)
    torch.set_num_threads(1)
    outcomes: list[Any] = []
    pickled_input = Path(folder, "input").read_bytes()
    _, _, cases = cloudpickle.loads(pickled_input)
    for number in range(len(cases)):
        model, tokenizer, cases = cloudpickle.loads(pickled_input)  # afresh, so that no state carries over
        size, evaluator = cases[number]
        if rank >= size:
            continue
        store = dist.FileStore(f"{folder}/store-{number}", size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
        try:
            result = results_of(model, tokenizer, {"checked": evaluator})["checked"]
            # An interval follows from the samples, and a bound near 0 would magnify their rounding.
            metrics = {
                name: value
                for name, value in result.metrics.items()
                if name != "seconds" and not name.endswith(("_ci_low", "_ci_high"))
            }
            outcomes.append({"metrics": metrics, "samples": result.samples})
        except Exception as error:
            outcomes.append(str(error) if isinstance(error, OtherRankError) else describe(error))
        dist.destroy_process_group()
    if rank == 0:
        Path(folder, "output").write_bytes(cloudpickle.dumps(outcomes))


def _difference(left: Any, right: Any, where: str = "") -> str | None:
    """Return the path and both values of the first difference between two nested values, or None if they agree."""
    if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
        for key in left:
            if difference := _difference(left[key], right[key], f"{where}/{key}"):
                return difference
        return None
    if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        return _difference(dict(enumerate(left)), dict(enumerate(right)), where)
    if isinstance(left, float) and isinstance(right, float):
        equal = math.isclose(left, right, rel_tol=1e-5, abs_tol=1e-7) or (math.isnan(left) and math.isnan(right))
    else:
        equal = left == right
    return None if equal else f"{where.removeprefix('/')}: {left!r} and {right!r}"

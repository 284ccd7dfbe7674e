"""Whether two runs' evaluators scored the same rows, so that their scores can be paired."""

from genexp.runs.added_scores import whole_manifest
from genexp.runs.folder import RunFolder


def have_same_rows(evaluator: str, a: RunFolder, b: RunFolder) -> bool:
    """The data's fingerprints decide, unless a run is of `mode=score`.

    Its data may be another run's samples, whose columns are not those of the source. Then the samples must agree.
    """
    hash_a, hash_b = (whole_manifest(run)["fingerprints"][f"eval.{evaluator}.data"]["rows"] for run in (a, b))
    if hash_a == hash_b:
        return True
    if not any(run.config().get("mode") == "score" for run in (a, b)):
        return False
    samples_a, samples_b = (run.samples(evaluator, run.sample_steps(evaluator)[0]) for run in (a, b))
    return len(samples_a) == len(samples_b) and all(
        (row_a.prompt, row_a.references, row_a.reference_calls)
        == (row_b.prompt, row_b.references, row_b.reference_calls)
        for row_a, row_b in zip(samples_a, samples_b, strict=True)
    )

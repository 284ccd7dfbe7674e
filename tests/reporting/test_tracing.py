"""From a table's number back to its commit, and from a run's samples back to the run and its answers."""

import csv
import json

import pytest

from genexp.core.errors import GenexpError
from genexp.core.requests import Answer, Generation
from genexp.data.loading import iter_examples
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.sample import Sample
from genexp.evaluation.score import score
from genexp.evaluators.restoring import restore_task, with_answers
from genexp.reporting.compare import compare_runs
from genexp.reporting.sweep import summarise_sweep
from tests.support.jobs import EVALUATORS, run, scoring_run


def test_a_run_compares_with_a_scoring_of_its_samples_but_not_of_other_rows(tmp_path):
    def scored(name, **data):
        settings = {"type": "exact_match", "data": {"path": str(model_run.samples_path("dates", 0)), **data}}
        return run(tmp_path / name, {"mode": "score", "eval": {"dates": settings}}).path

    model_run = run(tmp_path / "model", EVALUATORS, {"mode": "eval"})
    (comparison,) = compare_runs([model_run.path, scored("again")], None)
    assert (comparison["n"], comparison["metrics"]["exact_match"]["difference"]) == (7, 0)
    with pytest.raises(GenexpError, match="has other data"):
        compare_runs([model_run.path, scored("shuffled", shuffle=True)], None)


def test_a_sweeps_summary_names_each_jobs_commits(tmp_path):
    job = scoring_run(tmp_path / "0", ["yes"])
    provenance = job.manifest()["provenance"] | {"git": {"commit": "abc", "dirty": False}}
    provenance["later"] = [{"command": "rescore", "git": {"commit": "def", "dirty": True}}]
    job.update_manifest(provenance=provenance)
    summarise_sweep(tmp_path)
    (row,) = csv.DictReader((tmp_path / "summary.csv").read_text().splitlines())
    assert (row["commit"], row["later_commits"]) == ("abc", "rescore def-dirty")


@pytest.mark.parametrize("truncated", [0.0, 1.0])
@pytest.mark.parametrize(
    "answers",
    [
        [Answer("a", "because")],
        [Answer("", "because")],
        [Answer("", "because", unfinished=True)],
        [Answer("", "", unfinished=True)],
        [Answer("a"), Answer("", "so", ({"name": "f", "arguments": {}},)), Answer("b", malformed=True)],
    ],
)
def test_a_generation_comes_back_whole_from_its_sample(answers, truncated):
    data = {"rows": [{"q": "?", "a": "a"}], "prompt": "q", "target": "a"}
    evaluator = build_evaluators({"qa": {"type": "exact_match", "data": data}})["qa"]
    generation = Generation.of(answers, truncated)
    samples = [Sample(json.loads(json.dumps(score(evaluator, next(iter_examples(evaluator.data)), generation))))]
    task = with_answers(restore_task("qa", evaluator, samples, had_model=True), samples)
    assert task.predictor.predict(None, None).by_example == {0: generation}


@pytest.mark.parametrize(("second_hash", "is_said"), [("1", False), ("2", True)])
def test_compare_says_when_other_code_scored_a_run(tmp_path, second_hash, is_said):
    for name, code_hash in (("a", "1"), ("b", second_hash)):
        scoring_run(tmp_path / name, ["yes", "no"]).update_manifest(scoring_code={"qa": {"metric.py": code_hash}})
    (comparison,) = compare_runs([tmp_path / "a", tmp_path / "b"], None)
    assert any("different versions" in note for note in comparison["notes"]) == is_said

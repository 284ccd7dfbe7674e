"""Run folders as released versions wrote them. Never regenerate one: add a folder for each new format version."""

import shutil

import pytest
import transformers

from genexp.app import commands
from genexp.core import files
from genexp.reporting.compare import compare_runs
from genexp.runs.folder import RunFolder, read_events
from tests.support.commands import command
from tests.support.jobs import ROOT, run
from tests.support.weights import assert_same_weights, curve, losses, sampled, without_timings


@pytest.fixture(params=range(1, files.FORMAT_VERSION + 1))
def stored(request):
    return RunFolder(ROOT / f"tests/stored_runs/version-{request.param}")


@pytest.fixture
def copy(stored, tmp_path):
    return RunFolder(shutil.copytree(stored.path, tmp_path / "copy"))


def assert_same_scores(event, released):
    """The releases' intervals were too narrow, so those alone may differ."""
    scores = {key: value for key, value in released.items() if not key.endswith(("_ci_low", "_ci_high"))}
    assert {key: event[key] for key in scores} == pytest.approx(scores, rel=1e-5)


def test_it_reports_and_compares(stored, copy, capsys):
    commands.run(["report", str(copy.path)])
    assert sampled(stored, "dates", 4, "references")[0][0] in (copy / "report.html").read_text()
    commands.run(["compare", str(stored.path), str(copy.path)])
    assert "heldout, 3 paired examples" in capsys.readouterr().out


def test_its_checkpoint_exports_to_its_model(stored, tmp_path):
    commands.run(["export", str(stored / "checkpoints/checkpoint-4"), str(tmp_path / "model")])
    assert_same_weights(RunFolder(tmp_path), stored)
    assert transformers.AutoModelForCausalLM.from_pretrained(stored / "model").config.n_layer == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_resumes_to_the_same_end(stored, copy, ranks):
    shutil.rmtree(copy / "checkpoints/checkpoint-4")
    shutil.rmtree(copy / "model")
    (copy / "results.json").unlink()
    run(copy.path, {"resume": "auto"}, base=stored.config(), ranks=ranks)
    assert copy.events()[:3] == stored.events()[:3]
    assert losses(copy) == pytest.approx(losses(stored), rel=1e-5)
    assert curve(copy, "heldout/perplexity") == pytest.approx(curve(stored, "heldout/perplexity"), rel=1e-5)
    assert copy.results()["best"]["step"] == stored.results()["best"]["step"]


def test_an_unfinished_one_reports_resumes_and_compares(tmp_path):
    """A sharded LoRA run on conversations, killed in its fourth step."""
    stored = RunFolder(ROOT / "tests/stored_runs/version-1-unfinished")
    copy = RunFolder(shutil.copytree(stored.path, tmp_path / "copy"))
    commands.run(["report", str(copy.path)])
    assert sampled(stored, "dates", 2, "references")[0][0] in (copy / "report.html").read_text()
    run(copy.path, {"resume": "auto"}, base=stored.config(), ranks=2)
    uninterrupted = read_events(stored.path.with_suffix(".uninterrupted.jsonl"))
    for event, expected in zip(copy.events(), map(without_timings, uninterrupted), strict=True):
        assert_same_scores(event, expected)
    chat, _ = compare_runs([stored.path, copy.path], None)
    assert (chat["a"]["step"], chat["b"]["step"], chat["metrics"]["loss"]["verdict"]) == (2, 6, "B is better")


@pytest.mark.slow
def test_one_with_groups_and_a_later_evaluation_reports_resumes_and_is_scored_further(tmp_path):
    """genexp 0.2 wrote it. It failed in its fourth step, and `evaluate` then added the evaluator `again`."""
    stored = RunFolder(ROOT / "tests/stored_runs/version-1-grouped")
    copy = RunFolder(shutil.copytree(stored.path, tmp_path / "copy"))
    commands.run(["report", str(copy.path)])
    report = (copy / "report.html").read_text()
    assert "eval/again/macro/loss" in report
    assert "eval.sums: 100% of the answers were cut off" in report

    run(copy.path, {"resume": "auto"}, base=stored.config())
    uninterrupted = read_events(stored.path.with_suffix(".uninterrupted.jsonl"))
    for event, expected in zip(copy.events(), map(without_timings, uninterrupted), strict=True):
        assert_same_scores(event, expected)

    command("evaluate", copy.path, cwd=tmp_path)
    added = read_events(copy / "evaluated_later/metrics.jsonl")
    assert added[:2] == read_events(stored / "evaluated_later/metrics.jsonl")
    scores = {event["step"]: event["eval/again/by/large/loss"] for event in added}
    assert scores == pytest.approx(curve(copy, "loss/by/large/loss"), rel=1e-5)
    comparisons = {comparison["evaluator"]: comparison for comparison in compare_runs([stored.path, copy.path], None)}
    assert comparisons["again"]["metrics"]["loss"]["verdict"] == "B is better"

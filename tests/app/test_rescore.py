"""`rescore`, and what a resume and `evaluate` do once a metric's code has changed."""

import csv
import hashlib
import json
import math
import shutil
import sys

import pytest

from genexp.app import commands
from genexp.core import files, user_code
from genexp.core.errors import GenexpError
from genexp.models.checkpoint import open_checkpoint
from genexp.reporting.listing import list_runs
from genexp.runs import checkpoints
from genexp.runs.added_scores import all_events
from genexp.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.harness import write_rows, write_task
from tests.support.jobs import ROOT, run, scoring_run
from tests.support.judge import mock_judge
from tests.support.weights import curve

ROWS = [{"q": f"{a}+{b}=", "a": str(a + b), "weight": a + 1, "kind": "ab"[b]} for a in range(3) for b in range(2)]
METRIC = "from rescore_helper import value\ndef size(prediction, references, row):\n    return value(prediction, row)\n"
BY_LENGTH = "def value(prediction, row):\n    return len(set(prediction))\n"
NEGATED = "def value(prediction, row):\n    return -len(set(prediction))\n"
BY_WEIGHT = "def value(prediction, row):\n    return row['weight'] * len(prediction)\n"


def rescore(folder, *arguments):
    """Run the command in this process, which then has to import the user's files anew."""
    for name in [name for name in sys.modules if name.startswith(("genexp_plugin_", "rescore_helper"))]:
        if "rescore" in name or "project" in name:
            del sys.modules[name]
    user_code.loaded_by_name.clear()
    commands.run(["rescore", str(folder.path), *arguments])


def contents(folder):
    paths = [path for path in folder.path.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder.path): path.read_bytes() for path in paths}


def scores(folder):
    """All the metrics but the intervals, whose methods differ between releases."""
    return {
        (event.step, key): value
        for event in all_events(folder)
        for key, value in event.evaluation_metrics.items()
        if "_ci_" not in key
    }


def mean_by_step(folder, value):
    return {step: sum(map(value, folder.samples("own", step), ROWS)) / len(ROWS) for step in folder.sample_steps("own")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "metric.py").write_text(METRIC)
    (project / "rescore_helper.py").write_text(BY_LENGTH)
    data = {"path": str(write_rows(project / "rows.jsonl", ROWS)), "prompt": "q", "target": "a"}
    choices = {**data, "target": None, "choices": ["{{ a }}", "kind", "two {{ kind }}"], "label": "{{ weight - 1 }}"}
    sampling = {"max_new_tokens": 3, "do_sample": True, "num_return_sequences": 3}
    own = {"type": "function", "function": f"{project}/metric.py:size", "data": data, "group_by": "kind"}
    values = {
        "data": {"rows": [{"q": row["q"], "a": "123"} for row in ROWS[:2]] * 4, "path": None, "split": None},
        "trainer": {"eval_steps": 2, "save_steps": 2},
        "select": "own/size",
        "eval": {
            "own": own | {"generate": {"max_new_tokens": 6}},
            "sampled": {"type": "exact_match", "data": data, "generate": sampling},
            "loss": {"type": "perplexity", "data": data, "every": "end"},
            "choice": {"type": "multiple_choice", "data": choices},
        },
    }
    values["data"] |= {"prompt": "q", "target": "a"}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        patch.setattr(sys, "dont_write_bytecode", True)
        yield run(project / "run", values), values, project


@pytest.fixture
def copy(trained, tmp_path):
    folder, _, project = trained
    (project / "rescore_helper.py").write_text(BY_LENGTH)
    write_rows(project / "rows.jsonl", ROWS)
    shutil.rmtree(project / "__pycache__", ignore_errors=True)
    return RunFolder(shutil.copytree(folder.path, tmp_path / "run"))


@pytest.fixture
def helper(trained):
    return trained[2] / "rescore_helper.py"


def test_with_nothing_changed_and_no_model_it_writes_the_same_samples_and_scores(trained, copy, capsys):
    shutil.rmtree(copy / "model")
    shutil.rmtree(copy / "checkpoints")
    rescore(copy)
    assert copy.events() == trained[0].events()
    for path, content in contents(trained[0]).items():
        if path.parts[0] in ("samples", "resamples"):
            assert (copy.path / path).read_bytes() == content
    assert "No scores are new or changed" in capsys.readouterr().out


def test_an_edited_metric_gets_the_source_rows_and_the_old_scores_are_kept(trained, copy, helper):
    helper.write_text(BY_WEIGHT)
    rescore(copy)
    expected = mean_by_step(trained[0], lambda sample, row: row["weight"] * len(sample["prediction"]))
    assert curve(copy, "own/size") == pytest.approx(expected)
    assert expected != curve(trained[0], "own/size")
    results = copy.results()
    assert results["metrics"]["eval/own/size"] == pytest.approx(expected[4])
    assert results["provenance"]["code"][str(helper)] == hashlib.sha256(BY_WEIGHT.encode()).hexdigest()
    for name in ("metrics.jsonl", "results.json", "samples/own/step-2.jsonl"):
        assert (copy / "set_aside/1" / name).read_bytes() == (trained[0] / name).read_bytes()


def test_a_resume_refuses_edited_code_and_after_a_rescore_has_only_new_scores(trained, copy, helper, capsys):
    longer = (trained[1], {"resume": "auto", "trainer": {"max_steps": 6}})
    helper.write_text(NEGATED)
    before = contents(copy)
    with pytest.raises(GenexpError, match=r"(?s)rescore_helper.py changed after eval.own .*genexp rescore"):
        run(copy.path, *longer)
    assert contents(copy) == before

    old_best = copy.results()["best"]["step"]
    rescore(copy)
    new_best = copy.results()["best"]["step"]
    printed = capsys.readouterr().out
    assert f"has moved from {old_best} to {new_best}" in printed
    assert f"still holds step {old_best}" in printed
    assert f"at step {old_best}" in (copy / "model/README.md").read_text()

    run(copy.path, *longer)
    expected = mean_by_step(copy, lambda sample, _: -len(set(sample["prediction"])))
    assert curve(copy, "own/size") == pytest.approx(expected)
    assert list(expected) == [0, 2, 4, 6]
    # Step 0 is now the best, but its checkpoint is gone.
    assert "Step 0 has no checkpoint" in printed
    assert copy.results()["best"]["value"] == pytest.approx(max(expected[2], expected[4], expected[6]))
    assert [later["command"] for later in copy.results()["provenance"]["later"]] == ["rescore", "resume"]


@pytest.mark.slow
def test_evaluate_refuses_edited_code_until_the_scores_are_kept(copy, helper, tmp_path):
    helper.write_text(BY_LENGTH + "# a comment\n")
    assert "rescore_helper.py changed" in command("evaluate", copy.path, cwd=tmp_path, status=1)
    events = copy.events()
    rescore(copy, "--keep-scores")
    assert "has its scores already" in command("evaluate", copy.path, cwd=tmp_path)
    assert copy.events() == events


def test_a_new_evaluator_scores_the_old_answers_and_can_select(trained, copy, tmp_path):
    (tmp_path / "rescore_new.py").write_text("def long(prediction, references, row):\n    return len(prediction)\n")
    new = ["eval.new.type=function", f"eval.new.function={tmp_path}/rescore_new.py:long"]
    with pytest.raises(GenexpError, match="could score the answers of own or sampled"):
        rescore(copy, *new)
    rescore(copy, *new, "eval.new.generate.max_new_tokens=6", "select=new/long")
    expected = mean_by_step(trained[0], lambda sample, _: len(sample["prediction"]))
    assert curve(copy, "new/long") == pytest.approx(expected)
    assert copy.results()["best"]["value"] == pytest.approx(max(expected.values()))
    assert copy.config()["eval"]["new"]["generate"] == {"max_new_tokens": 6}


def test_corrected_references_are_scored_and_other_questions_are_refused(trained, copy):
    answers = [sample["predictions"] for sample in copy.samples("sampled", 4)]
    only_generated = ["eval.loss=null", "eval.choice=null"]
    write_rows(trained[2] / "rows.jsonl", reversed(ROWS))
    with pytest.raises(GenexpError, match=r"data has changed since it was answered, first in .*rows.jsonl"):
        rescore(copy, *only_generated)
    write_rows(
        trained[2] / "rows.jsonl", [row | {"a": [*texts, "x"]} for row, texts in zip(ROWS, answers, strict=True)]
    )
    with pytest.raises(GenexpError, match=r"eval\.loss: its data has changed"):
        rescore(copy)
    rescore(copy, *only_generated)
    assert curve(copy, "sampled/pass@3")[4] == 1 > curve(trained[0], "sampled/pass@3")[4]


@pytest.mark.parametrize(
    ("code", "overrides", "message"),
    [
        (BY_LENGTH, ["eval.own.generate.max_new_tokens=2"], "the answers were made with it"),
        (BY_LENGTH, ["eval.own.data.limit=2"], "the answers were made with it"),
        (BY_LENGTH, ["trainer.max_steps=9"], "trainer.max_steps: can't change"),
        (BY_LENGTH, ["eval.onw.better=lower"], "did you mean eval.own"),
        (BY_LENGTH, ["--steps=2"], "unknown option --steps"),
        ("def value(prediction, row):\n    return 1 / 0\n", [], "ZeroDivisionError"),
        ("def value(prediction, row):\n    return {'other': 1}\n", [], "select: unknown metric 'own/size'"),
    ],
)
def test_a_refusal_changes_nothing(copy, helper, code, overrides, message):
    helper.write_text(code)
    before = contents(copy)
    with pytest.raises(GenexpError, match=message):
        rescore(copy, *overrides)
    assert contents(copy) == before


@pytest.mark.parametrize("moves_before_the_kill", [0, 5, 20])
def test_the_next_reader_completes_one_that_was_killed(trained, copy, helper, monkeypatch, moves_before_the_kill):
    helper.write_text(NEGATED)
    move, moved = files.move, []

    def move_until_killed(path, target):
        if len(moved) == moves_before_the_kill:
            raise KeyboardInterrupt
        moved.append(move(path, target))

    monkeypatch.setattr(files, "move", move_until_killed)
    with pytest.raises(KeyboardInterrupt):
        rescore(copy)
    monkeypatch.undo()
    commands.run(["report", str(copy.path)])
    negated = {step: -value for step, value in curve(trained[0], "own/size").items()}
    assert curve(copy, "own/size") == negated == pytest.approx(mean_by_step(copy, lambda sample, _: sample["size"]))
    assert [open_checkpoint(path).step for path in checkpoints.folders_in(copy.path)][-1] == 4
    assert (copy / "set_aside/1/metrics.jsonl").read_bytes() == (trained[0] / "metrics.jsonl").read_bytes()


def test_a_sweeps_jobs_are_all_rescored_and_what_is_set_aside_is_no_job(tmp_path):
    for number, answer in enumerate(["YES", "no"]):
        scoring_run(tmp_path / str(number), [answer] * 2, overrides=[f"vars.answer={answer}"], sweep="sweep")
    rescore(RunFolder(tmp_path), "eval.qa.normalize=lowercase", "eval.qa.cluster_by=prediction")
    with (tmp_path / "summary.csv").open() as summary:
        jobs = {row["job"]: float(row["eval/qa/exact_match"]) for row in csv.DictReader(summary)}
    assert jobs == {"0": 1, "1": 0}
    assert len(list_runs(tmp_path).rows) == 2
    assert RunFolder(tmp_path / "0").samples("qa", 0)[1]["in_cluster"] == 0


def test_a_judges_lost_scores_are_made_up_and_a_failure_loses_none(tmp_path):
    replies = {"now": 500}
    with mock_judge(lambda _: replies["now"]) as server:
        rows = [{"prediction": f"{tmp_path.name} {number}"} for number in range(3)]
        judge = {"type": "judge", "base_url": server.url, "model": "judge", "rubric": "Grade {{ prediction }}"}
        folder = run(tmp_path, {"mode": "score", "eval": {"judged": judge | {"retries": 0, "data": {"rows": rows}}}})
        assert math.isnan(folder.results()["metrics"]["eval/judged/score"])
        replies["now"] = json.dumps({"reason": "fine", "score": 4})
        rescore(folder)
        assert folder.results()["metrics"]["eval/judged/score"] == 4
        replies["now"] = 500
        with pytest.raises(GenexpError, match="got no score at step 0"):
            rescore(folder, "eval.judged.rubric=Judge {{ prediction }}")
    assert folder.results()["metrics"]["eval/judged/score"] == 4


@pytest.mark.parametrize("name", ["version-1", "version-1-grouped", "version-1-unfinished"])
def test_a_released_run_keeps_its_scores_and_then_resumes(tmp_path, name):
    stored = RunFolder(ROOT / "tests/stored_runs" / name)
    copy = RunFolder(shutil.copytree(stored.path, tmp_path / "copy"))
    rescore(copy)
    new_scores = scores(copy)
    assert {key: new_scores[key] for key in scores(stored)} == pytest.approx(scores(stored))
    events = copy.events()
    run(copy.path, {"resume": "auto"}, base=stored.config())
    assert copy.events()[:2] == events[:2]


def test_classifiers_and_rows_that_were_too_long_are_scored_as_before(tmp_path):
    rows = [{"text": "ab" * length, "label": length % 2} for length in (1, 2, 40, 3)]
    data = {"rows": rows, "max_length": 16, "too_long": "skip"}
    model = {"kind": "classifier", "labels": ["no", "yes"]}
    folder = run(
        tmp_path, {"mode": "eval", "model": model, "eval": {"kinds": {"type": "classification", "data": data}}}
    )
    events, samples = folder.events(), folder.samples("kinds", 0)
    rescore(folder)
    assert (folder.events(), folder.samples("kinds", 0)) == (events, samples)
    assert len(samples) == 3


@pytest.mark.slow
def test_lm_evals_tasks_are_scored_with_their_edited_files(tmp_path):
    rows = {"test": write_rows(tmp_path / "rows.jsonl", ROWS)}
    shared = {"test_split": "test", "doc_to_text": "{{q}}"}
    write_task(
        tmp_path, "pick", rows, output_type="multiple_choice", doc_to_choice=["1", "22"], doc_to_target=0, **shared
    )
    write_task(tmp_path, "say", rows, doc_to_target="{{a}}", generation_kwargs={"max_gen_toks": 4}, **shared)
    with (tmp_path / "say.yaml").open("a") as task:
        task.write("process_results: !function marks.results\nmetric_list: [{metric: mark, aggregation: mean}]\n")
    (tmp_path / "marks.py").write_text("def results(doc, texts):\n    return {'mark': 0}\n")
    write_task(tmp_path, "unused", rows)
    tasks = {"type": "lm_eval", "tasks": ["pick", "say"], "include_path": str(tmp_path)}
    folder = run(tmp_path / "run", {"mode": "eval", "eval": {"tasks": tasks}})
    provenance, before = folder.results()["provenance"], scores(folder)
    assert set(provenance["code"]) == {str(tmp_path / name) for name in ("pick.yaml", "say.yaml", "marks.py")}
    assert "lm-eval" in provenance["packages"]

    (tmp_path / "marks.py").write_text("def results(doc, texts):\n    return {'mark': len(texts[0])}\n")
    command("rescore", folder.path, cwd=tmp_path)
    lengths = [len(sample["prediction"]) for sample in folder.samples("tasks", 0) if sample["task"] == "say"]
    assert scores(folder)[0, "eval/tasks/say/mark"] == pytest.approx(sum(lengths) / 6) != 0
    assert {key: scores(folder)[key] for key in before if "pick" in key[1]}.items() <= before.items()


def test_a_plugin_that_saves_too_little_keeps_its_scores(tmp_path, caplog):
    (tmp_path / "rescore_plugin.py").write_text(
        "from genexp.evaluators.exact_match import ExactMatch\n"
        "class Short(ExactMatch):\n"
        "    def show(self, example, prediction):\n"
        "        return {'prediction': prediction.text[:1]}\n"
    )
    data = {"rows": [{"prediction": "yes", "references": "yes"}]}
    evaluators = {"short": {"_target_": f"{tmp_path}/rescore_plugin.py:Short"}, "plain": {"type": "exact_match"}}
    folder = run(
        tmp_path / "run",
        {"mode": "score", "eval": {name: {"data": data, **settings} for name, settings in evaluators.items()}},
    )
    rescore(folder)
    assert "eval.short keeps its scores: Short's `show` doesn't save the whole text" in caplog.text
    assert folder.results()["metrics"]["eval/short/exact_match"] == 1
    with pytest.raises(GenexpError, match="can't be scored again without the model"):
        rescore(folder, "eval.short.bootstrap=5")

"""Intervals and comparisons as evaluations and `compare` give them: for groups, clusters and lm-eval's groups."""

import json

import numpy as np
import pytest
import scipy.stats

from genexp.core.errors import GenexpError
from genexp.reporting.compare import compare_runs
from tests.support.commands import command
from tests.support.harness import write_group, write_rows, write_task
from tests.support.jobs import run
from tests.support.models import causal_model, evaluated, tiny_tokenizer


def answers(right, **columns):
    rows = [{"prediction": "yes" if is_right else "no", "references": ["yes"]} for is_right in right]
    return [row | {name: values[index] for name, values in columns.items()} for index, row in enumerate(rows)]


def scored(rows, kind="exact_match", **options):
    return evaluated(None, {"type": kind, "data": {"rows": rows}, **options})


def interval(result, name):
    return result.metrics[f"{name}_ci_low"], result.metrics[f"{name}_ci_high"]


def test_none_right_of_six_leaves_room_in_the_whole_and_in_every_subset():
    result = scored(answers([0] * 6, topic="aaabbb"), group_by="topic")
    for name, rows in (("exact_match", 6), ("by/a/exact_match", 3)):
        expected = scipy.stats.binomtest(0, rows).proportion_ci(method="wilson")
        assert interval(result, name) == pytest.approx(tuple(expected))
    assert interval(result, "macro/exact_match")[1] > 0.39


def test_a_macro_average_of_one_row_groups_is_as_uncertain_as_the_plain_mean():
    result = scored(answers([1, 0] * 10, topic=range(20)), group_by="topic")
    assert interval(result, "macro/exact_match") == pytest.approx(interval(result, "exact_match"), abs=0.02)


def test_a_metric_that_is_no_mean_has_width_when_every_row_is_right():
    rows = [{"label": label, "prediction": label} for label in "ab" * 10]
    result = scored(rows, "classification")
    for name in ("f1_macro", "mcc"):
        low, high = interval(result, name)
        assert (low < 0.85, high) == (True, 1)


def test_where_no_interval_is_honest_the_last_table_says_why(tmp_path):
    rows = [{"label": 1.5, "prediction": 3.5, "topic": topic} for topic in "aab"]
    result = scored(rows, "regression", group_by="topic")
    assert "mse_ci_low" not in result.metrics
    assert result.no_interval["by/b/mse"] == "there is only one row or cluster"
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    output = command("mode=score", "eval.it.type=regression", "eval.it.data.path=rows.json", cwd=tmp_path)
    assert "none: the rows all agree, and the metric has no known scale" in output


def test_a_squared_errors_interval_stays_above_zero():
    result = scored([{"label": 0.0, "prediction": error} for error in (0.1, 0.2, 3.0)], "regression")
    low, high = interval(result, "mse")
    assert (low, high > 9) == (0, True)


def test_copies_of_a_row_count_once_under_cluster_by():
    right = np.random.default_rng(0).random(40) < 0.6
    copies = answers(np.repeat(right, 5), passage=np.repeat(np.arange(40), 5).tolist())
    once, clustered, naive = scored(answers(right)), scored(copies, cluster_by="passage"), scored(copies)
    assert interval(clustered, "exact_match") == pytest.approx(interval(once, "exact_match"), abs=0.01)
    assert clustered.metrics["exact_match_stderr"] == pytest.approx(scipy.stats.sem(right.astype(float)))
    assert naive.metrics["exact_match_stderr"] < clustered.metrics["exact_match_stderr"] / 2

    labels = [
        {"label": "ab"[index % 2], "prediction": "ab"[(index + ok) % 2]} for index, ok in enumerate(right.tolist())
    ]
    copies = [row | {"passage": f"p{index}"} for index, row in enumerate(labels) for _ in range(5)]
    clustered = scored(copies, "classification", cluster_by="passage")
    assert interval(clustered, "f1_macro") == pytest.approx(interval(scored(labels, "classification"), "f1_macro"))


def test_a_wrong_cluster_column_is_named():
    with pytest.raises(GenexpError, match="unknown column 'pasage'. Did you mean 'passage'"):
        scored(answers([1, 0], passage="ab"), cluster_by="pasage")


def compared(folder, rows_a, rows_b, **options):
    for name, rows in (("a", rows_a), ("b", rows_b)):
        run(
            folder / name, {"mode": "score", "eval": {"qa": {"type": "exact_match", "data": {"rows": rows}, **options}}}
        )
    (comparison,) = compare_runs([folder / "a", folder / "b"], None)
    return {name: metric["verdict"] for name, metric in comparison["metrics"].items()}


@pytest.mark.parametrize(("options", "verdict"), [({}, "B is better"), ({"cluster_by": "passage"}, "within noise")])
def test_a_gain_on_one_passage_is_one_gain(tmp_path, options, verdict):
    passages = np.repeat(np.arange(6), 10).tolist()
    a, b = answers([0] * 60, passage=passages), answers([1] * 10 + [0] * 50, passage=passages)
    assert compared(tmp_path, a, b, **options)["exact_match"] == verdict


def test_among_many_groups_only_a_clear_gain_is_a_win(tmp_path):
    topics = np.repeat(np.arange(12), 20).tolist()
    right = [1] * 18 + [0] * 2 + [1] * 6 + [0] * 214
    verdicts = compared(tmp_path, answers([0] * 240, topic=topics), answers(right, topic=topics), group_by="topic")
    assert [verdicts[f"by/{topic}/exact_match"] for topic in range(3)] == ["B is better", "may be chance", "tie"]
    assert verdicts["macro/exact_match"] == "B is better"


@pytest.mark.slow
def test_two_of_four_is_not_better_than_one_of_four_in_an_lm_eval_group(tmp_path):
    """Each task has one document. A model whose head has one large bias always picks that letter."""
    for number, gold in enumerate((0, 1, 1, 2)):
        documents = write_rows(tmp_path / f"{number}.jsonl", [{"q": "Which?", "gold": gold}])
        form = {"doc_to_text": "q", "doc_to_choice": ["a", "b", "c"], "doc_to_target": "gold", "test_split": "test"}
        write_task(tmp_path, f"t{number}", {"test": documents}, output_type="multiple_choice", **form)
    write_group(tmp_path, "quiz", [f"t{number}" for number in range(4)])
    evaluator = {"type": "lm_eval", "tasks": ["quiz"], "include_path": str(tmp_path)}
    for letter in "ab":
        model, tokenizer = causal_model("phi"), tiny_tokenizer()
        model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(letter)] = 50
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / f"model-{letter}")
        job = {"mode": "eval", "model": {"name": str(tmp_path / f"model-{letter}")}, "eval": {"it": evaluator}}
        metrics = run(tmp_path / letter, job).results()["metrics"]
    assert metrics["eval/it/quiz/acc_ci_low"] < 0.16 < 0.84 < metrics["eval/it/quiz/acc_ci_high"]
    accuracy = compare_runs([tmp_path / "a", tmp_path / "b"], None)[0]["metrics"]["quiz/acc"]
    assert (accuracy["a"], accuracy["b"], accuracy["verdict"]) == (0.25, 0.5, "within noise")
    assert accuracy["ci_low"] < -0.3 < 0.7 < accuracy["ci_high"]

"""Each kind of row, as report.html shows it in a real browser."""

import json
import math
import shutil

import pytest
import torch
from playwright.sync_api import expect

from genexp.reporting.report import write_run_report
from genexp.runs.folder import RunFolder
from tests.reporting.conftest import CLASSES
from tests.support.browser import HOSTILE, column, texts_of
from tests.support.jobs import run
from tests.support.models import tiny_tokenizer
from tests.support.recorded import recorded_run, saved
from tests.support.servers import mock_server


def marks(page, where):
    return page.locator(f"{where} .tick").evaluate_all("(ticks) => ticks.map((tick) => tick.ariaLabel)")


def looks(page):
    return page.locator("#samples td:last-child .pill").evaluate_all(
        "(pills) => pills.map((pill) => pill.classList[1])"
    )


def choices(page):
    """Return each choice in the panel as [text, its marks, its probability]."""
    parts = "(items) => items.map((item) => [...item.children].slice(0, 3).map((part) => part.textContent.trim()))"
    return page.locator("#answer .choices li").evaluate_all(parts)


def test_several_samples_are_each_marked_and_counted(every_kind, open_report):
    page = open_report(every_kind, "evaluator=sums&step=8")
    assert (column(page, "samples", 5), looks(page)) == (["3 of 4", "0 of 4"], ["partial", "bad"])
    assert marks(page, "#samples tr.followed") == marks(page, "#answer") == ["right", "right", "wrong", "right"]
    assert texts_of(page, "#answer li > div > .text") == ["= 7", "= 7", "no idea", "= 7"]
    assert texts_of(page, "#answer .labelled") == ["extracted: 7"] * 3
    assert column(page, "history", 3) == ["1 of 4", "3 of 4", "4 of 4"]
    # The first sample is the same at every step.
    for comparison in ("fixed", "changed"):
        page.select_option("#filter", comparison)
        assert column(page, "samples", 1) == ["0"]
    page.fill("#search", "no idea")
    assert column(page, "samples", 1) == ["0"]


def test_a_questions_choices_have_their_probabilities_and_can_be_searched(every_kind, open_report):
    page = open_report(every_kind, "evaluator=questions&step=0")
    assert choices(page) == [
        ["Canberra", "right", "20.0%"],
        ["Sydney", "chosen", "70.0%"],
        ["Wagga Wagga", "", "10.0%"],
    ]
    assert (column(page, "samples", 3)[0], column(page, "samples", 4)[0]) == ("Sydney 70.0%", "Canberra 20.0%")
    page.fill("#search", "wagga")
    assert column(page, "samples", 1) == ["0"]
    page.fill("#search", "same")
    assert [choice[:2] for choice in choices(page)] == [["same", "right"], ["same", "chosen"], [HOSTILE, ""]]


def test_a_transcript_has_its_calls_and_replies_with_reasoning_folded(every_kind, open_report):
    page = open_report(every_kind, "evaluator=episodes")
    assert texts_of(page, "#answer .role") == ["user", "assistant", "tool: look_up", "assistant"]
    assert texts_of(page, "#answer .transcript .text")[1:3] == ['look_up({"order": 17})', "Thursday, by van"]
    expect(page.locator("#answer")).to_contain_text("reason: It looked the order up.")
    expect(page.get_by_text("The order book will know.")).to_have_count(0)
    page.locator("#answer summary").click()
    expect(page.get_by_text("The order book will know.")).to_be_visible()
    # Only a call differs between the steps.
    page.select_option("#filter", "changed")
    assert column(page, "samples", 1) == ["0"]
    page.select_option("#filter", "all")
    page.fill("#search", "by van")
    assert column(page, "samples", 1) == ["0"]

    page = open_report(every_kind, "evaluator=episodes&step=0")
    assert texts_of(page, "#answer .error") == [HOSTILE]
    assert column(page, "samples", 5) == ["wrong", "failed"]
    for name, rows in (("wrong", ["0"]), ("failed", ["1"])):
        page.select_option("#filter", name)
        assert column(page, "samples", 1) == rows
    assert texts_of(page, "#answer .error") == ["The tool timed out."]


def test_a_pairwise_row_has_both_answers_and_the_verdict_in_both_orders(every_kind, open_report):
    page = open_report(every_kind, "evaluator=duels&example=1")
    assert column(page, "samples", 5) == ["won", "tied", "lost"]
    assert column(page, "samples", 4) == ["Cheers.", "Thank you.", f"Thank you. {HOSTILE}"]
    assert texts_of(page, "#samples th")[2:] == ["this run", "the other run", "win_rate"]
    assert texts_of(page, "#answer .sides .text") == ["Thanks, team.", "Thank you."]
    assert texts_of(page, "#answer .verdicts li") == [
        "With this run first, as A: this run wonA is warmer.",
        "With the other run first, as A: the other run wonA is warmer.",
    ]
    expect(page.locator("#answer")).to_contain_text("changed with the order")
    for name, rows in (("right", ["0"]), ("tied", ["1"]), ("wrong", ["2"])):
        page.select_option("#filter", name)
        assert column(page, "samples", 1) == rows


def test_a_judges_reason_is_shown_and_its_lowest_grade_is_not_called_right(every_kind, open_report):
    page = open_report(every_kind, "evaluator=manners")
    assert texts_of(page, "#answer .labelled") == ["reason: It is curt."]
    assert (column(page, "samples", 5), looks(page)) == (["1.000"] * 3, ["plain"] * 3)


def test_tool_calls_stand_beside_the_expected_ones(every_kind, open_report):
    page = open_report(every_kind, "evaluator=calls&step=0")
    row = [column(page, "samples", number)[0] for number in (3, 4, 5)]
    assert row == ['weather({"city": "Bergen"})', 'weather({"city": "Oslo"})', "wrong"]
    assert texts_of(page, "#samples th")[-1] == "call_accuracy"
    expect(page.locator("#key")).to_have_text("Green: right by call_accuracy. Red: wrong.")


def test_a_graded_score_is_named_and_red_only_where_it_got_worse(every_kind, open_report):
    page = open_report(every_kind, "evaluator=captions&step=16")
    assert texts_of(page, "#samples th")[-1] == "rouge1"
    assert looks(page) == ["good"] * 6
    expect(page.locator("#key")).to_contain_text("Green: better than at step 0. Red: worse.")
    page.select_option("#step", "8")
    assert looks(page) == ["bad", *["plain"] * 5]
    page = open_report(every_kind, "evaluator=captions&step=16&filter=wrong")
    assert column(page, "samples", 1) == ["0", "1", "2", "3", "4"]
    expect(page.locator("#filter option:checked")).to_have_text("worse than the mean")


def test_a_saved_pick_is_given_no_made_up_probability(tmp_path, open_report):
    rows = [{"choices": ["a", "b"], "label": 0, "prediction": 1}]
    page = open_report(recorded_run(tmp_path, {0: {"picks": saved("multiple_choice", rows)}}))
    assert choices(page) == [["a", "right", ""], ["b", "chosen", ""]]


def test_an_lm_eval_row_opens_on_its_question_with_its_choices(benchmark_run, open_report):
    page = open_report(benchmark_run, "evaluator=bench&example=1")
    sample = benchmark_run.samples("bench", 16)[1]
    weights = [math.exp(loglikelihood) for loglikelihood, _ in sample["responses"]["none"]]
    assert [text for text, _, _ in choices(page)] == ["alpha", "beta", "gamma"]
    shown = [float(probability.strip("<>%")) for _, _, probability in choices(page)]
    assert shown == pytest.approx([100 * weight / sum(weights) for weight in weights], abs=0.11)
    assert ["right" in tags for _, tags, _ in choices(page)] == [False, False, True]
    assert texts_of(page, "#samples th")[-1] == "acc"

    question = page.locator("#example .prompt")
    assert question.text_content().startswith("Q5: Which")
    assert column(page, "samples", 2)[1].startswith("Q5: Which")
    assert 0 < question.bounding_box()["y"] - page.locator("#example").bounding_box()["y"] < 150
    page.get_by_text("characters before this").click()
    expect(page.locator("#example details[open] .text")).to_have_text(sample.prompt[: sample.prompt.index("Q5")])


def test_a_classifiers_row_has_its_likeliest_classes_and_the_right_one(classifier_run, classifier, open_report):
    page = open_report(classifier_run)
    sample = classifier_run.samples("intents", 0)[0]
    with torch.no_grad():
        logits = classifier(**tiny_tokenizer()(sample.prompt, return_tensors="pt")).logits[0]
    expected = dict(zip(CLASSES, (100 * logits.softmax(-1)).tolist(), strict=True))
    shown = {name: float(probability.strip("<>%")) for name, _, probability in choices(page)}
    assert shown == pytest.approx({name: expected[name] for name in shown}, abs=0.11)
    assert set(sorted(expected, key=expected.get)[-3:]) < set(shown)
    assert len(shown) <= 11
    tagged = {tag: name for name, tags, _ in choices(page) for tag in tags.split()}
    assert tagged == {"chosen": max(expected, key=expected.get), "right": sample["label"]}
    # It only evaluated, so it has its scores as cards, and nothing that compares steps.
    assert texts_of(page, ".card strong")[0] == f"{classifier_run.latest_metrics()['eval/intents/accuracy']:.3f}"
    assert texts_of(page, "#filter option") == ["all examples", "wrong answers", "right answers"]
    expect(page.locator("#changes, #history, [data-metric]")).to_have_count(0)


def says_yes(prediction, references, row):
    return prediction == "yes"


def test_a_functions_and_a_tool_callers_samples_are_each_marked(tmp_path, open_report):
    right, wrong = (json.dumps({"name": "weather", "arguments": {"city": city}}) for city in ("Oslo", "Bergen"))
    three = {"generate": {"do_sample": True, "num_return_sequences": 3}}
    words = [{"prediction": ["no", "yes", "no"], "references": ["yes"]}]
    evaluators = {
        "words": saved("function", words, function=f"{__name__}.says_yes", **three),
        "calls": saved("tool_calls", [{"prediction": [wrong, right, wrong], "references": [right]}], **three),
    }
    page = open_report(recorded_run(tmp_path, {0: evaluators}))
    for name in evaluators:
        page.select_option("#evaluator", name)
        assert (marks(page, "#answer"), column(page, "samples", 5)) == (["wrong", "right", "wrong"], ["1 of 3"])


def test_each_turn_is_a_row_and_one_that_the_server_refused_is_not_wrong(tmp_path, open_report):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "user", "content": "Is it wet in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Rain."},
        {"role": "assistant", "content": "Yes."},
    ]
    evaluator = {"type": "tool_calls", "turns": "all", "data": {"rows": [{"messages": messages}]}}
    with mock_server(lambda body: "No idea." if len(body["messages"]) == 1 else (400, "Too long.")) as server:
        job = {"mode": "eval", "model": {"name": "tiny", "base_url": server.url}, "eval": {"turns": evaluator}}
        page = open_report(run(tmp_path, job))
    assert column(page, "samples", 5) == ["wrong", "failed"]
    assert "Too long." in column(page, "samples", 3)[1]
    expect(page.locator("#answer")).to_contain_text("the assistant's turn: 1")
    page.select_option("#filter", "wrong")
    assert column(page, "samples", 1) == ["0"]


def test_a_column_of_the_users_named_error_is_no_failure(tmp_path, open_report):
    rows = [{"prediction": "a", "references": ["a"], "error": "KeyError"}]
    page = open_report(recorded_run(tmp_path, {0: {"fixes": saved("exact_match", rows, keep_columns=["error"])}}))
    assert column(page, "samples", 5) == ["right"]


def test_a_released_run_gets_the_same_views(every_kind, benchmark_run, tmp_path, open_report):
    def as_released(done):
        copy = RunFolder(shutil.copytree(done.path, tmp_path / done.path.name))
        manifest = copy.manifest()
        del manifest["presentations"]
        (copy / "run.json").write_text(json.dumps(manifest))
        newer = {"by_answer", "score_metric", "right_choices", "question_start"}
        if done is benchmark_run:
            newer |= {"choices", "loglikelihoods"}
        for path in (copy / "samples").rglob("*.jsonl"):
            rows = [json.loads(line) for line in path.read_text().splitlines()]
            kept = [{name: value for name, value in row.items() if name not in newer} for row in rows]
            path.write_text("".join(json.dumps(row) + "\n" for row in kept))
        return write_run_report(copy).parent

    released = as_released(every_kind)
    page = open_report(released, "evaluator=questions&step=0")
    assert choices(page)[1] == ["Sydney", "chosen", "70.0%"]
    page.select_option("#evaluator", "sums")
    assert column(page, "samples", 5) == ["1 of 4", "0 of 4"]
    assert marks(page, "#samples") == ["not marked"] * 4 + ["wrong"] * 4
    page = open_report(as_released(benchmark_run), "evaluator=bench")
    assert texts_of(page, "#samples th")[-1] == "acc"
    assert column(page, "samples", 3) == [sample.prediction for sample in benchmark_run.samples("bench", 16)]

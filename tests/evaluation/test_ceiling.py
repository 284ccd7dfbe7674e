"""The ceiling: what a model that wrote every reference would score, and which step loses the rest."""

import logging
from dataclasses import dataclass

import pytest
import tokenizers

import genexp
from genexp.evaluators.exact_match import ExactMatch
from genexp.models.tiny import tiny_tokenizer
from tests.support.commands import command
from tests.support.jobs import run
from tests.support.models import causal_model, evaluated, seq2seq_model
from tests.support.templates import assistant, call, family_tokenizer, tool, user


def questions(*answers, **data):
    rows = [{"q": f"Question {number}?", "a": answer} for number, answer in enumerate(answers)]
    return {"rows": rows, "prompt": "q", "target": "a", **data}


def checked(caplog, evaluator, tokenizer=None, model=None):
    """Return the ceiling, and the warnings."""
    tokenizer = tokenizer or tiny_tokenizer()
    model = model or causal_model(vocab_size=len(tokenizer), n_positions=2048)
    with caplog.at_level(logging.WARNING):
        metrics = evaluated(model, {"type": "exact_match", **evaluator}, tokenizer).metrics
    return metrics.get("ceiling"), "\n".join(caplog.messages)


@pytest.mark.parametrize("chat", [False, True])
def test_references_that_survive_have_a_ceiling_of_one_and_no_warning(caplog, chat):
    evaluator = {"data": questions("Paris", "çà et là", "12", chat=chat), "generate": {"stop": "\n"}}
    assert checked(caplog, evaluator) == (1, "")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    ("reference", "generate", "step"),
    [
        ("a rather long answer", {"max_new_tokens": 8}, "cut off at `generate.max_new_tokens`"),
        ("two\nlines", {"stop": "\n"}, "cut off at `generate.stop`"),
        ("early<|endoftext|>end", {}, "when a generation is parsed"),
    ],
)
def test_the_step_that_loses_a_reference_is_named_with_its_row(caplog, reference, generate, step, chat):
    evaluator = {"data": questions("yes", reference, "no", "maybe", chat=chat), "generate": generate}
    ceiling, warnings = checked(caplog, evaluator)
    assert ceiling == 0.75
    (warning,) = (line for line in warnings.splitlines() if "ceiling" in line)
    assert step in warning
    assert f"rows, row 2, where {reference!r} becomes" in warning


def test_the_length_limit_is_counted_in_the_tokens_that_training_teaches(caplog):
    """With the tiny tokenizer these are the separator and a token for each letter. The EOS need not fit."""
    ceiling, _ = checked(caplog, {"data": questions("abc", "abcd", "abcde"), "generate": {"max_new_tokens": 5}})
    assert ceiling == 2 / 3


def test_a_separator_that_is_a_stop_string_loses_every_row(caplog):
    ceiling, warnings = checked(caplog, {"data": questions("a", "b", separator="\n"), "generate": {"stop": "\n"}})
    assert ceiling == 0
    assert "2 rows have a reference that is cut off at `generate.stop`" in warnings


def test_a_tokenizer_that_changes_the_text_is_named(caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    for model in (causal_model(), seq2seq_model()):
        caplog.clear()
        ceiling, warnings = checked(caplog, {"data": questions("Paris", "rome")}, tokenizer, model)
        assert ceiling == 0.5
        assert "the tokenizer can't write back; the first is rows, row 1" in warnings
    assert checked(caplog, {"data": questions("Paris", "rome"), "normalize": "lowercase"}, tokenizer)[0] == 1


def test_a_template_that_changes_the_answer_is_named(caplog):
    template = tiny_tokenizer().chat_template.replace("message.content", "message.content | replace('&', '&amp;')")
    ceiling, warnings = checked(
        caplog, {"data": questions("R&D", "HR", chat=True)}, tiny_tokenizer(chat_template=template)
    )
    assert ceiling == 0.5
    assert "the chat template changes" in warnings


def test_a_bare_reference_is_not_lost_to_extract_and_a_worked_one_is_if_it_is_cut(caplog):
    data = questions("18", "3 + 4 = 7\n#### 7", "It takes many more steps than fit here.\n#### 9")
    ceiling, warnings = checked(caplog, {"data": data, "extract": r"#### (\d+)"})
    assert ceiling == 2 / 3
    assert "`generate.max_new_tokens`; the first is rows, row 3" in warnings


def test_one_of_several_references_is_enough(caplog):
    data = questions(["the United States of America", "USA"], ["the United Kingdom", "Great Britain"])
    assert checked(caplog, {"data": data, "generate": {"max_new_tokens": 6}})[0] == 0.5


def test_an_empty_answer_that_would_be_right_is_warned_of(caplog):
    _, warnings = checked(caplog, {"data": questions("yes", "Answer: (none)"), "extract": r"(?:Answer:)?([^(]*)"})
    assert "1 rows count an empty answer as right" in warnings
    assert "rows, row 2" in warnings


def test_a_question_that_is_meant_to_have_no_answer_is_not(caplog):
    assert checked(caplog, {"data": questions("yes", [], unanswerable=True)}) == (1, "")


@pytest.mark.parametrize("kind", ["tool_calls", "exact_match"])
@pytest.mark.parametrize("family", ["qwen3", "gptoss", "llama3_1"])
def test_tool_calls_have_a_ceiling(caplog, family, kind):
    rows = [
        {
            "messages": [user("Heat?"), assistant(tool_calls=[call("heat", kiln=kiln)])],
            "tools": [tool("heat", kiln="string")],
        }
        for kiln in ("north", "south" * 40)
    ]
    evaluator = {"type": kind, "data": {"rows": rows, "messages": "messages"}, "generate": {"max_new_tokens": 128}}
    ceiling, warnings = checked(caplog, evaluator, family_tokenizer(family))
    assert ceiling == 0.5
    assert "`generate.max_new_tokens`; the first is rows, row 2" in warnings


@pytest.mark.parametrize(
    "evaluator", [{"type": "text_overlap"}, {"type": "function", "function": lambda text, references, row: 0}]
)
def test_other_generating_evaluators_name_a_reference_that_is_cut_off(caplog, evaluator):
    data = questions("short", "a summary that goes on and on", "a\nb")
    ceiling, warnings = checked(caplog, evaluator | {"data": data, "generate": {"max_new_tokens": 9, "stop": "\n"}})
    assert ceiling is None
    assert "`generate.max_new_tokens`; the first is rows, row 2" in warnings
    assert "`generate.stop`; the first is rows, row 3" in warnings


def test_saved_predictions_have_a_ceiling_too():
    rows = [{"prediction": "a", "references": [reference]} for reference in ("a", "b\nc")]
    evaluator = {"type": "exact_match", "data": {"rows": rows}, "generate": {"stop": "\n"}}
    assert genexp.evaluate(None, None, {"it": evaluator})["eval/it/ceiling"] == 0.5


def test_a_plugin_that_scores_in_its_own_way_is_not_asked_about_references():
    scored = []

    @dataclass(frozen=True, kw_only=True)
    class Counting(ExactMatch):
        def score(self, example, prediction):
            scored.append(example.index)
            return super().score(example, prediction)

    metrics = evaluated(causal_model(), Counting(data=questions("a", "b"))).metrics
    assert (scored, "ceiling" in metrics) == ([0, 1], False)


@pytest.mark.slow
def test_a_model_that_has_memorised_the_references_scores_the_ceiling(tmp_path):
    data = questions("yes", "no", "far too long to fit", "a\nb")
    evaluator = {"type": "exact_match", "data": data, "generate": {"max_new_tokens": 8, "stop": "\n"}}
    trainer = {"max_steps": 150, "learning_rate": 5e-3, "logging_steps": 150}
    job = {"model": {"name": "generated:gpt2"}, "launch": {"device": "cpu"}, "wandb": {"mode": "disabled"}}
    done = run(tmp_path, {"data": data, "trainer": trainer, "eval": {"it": evaluator}}, base=job)
    metrics = done.results()["metrics"]
    assert metrics["eval/it/exact_match"] == metrics["eval/it/ceiling"] == 0.5
    assert "wrote every reference would score 0.5" in (done / "report.html").read_text()


@pytest.mark.slow
def test_the_preview_shows_it(tmp_path):
    output = command("+experiment=smoke", "mode=preview", "eval.dates.generate.max_new_tokens=3", cwd=tmp_path)
    assert "ceiling: 0" in output
    assert "cut off at `generate.max_new_tokens`" in output

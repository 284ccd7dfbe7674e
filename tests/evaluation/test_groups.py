"""`group_by`, and the rows that training has seen."""

import random

import pytest

import genexp
from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.overlap import seen_in, training_keys
from genexp.data.spec import DataSpec
from tests.support.jobs import forbid_loading, run
from tests.support.models import causal_model, evaluated, texts
from tests.support.ranks import on_ranks
from tests.support.weights import sampled

TOPICS = ("law", "law", "art", "law", "a/b", "art", "law", "art", "law")


def sentence(generator):
    return " ".join(generator.choices("a cat dog sits on the red mat".split(), k=6))


def scored_rows():
    generator = random.Random(0)
    return [
        {"topic": topic, "prediction": sentence(generator), "references": [sentence(generator), sentence(generator)]}
        for topic in TOPICS
    ]


CASES = {
    "perplexity": [{"topic": topic, "text": text} for topic, text in zip(TOPICS, texts(range(3, 12)), strict=True)],
    "exact_match": scored_rows(),
    "text_overlap": scored_rows(),
    "captioning": scored_rows(),
    "classification": [
        {"topic": topic, "label": "xyz"[at % 3], "prediction": "xyz"[at % 2]} for at, topic in enumerate(TOPICS)
    ],
}


def metrics_of(kind, rows, **options):
    model = causal_model() if kind == "perplexity" else None
    return evaluated(model, {"type": kind, "data": {"rows": rows}, "bootstrap": 20, **options}).metrics


@pytest.mark.parametrize("size", [1, 2, 3])
def test_grouped_scores_equal_separate_runs(size):
    found = on_ranks(size, lambda: {kind: metrics_of(kind, rows, group_by="topic") for kind, rows in CASES.items()})
    for kind, rows in CASES.items():
        alone = {topic: metrics_of(kind, [row for row in rows if row["topic"] == topic]) for topic in set(TOPICS)}
        wanted = {
            f"by/{topic}/{name}": value
            for topic, metrics in alone.items()
            for name, value in metrics.items()
            if name not in ("seconds", "too_long", "ceiling")
        }
        first = next(iter(alone["law"]))
        wanted[f"macro/{first}"] = sum(each[first] for each in alone.values()) / 3
        assert {name: found[-1][kind][name] for name in wanted} == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("field", "message"), [("id", "group_by: 'id' has 3,000 different values"), ("topc", "Did you mean 'topic'")]
)
def test_a_field_that_makes_no_groups_is_refused(field, message):
    rows = [{"id": number, "topic": "a", "prediction": "a", "references": ["a"]} for number in range(3000)]
    with pytest.raises(GenexpError, match=message):
        genexp.evaluate(None, None, {"qa": {"type": "exact_match", "data": {"rows": rows}, "group_by": field}})


def test_training_rows_are_counted_marked_and_left_out_of_unseen(tmp_path):
    training = [{"q": "What is  one?", "a": "1"}, {"q": "Two?", "a": "2"}, {"q": "A shot", "a": "s"}]
    rows = [{"q": q, "a": "xyz", "kind": q[0]} for q in ("A shot", "what is ONE?", "Three?", "Two? Or not?")]
    fields = {"prompt": "q", "target": "a"}
    data = {"rows": rows, **fields, "fewshot": 1, "prefix": "Answer well. "}
    layer = {
        "data": {"path": None, "split": None, "rows": training, **fields},
        "eval": {"qa": {"type": "perplexity", "data": data, "group_by": "kind"}},
        "select": "qa/unseen/perplexity",
    }
    done = run(tmp_path / "run", layer, ranks=2)
    samples, metrics = done.samples("qa", 4), done.latest_metrics()
    assert [row.get("seen_in_training", False) for row in samples] == [True, False, False]
    assert (metrics["eval/qa/seen_in_training"], metrics["eval/qa/unseen/n"]) == (1, 2)
    nll, tokens = (sum(sampled(done, "qa", 4, column)[1:]) for column in ("nll", "tokens"))
    assert metrics["eval/qa/unseen/loss"] == pytest.approx(nll / tokens)
    with pytest.raises(GenexpError, match="the weights would load"):
        run(tmp_path / "early", layer, before=forbid_loading)
    assert "1 of its 3 rows occur in the training data" in (tmp_path / "early/logs/rank0.log").read_text()


@pytest.mark.parametrize("select", ["qa/by/laws/loss", "qa/unseen/loss"])
def test_a_selected_metric_that_the_data_does_not_yield_is_refused_before_loading(tmp_path, select):
    evaluator = {"type": "perplexity", "data": {"rows": CASES["perplexity"]}, "group_by": "topic"}
    with pytest.raises(GenexpError, match="select: .*(Did you mean 'qa/by/law/loss'|only if some rows)"):
        run(tmp_path, {"eval": {"qa": evaluator}, "select": select}, before=forbid_loading)


@pytest.mark.parametrize("prompt", ["{{a}} + {{b}} =", "Add {{a}} {{b}}"])
def test_numbers_that_split_otherwise_are_another_question(tmp_path, prompt):
    def examples(*pairs):
        return list(iter_examples(DataSpec(rows=[{"a": a, "b": b} for a, b in pairs], prompt=prompt)))

    (tmp_path / "keys").write_bytes(training_keys(*examples((68, 5))))
    assert seen_in([tmp_path / "keys"], examples((6, 85), (68, 5))) == {1}


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        (["3", "3.0", "3.00", "3.0"], {"3": 1, "3.0": 2, "3.00": 1}),
        ([3, 3.0, "3", "3.0"], {"3": 3, "3.0": 1}),
        (["3.0", "4.0", " 3.0"], {"3": 2, "4": 1}),
    ],
)
def test_different_texts_are_different_groups(values, sizes):
    rows = [{"version": value, "prediction": "a", "references": ["a"]} for value in values]
    metrics = metrics_of("exact_match", rows, group_by="version")
    assert {name[3:-2]: size for name, size in metrics.items() if name.endswith("/n")} == sizes

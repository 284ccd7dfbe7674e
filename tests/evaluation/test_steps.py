"""predict, score and summarise, each without the other two."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from sklearn.metrics import f1_score

from genexp import Example, Generation
from genexp.codecs.kinds import codec_for
from genexp.data.spec import DataSpec
from genexp.evaluation.recorder import Recorder
from genexp.evaluation.score import score
from genexp.evaluation.session import Session
from genexp.evaluation.summarise import summarise
from genexp.evaluation.task_setup import make_tasks
from genexp.evaluators.classification import Classification
from genexp.evaluators.exact_match import ExactMatch
from tests.support.models import causal_model, tiny_tokenizer
from tests.support.ranks import on_ranks

ROWS = [{"q": "ab", "a": "ba"}, {"q": "cde", "a": "no"}, {"q": "f", "a": "f"}]
MATCH = ExactMatch(data={"rows": ROWS, "prompt": "q", "target": "a"})


class Mirror:
    """A whole back end with no model: it answers each prompt with its reverse."""

    paths = ["a mirror"]
    serving = reproducible = False

    @contextmanager
    def serve(self, name, batch_size, advance):
        self.serving = True
        yield self
        self.serving = False

    def generate(self, prompts, options):
        return [Generation((tiny_tokenizer().decode(each.ids[::-1]),)) for each in prompts]


def task_of(evaluator):
    return make_tasks({"it": evaluator}, codec_for(causal_model(), tiny_tokenizer()))[0]


def test_predict_asks_any_back_end_and_gives_each_example_to_one_rank():
    shares = on_ranks(2, lambda: task_of(MATCH).predictor.predict(Mirror(), Recorder()))
    assert sorted((index, each.text) for share in shares for index, each in share.by_example.items()) == [
        (0, "ba"),
        (1, "edc"),
        (2, "f"),
    ]
    assert all(share.by_example and share.path == "a mirror" for share in shares)


def test_saved_predictions_stand_in_for_the_whole_step():
    (task,) = make_tasks({"it": replace(MATCH, data=replace(MATCH.data, prediction="q"))}, None)
    assert [each.text for each in task.predictor.predict(None, Recorder()).by_example.values()] == ["ab", "cde", "f"]


def test_score_needs_only_an_example_and_its_prediction():
    example = Example(index=7, origin="here", spec=DataSpec(), row={}, prompt="Where?", references=("in Paris",))
    assert score(MATCH, example, Generation(("Paris",))) == {
        "index": 7,
        "prompt": "Where?",
        "prediction": "Paris",
        "references": ["in Paris"],
        "exact_match": 0,
        "token_f1": pytest.approx(2 / 3),
        "truncated": 0,
    }


def test_summarise_needs_only_scored_rows():
    truth, chosen = "aabbc", "abbbb"
    rows = [{"accuracy": a == b, "pairs": [[a, b]], "decisions": 0} for a, b in zip(truth, chosen, strict=True)]
    summary = summarise(Classification(data={}), rows)
    metrics, tables = summary.metrics, summary.tables
    assert (metrics["n"], metrics["f1_macro"]) == (5, pytest.approx(f1_score([*truth], [*chosen], average="macro")))
    assert ["b", "b", 2] in tables["confusion_matrix"].rows


def test_the_weights_are_released_before_scoring():
    backend = Mirror()

    class Watchful(ExactMatch):
        def score(self, example, prediction):
            return super().score(example, prediction) | {"serving": backend.serving}

    (result,) = Session([task_of(Watchful(data=MATCH.data))], backend).evaluate(0).results.values()
    assert ([row["serving"] for row in result.samples], result.metrics["exact_match"]) == ([False] * 3, 2 / 3)

"""Plugins as they were written against genexp 0.2. Never adapt them: they are what must keep working."""

import importlib
import threading
from dataclasses import dataclass, replace

import pytest

import genexp
from genexp import Example, GenerationEvaluator, Metric, Sum
from genexp.evaluation.base import Estimate
from genexp.evaluators.captioning import Captioning
from genexp.evaluators.exact_match import ExactMatch
from genexp.runs.config import parse_config
from tests.support.models import causal_model, evaluated

# The built-in evaluators, and all that they imported, since the docs offer them as examples.
IMPORTS = {
    "backends.protocol": "Model",
    "codecs.chat.template": "Conversation",
    "codecs.codec": "Codec",
    "core.errors": "GenexpError SettingError describe under_key unknown",
    "core.randomness": "random_state_kept",
    "core.requests": "Answer Encoded Generate Generation IGNORED_LABEL Likelihood",
    "core.settings": "build convert",
    "core.user_code": "load_named",
    "data.cache": "cache_folder",
    "data.choices": "chosen correct_choice",
    "data.example": "Example",
    "data.fields": "Field",
    "data.labels": "LEFT_UNLABELLED UNLABELLED class_names label_names minus_one_is_a_class number_in",
    "data.row": "Row is_blank",
    "data.spec": "CAPTION_COLUMNS DataSpec label_columns",
    "evaluation.base": "Estimate Evaluator GenerationEvaluator Metric Sample Samples Table Totals",
    "evaluation.reductions": "Count Gather Reduction Sum",
    "evaluation.saved_answers": "expected_calls with_calls with_reference_calls",
    "evaluation.score": "question_text",
    "evaluation.shards": "balanced contiguous strided",
    "evaluation.statistics": "draws_of standard_error",
    "evaluators.captioning": "Captioning",
    "evaluators.classification": "Classification",
    "evaluators.exact_match": "ExactMatch",
    "evaluators.function": "Function",
    "evaluators.harness.evaluator": "LmEval",
    "evaluators.judge": "Judge",
    "evaluators.multiple_choice": "MultipleChoice",
    "evaluators.perplexity": "Perplexity",
    "evaluators.regression": "Regression",
    "evaluators.text_overlap": "TextOverlap",
    "evaluators.tool_calls": "ToolCalls",
    "metrics.answers": "Normalization",
    "metrics.calls": "same_calls same_names",
    "metrics.correlation": "pearson spearman",
    "metrics.maths": "Expression read_expression",
    "metrics.verdicts": "read_verdict",
}
ROWS = [
    {"q": word, "kind": kind, "prediction": word, "references": ["a"]}
    for word, kind in zip("abcd", "xxyz", strict=True)
]


@pytest.mark.parametrize("module", IMPORTS)
def test_what_the_built_ins_imported_is_still_there(module):
    imported = importlib.import_module(f"genexp.{module}")
    assert [name for name in IMPORTS[module].split() if not hasattr(imported, name)] == []


@dataclass(frozen=True, kw_only=True)
class EveryHook(GenerationEvaluator):
    presentation: str = "a field of its own"

    scores_depend_on_the_corpus = True
    reduce = {"corpus": Sum()}
    metrics = {"corpus": Metric(mean_of="corpus")}

    def usual_columns(self, with_model):
        return {**super().usual_columns(with_model), "prompt": ("q",)}

    def expected_metric(self, name):
        return Metric("lower") if name == "late" else super().expected_metric(name)

    def left_out(self, examples, codec):
        return {**super().left_out(examples, codec), 3: "are not wanted"}

    def prepare(self, examples, codec):
        return [replace(example, context=len(examples)) for example in examples]

    def scoring_threads(self):
        return super().scoring_threads() + 1

    def score(self, example, prediction):
        return {"corpus": example.context, "threaded": threading.current_thread() is not threading.main_thread()}

    def for_samples(self, samples):
        return replace(super().for_samples(samples), presentation=f"{len(samples)}")

    def own_estimate(self, samples):
        assert super().own_estimate(samples) is None
        return Estimate({"corpus": samples[0]["corpus"], "late": int(self.presentation)}, {})


@pytest.mark.parametrize("with_model", [False, True])
def test_every_hook_is_called(with_model):
    evaluator = EveryHook(data={"rows": ROWS}, group_by="kind", generate={"max_new_tokens": 1})
    result = evaluated(causal_model() if with_model else None, evaluator)
    assert [result.metrics[name] for name in ("n", "late", "corpus", "by/x/corpus", "by/y/corpus")] == [3, 3, 3, 2, 1]
    assert [(sample["prompt"], sample["threaded"]) for sample in result.samples] == [(word, True) for word in "abc"]


def test_select_asks_it_about_a_metric_that_it_names_late():
    evaluator = {"_target_": f"{__name__}.EveryHook", "data": {"rows": ROWS}}
    assert parse_config({"mode": "eval", "eval": {"it": evaluator}, "select": "it/late"}).objective.better == "lower"


def test_one_that_brings_its_examples():
    @dataclass(frozen=True, kw_only=True)
    class Own(ExactMatch):
        brings_its_examples = True

        def own_examples(self, codec):
            return [Example(index=0, origin="here", spec=self.data, row={}, prompt="a", references=("b",))]

    assert [sample["references"] for sample in evaluated(causal_model(), Own(data={})).samples] == [["b"]]


def test_a_subclass_can_turn_a_built_ins_flag_off():
    @dataclass(frozen=True, kw_only=True)
    class PerRow(Captioning):
        one_example_per_image = False

    rows = [{"image": "a.png", "captions": [caption], "prediction": "a cat"} for caption in ("a cat", "a dog")]
    data = {"rows": rows, "image": "image"}
    metrics = genexp.evaluate(None, None, {"joined": Captioning(data=data), "apart": PerRow(data=data)})
    assert (metrics["eval/joined/n"], metrics["eval/apart/n"]) == (1, 2)

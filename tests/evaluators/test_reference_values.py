"""Pretrained models on public data give the values of lm-eval 0.4.13 and of a model card."""

import pytest
import transformers

import genexp
from tests.support.models import sharded
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.reference


def evaluate_on(world_size, auto_class, name, evaluators):
    def work():
        model = getattr(transformers, auto_class).from_pretrained(name, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return genexp.evaluate(sharded(model) if world_size > 1 else model, tokenizer, evaluators)

    return on_ranks(world_size, work, timeout=600)[-1]


def test_wikitext_lambada_and_piqa_on_three_ranks(reference_data):
    wiki = (reference_data / "wikitext2_raw/wiki.valid.raw").read_text(encoding="utf-8")[:20_000]
    lambada = {"prompt": "{{ text.rsplit(' ', 1)[0] }}", "target": "{{ text.rsplit(' ', 1)[1] }}"}
    piqa = {"prompt": "Question: {{goal}}\nAnswer:", "choices": ["sol1", "sol2"]}
    evaluators = {
        "wiki": {"type": "perplexity", "data": {"rows": [{"text": wiki}]}},
        "lambada": {
            "type": "perplexity",
            "data": {"path": reference_data / "lambada_openai/lambada_test.jsonl", "limit": 200, **lambada},
        },
        "piqa": {
            "type": "multiple_choice",
            "data": {"path": reference_data / "piqa/valid.jsonl", "limit": 200, **piqa},
        },
    }
    metrics = evaluate_on(3, "AutoModelForCausalLM", "distilbert/distilgpt2", evaluators)
    assert metrics["eval/wiki/tokens"] == 4539
    assert metrics["eval/wiki/perplexity"] == pytest.approx(40.37846, rel=1e-5)
    assert metrics["eval/wiki/bits_per_byte"] == pytest.approx(1.208237, rel=1e-5)
    assert (metrics["eval/lambada/sequence_accuracy"], metrics["eval/lambada/tokens"]) == (51 / 200, 247)
    assert metrics["eval/lambada/loss"] * 247 == pytest.approx(895.1437, rel=1e-5)
    assert (metrics["eval/piqa/accuracy"], metrics["eval/piqa/accuracy_norm"]) == (114 / 200, 108 / 200)


def test_sst2_on_one_process(reference_data):
    evaluators = {
        "sst2": {"type": "classification", "data": {"path": reference_data / "sst2/dev.jsonl", "text": "sentence"}}
    }
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    metrics = evaluate_on(1, "AutoModelForSequenceClassification", name, evaluators)
    assert (metrics["eval/sst2/accuracy"], metrics["eval/sst2/n"]) == (794 / 872, 872)

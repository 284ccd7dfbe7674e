"""With each family's real template, a model that has learned its rows by heart scores 1, and stops by itself."""

import pytest
import torch
import transformers

from genexp.data.spec import DataSpec
from genexp.training.sequences import training_sequences
from tests.support.jobs import SHARDED, TINY_JOB, run
from tests.support.templates import assistant, call, codec_of, family_tokenizer, tool, user

pytestmark = pytest.mark.slow

ROWS = [
    {"messages": [user("2+2"), assistant("4", reasoning_content="Add.")]},
    {"messages": [user("Sky"), assistant("Blue"), user("Ink"), assistant("Black")]},
]
TOOLS = [tool("add", a="integer"), tool("say", t="string")]
CALLS = [
    {"messages": [user("one"), assistant(tool_calls=[call("add", a=1)], reasoning_content="Hm.")], "tools": TOOLS},
    {"messages": [user("two"), assistant(tool_calls=[call("say", t="7"), call("add", a=2)])], "tools": TOOLS},
]


def overfitted(folder, family, rows, evaluator, steps, *layers, **options):
    tokenizer = family_tokenizer(family)
    texts = [
        tokenizer.decode(sequence.ids) for sequence in training_sequences(DataSpec(rows=rows), codec_of(tokenizer))
    ]
    tokenizer = tokenizer.train_new_from_iterator(texts, 700)  # with whole words, the templates' prose is short
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, **sizes)
    )
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    data = {"rows": rows, "messages": "messages"}
    job = TINY_JOB | {
        "model": {"name": str(folder / "model")},
        "data": data,
        "eval": {"e": {"type": evaluator, "data": data, "generate": {"max_new_tokens": 80}}},
    }
    trainer = {"max_steps": steps, "learning_rate": 6e-3, "logging_steps": steps, "eval_on_start": False}
    done = run(folder / "run", {"trainer": trainer}, *layers, base=job, **options)
    return done, done.samples("e", steps)


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "deepseek_r1_distill", "llama3_1", "gemma3"]
)
def test_answers(tmp_path, family):
    _, samples = overfitted(tmp_path, family, ROWS, "exact_match", 90, {"trainer": {"per_device_train_batch_size": 3}})
    assert [(row["prediction"], row["exact_match"], row["truncated"]) for row in samples] == [
        ("4", 1, 0),
        ("Black", 1, 0),
    ]
    assert samples[0].get("reasoning") == (None if family in ("llama3_1", "gemma3") else "Add.")


@pytest.mark.reference
def test_tool_calls_on_two_sharded_ranks(tmp_path):
    one_each = {"trainer": {"per_device_train_batch_size": 1}}
    done, samples = overfitted(tmp_path, "qwen3", CALLS, "tool_calls", 130, SHARDED, one_each, ranks=2)
    assert done.results()["sharded"]
    assert [(row["call_accuracy"], row["truncated"], row["prediction"]) for row in samples] == [(1, 0, "")] * 2
    assert samples[0]["reasoning"] == "Hm."
    assert samples[1]["predicted_calls"] == [
        {"name": "say", "arguments": {"t": "7"}},
        {"name": "add", "arguments": {"a": 2}},
    ]
    rescored = {"type": "tool_calls", "data": {"path": str(done.samples_path("e", 130))}}
    again = run(tmp_path / "again", {"mode": "score", "eval": {"e": rescored}})
    assert again.latest_metrics()["eval/e/call_accuracy"] == 1

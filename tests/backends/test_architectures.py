"""Every fast path against plain transformers, on each architecture that may take it."""

import peft
import pytest
import torch
import transformers

from genexp.backends import batching
from genexp.backends.local import LocalBackend
from genexp.codecs.kinds import codec_for
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.session import Session
from genexp.evaluation.task_setup import make_tasks
from genexp.models import architectures
from genexp.models.tiny import tiny_tokenizer
from tests.support.models import (
    ARCHITECTURES,
    EOS,
    causal_model,
    evaluated,
    generation_of,
    lively,
    plain_generations,
    plain_nll,
    predictions,
    seq2seq_model,
    texts,
)
from tests.support.vision import save_vision_model

PROMPTS = ["a shared prefix, " + text for text in texts([1, 2, 5, 11, 12, 30, 3, 19])]
encode = tiny_tokenizer().encode


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """A tiny vocabulary would otherwise fit in one tile."""
    monkeypatch.setattr(batching.Budget, "logits_tile", (16, 100))


def test_every_architecture_with_a_fast_path_is_tested():
    assert architectures.LEFT_PADDED_ARCHITECTURES.issubset(ARCHITECTURES)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_generation_equals_plain_transformers(name):
    model = causal_model(name)
    whole = plain_generations(model, PROMPTS, max_new_tokens=14)
    assert len(set(whole)) > 2, "the model must depend on its prompt"
    # It ends rows at different times, so that their places are refilled.
    stop = next(letter for text in whole for letter in text[2:] if letter.isascii())
    for batch_size in (3, "auto"):
        result = evaluated(model, generation_of(PROMPTS, max_new_tokens=14, stop=stop) | {"batch_size": batch_size})
        assert predictions(result) == [text.partition(stop)[0] for text in whole]
        assert ("packed decoding" in result.path) == (name in architectures.PACKED_ARCHITECTURES)
    assert predictions(evaluated(model, generation_of(PROMPTS, max_new_tokens=14))) == whole


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_beams_in_a_padded_batch_equal_plain_transformers(name):
    model, options = causal_model(name), {"max_new_tokens": 6, "num_beams": 2}
    result = evaluated(model, generation_of(PROMPTS[:4], **options))
    assert predictions(result) == plain_generations(model, PROMPTS[:4], **options)
    assert "model.generate" in result.path


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_likelihoods_equal_plain_transformers(name):
    model, documents = causal_model(name), texts([1, 7, 40, 23])
    result = evaluated(model, {"type": "perplexity", "data": {"rows": [{"text": text} for text in documents]}})
    expected = [plain_nll(model, [EOS, *encode(text)], len(text)) for text in documents]
    assert [row["nll"] for row in result.samples] == pytest.approx(expected, rel=1e-5)

    choices = ["the same start, then this", "the same start, or that", "no"]
    rows = [{"q": prompt, "choices": choices, "label": 0} for prompt in PROMPTS[:4]]
    result = evaluated(model, {"type": "multiple_choice", "data": {"rows": rows, "prompt": "q"}})
    for row, prompt in zip(result.samples, PROMPTS, strict=False):
        expected = [-plain_nll(model, encode(f"{prompt} {choice}"), len(choice) + 1) for choice in choices]
        assert row["loglikelihoods"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_token_accuracy_breaks_ties_as_greedy_decoding_does(name):
    model, (text,) = causal_model(name), texts([200])
    ids = torch.tensor([EOS, *encode(text)])
    with torch.no_grad():
        # Three tokens of the text tie, and so do their twins in a later tile.
        weight = model.get_output_embeddings().weight
        weight.zero_()
        weight[[*encode("abc"), 250], 0] = 1
        weight[[*encode("xyz"), 150], 0] = -1
        expected = int((model(ids[None, :-1]).logits[0].argmax(dim=-1) == ids[1:]).sum())
    result = evaluated(model, {"type": "perplexity", "data": {"rows": [{"text": text}]}})
    assert result.samples[0]["correct_tokens"] == expected > 0


def test_an_adapted_head_is_not_bypassed():
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(causal_model("llama"), config).eval()
    result = evaluated(model, {"type": "perplexity", "data": {"rows": [{"text": "a text"}]}})
    assert result.samples[0]["nll"] == pytest.approx(plain_nll(model, [EOS, *encode("a text")], 6), rel=1e-5)


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 1.2, "min_new_tokens": 4, "eos_token_id": list(range(100, 257))},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 3.0},
        {"forced_eos_token_id": 0},
        {"suppress_tokens": list(range(60, 200)), "begin_suppress_tokens": list(range(50))},
        {"min_length": 25, "eos_token_id": list(range(100, 257))},
        {"min_length": 25, "min_new_tokens": 0, "eos_token_id": list(range(100, 257))},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=lambda setting: ",".join(setting),
)
@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_models_own_logits_processors_apply(name, setting):
    model, tokenizer = causal_model(name), tiny_tokenizer()
    model.generation_config.update(**setting)
    ends = setting.get("eos_token_id", [EOS])
    outputs = (
        model.generate(torch.tensor([encode(prompt)]), max_new_tokens=10)[0, len(prompt) :].tolist()
        for prompt in PROMPTS
    )
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=10))
    assert predictions(result) == [
        tokenizer.decode(tokens[:-1] if tokens[-1] in ends else tokens) for tokens in outputs
    ]
    assert ("packed decoding" in result.path) == (name == "llama")


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba"])
def test_prompts_of_any_length_share_a_batch_where_there_is_no_packed_path(name):
    model, batches = causal_model(name), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    options = {"max_new_tokens": 5, "repetition_penalty": 1.3}
    result = evaluated(model, generation_of(PROMPTS, **options))
    assert batches[-5:] == [len(PROMPTS)] * 5
    assert predictions(result) == plain_generations(model, PROMPTS, **options)


@pytest.mark.parametrize(
    ("name", "more", "is_right"),
    [
        ("olmo", {}, True),
        ("cohere2", {"sliding_window": 30}, True),
        ("jetmoe", {"num_local_experts": 4, "kv_channels": 8}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_an_unknown_architecture_proves_itself_or_takes_the_plain_path(name, more, is_right, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, name, ARCHITECTURES["llama"] | more)
    model = causal_model(name)
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=8))
    assert predictions(result) == plain_generations(model, PROMPTS, max_new_tokens=8)
    assert ("packed decoding" in result.path) == is_right


def test_a_vision_model_decodes_text_packed(tmp_path):
    save_vision_model("llava", tmp_path)
    model, processor = (
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path),
        transformers.AutoProcessor.from_pretrained(tmp_path),
    )
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=6), processor)
    assert predictions(result) == plain_generations(model, PROMPTS, processor.tokenizer, max_new_tokens=6)
    assert "packed decoding" in result.path


def test_a_models_own_sampling_settings_do_not_apply():
    model = causal_model("llama")
    greedy = plain_generations(model, PROMPTS, max_new_tokens=10)
    model.generation_config.update(do_sample=True, temperature=5.0, top_k=50)
    assert predictions(evaluated(model, generation_of(PROMPTS, max_new_tokens=10))) == greedy


def test_a_custom_forward_pass_is_not_bypassed():
    class Reversed(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            output = super().forward(input_ids, attention_mask, position_ids, **kwargs)
            output.logits = -output.logits
            return output

    model = lively(Reversed(causal_model("llama").config))
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=5))
    assert predictions(result) == plain_generations(model, PROMPTS, max_new_tokens=5)
    assert "customised" in result.path


def test_dynamic_rope_does_not_depend_on_the_batch():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = causal_model("llama", rope_parameters=rope)
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=5))
    assert predictions(result) == plain_generations(model, PROMPTS, max_new_tokens=5)
    assert "model.generate" in result.path


def test_lora_runs_packed():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(causal_model("llama"), config).eval()
    result = evaluated(model, generation_of(PROMPTS, max_new_tokens=8))
    assert predictions(result) == plain_generations(model, PROMPTS, max_new_tokens=8)
    assert predictions(result) != plain_generations(causal_model("llama"), PROMPTS, max_new_tokens=8)
    assert "packed decoding" in result.path


@pytest.mark.parametrize("name", ["gpt2", "llama", "llama with LoRA"])
def test_a_back_end_keeps_nothing_from_before_an_update(name):
    """Training keeps one back end and its tasks for all evaluations, so this does too."""
    model, answers = causal_model(name.split()[0]), []
    if "LoRA" in name:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    backend = LocalBackend(model, codec_for(model, tiny_tokenizer()))
    (task,) = make_tasks(build_evaluators({"tested": generation_of(PROMPTS, max_new_tokens=8)}), backend.codec)
    for _ in range(2):
        result = Session([task], backend).evaluate(0).results[task.name]
        assert result.path == "whole weights, packed decoding"
        assert predictions(result) == plain_generations(model, PROMPTS, max_new_tokens=8)
        answers.append(predictions(result))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(0.1 * torch.randn_like(parameter))
    assert answers[0] != answers[1]


def test_a_small_cache_and_small_passes_change_no_answer(monkeypatch):
    monkeypatch.setattr(batching.Budget, "cache_bytes", 60_000)
    monkeypatch.setattr(batching.Budget, "tokens", 40)
    model, prompts = causal_model("mistral"), texts([120, 100, 3, 4, 5, 6, 7, 8, 9, 10, 50, 11])
    result = evaluated(model, generation_of(prompts, max_new_tokens=6))
    assert predictions(result) == plain_generations(model, prompts, max_new_tokens=6)


@pytest.mark.parametrize(
    ("name", "config", "lora"),
    [
        ("llama", {}, {"modules_to_save": ["self_attn"]}),
        ("llama", {}, {"layer_replication": [(0, 2), (0, 2)]}),
        ("llama", {"is_causal": False}, None),
        ("llama", {"final_logit_softcapping": 2.0, "logit_scale": 0.3, "attention_chunk_size": 8}, None),
        ("smollm3", {"use_sliding_window": False}, None),
    ],
    ids=str,
)
def test_unusual_forms_of_a_known_architecture(name, config, lora):
    model, documents = causal_model(name, **config), texts([30, 23])
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], **lora)).eval()
    result = evaluated(model, {"type": "perplexity", "data": {"rows": [{"text": text} for text in documents]}})
    expected = [plain_nll(model, [EOS, *encode(text)], len(text)) for text in documents]
    assert [row["nll"] for row in result.samples] == pytest.approx(expected, rel=1e-5)


def test_an_encoders_penalty_does_not_read_the_padding():
    model = seq2seq_model()
    model.generation_config.encoder_repetition_penalty = 2.0
    together, alone = (evaluated(model, generation_of(PROMPTS) | {"batch_size": size}) for size in ("auto", 1))
    assert predictions(together) == predictions(alone)

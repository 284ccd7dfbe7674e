"""Tiny random models of real architectures, and what plain transformers makes of them."""

import random

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from genexp.core import ranks
from genexp.evaluation.api import results_of
from genexp.models.tiny import tiny_tokenizer

EOS = 256
_TOKENS = {"vocab_size": 257, "bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": None}
_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GPT_LIKE = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
_ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_MULTI_HEAD = {key: value for key, value in _LLAMA_LIKE.items() if key != "num_key_value_heads"}

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_HYBRID = {
    **_LLAMA_LIKE,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

ARCHITECTURES = {
    "deepseek_v3": {
        **_LLAMA_LIKE,
        **_EXPERTS,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
    "glm4": {**_LLAMA_LIKE, "head_dim": 16},
    "glm4_moe": {**_LLAMA_LIKE, **_EXPERTS, "head_dim": 16},
    "gpt_oss": {**_LLAMA_LIKE, **_ALTERNATING, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        **_LLAMA_LIKE,
        "head_dim": 16,
        "intermediate_size_mlp": 48,
        "num_local_experts": 4,
        "attention_chunk_size": 8,
        "no_rope_layers": [1, 0],
        "floor_scale": 16,
    },
    "olmo3": {**_LLAMA_LIKE, **_ALTERNATING},
    "qwen3_5_text": _HYBRID,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "cohere": {**_LLAMA_LIKE, "logit_scale": 0.5},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    "gemma": {**_LLAMA_LIKE, "head_dim": 16},
    "gemma2": {
        **_LLAMA_LIKE,
        **_ALTERNATING,
        "head_dim": 16,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {**_LLAMA_LIKE, **_ALTERNATING, "head_dim": 16, "query_pre_attn_scalar": 8},
    "gpt2": {**_GPT_LIKE, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 8,
    },
    "gpt_neox": _MULTI_HEAD,
    "gptj": {**_GPT_LIKE, "rotary_dim": 4},
    "granite": {**_LLAMA_LIKE, "logits_scaling": 2.0, "attention_multiplier": 0.3, "embedding_multiplier": 1.5},
    "llama": _LLAMA_LIKE,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "mistral": {**_LLAMA_LIKE, "sliding_window": 8},
    "mixtral": {**_LLAMA_LIKE, "num_local_experts": 4, "sliding_window": 8},
    "mpt": {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 256},
    "olmo2": _LLAMA_LIKE,
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
    "phi": _LLAMA_LIKE,
    "phi3": {**_LLAMA_LIKE, "sliding_window": 8},
    "qwen2": {**_LLAMA_LIKE, **_ALTERNATING, "use_sliding_window": True},
    "qwen3": {**_LLAMA_LIKE, **_ALTERNATING, "use_sliding_window": True, "head_dim": 16},
    "qwen3_moe": {**_LLAMA_LIKE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {**_LLAMA_LIKE, **_ALTERNATING, "use_sliding_window": True, "no_rope_layers": [1, 0]},
    "starcoder2": {**_LLAMA_LIKE, "sliding_window": 8},
}


def lively(model):
    """At their usual initial size, random weights repeat one token whatever the context, which would hide faults."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 and "A_log" not in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3)
    return model.eval()


def causal_model(architecture="gpt2", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **{**_TOKENS, **ARCHITECTURES[architecture], **overrides})
    return lively(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def seq2seq_model():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=257, eos_token_id=EOS, pad_token_id=0, decoder_start_token_id=0, **sizes)
    return lively(transformers.T5ForConditionalGeneration(config))


def sharded(model):
    """As accelerate shards a model: a unit per layer, and the rest in the root."""
    mesh = init_device_mesh(model.device.type, (ranks.world_size(),))
    for layers in [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]:
        for layer in layers:
            if type(layer).__name__ in model._no_split_modules:
                fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def evaluated(model, evaluator, tokenizer=None, **options):
    """The whole result of one evaluator, with its samples."""
    return results_of(model, tokenizer or tiny_tokenizer(), {"tested": evaluator}, **options)["tested"]


def predictions(result):
    return [row["prediction"] for row in result.samples]


def texts(lengths, seed=0):
    """With the tiny tokenizer, each character is a token."""
    generator = random.Random(seed)
    return ["".join(generator.choices("abcdefghijklmnopqrstuvwxyz", k=length)) for length in lengths]


def generation_of(prompts, **generate):
    rows = [{"prompt": prompt, "answer": "x"} for prompt in prompts]
    return {"type": "exact_match", "data": {"rows": rows, "prompt": "prompt", "target": "answer"}, "generate": generate}


def perplexity_of(documents):
    return {"type": "perplexity", "data": {"rows": [{"text": text} for text in documents]}}


def plain_generations(model, prompts, tokenizer=None, **options):
    """One prompt at a time through `model.generate`, with no padding and nothing of genexp's."""
    tokenizer, outputs = tokenizer or tiny_tokenizer(), []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)[0]
        new = output if model.config.is_encoder_decoder else output[ids.shape[1] :]
        outputs.append(tokenizer.decode(new[int(model.config.is_encoder_decoder) :], skip_special_tokens=True))
    return outputs


@torch.no_grad()
def plain_nll(model, ids, scored):
    """The float64 negative log-likelihood of the last `scored` tokens."""
    ids = torch.tensor(ids, device=model.device)
    logits = model(ids[None, :-1]).logits[0].double()
    return torch.nn.functional.cross_entropy(logits[-scored:], ids[-scored:], reduction="sum").item()

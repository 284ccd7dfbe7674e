"""A tiny random model of any causal architecture, made by shrinking its default config."""

import dataclasses

import torch
import transformers

from tests.support.models import EOS, lively

CONTEXT = 64
_LAYERS = 4
_MOST_PARAMETERS = 4_000_000

# Each size, and the names that configs have for it.
_NAMES_BY_SIZE = {
    257: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size pronunciation_vocab_size "
    "shape_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base",
    CONTEXT: "max_position_embeddings n_positions n_ctx max_seq_len model_max_length context_length "
    "max_target_positions original_max_position_embeddings",
    48: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim dff dim_ff d_inner ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size "
    "feed_forward_size",
    32: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim input_embedding_size output_embedding_size "
    "pronunciation_embed_dim shape_embed_dim embed_dim out_hidden_size hidden_size_global",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank "
    "global_head_dim router_hidden_size index_head_dim indexer_head_dim",
    8: "head_dim v_head_dim swa_head_dim d_head dim_head kv_channels attention_head_size linear_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input query_pre_attn_scalar qk_rope_head_dim "
    "qk_nope_head_dim state_size ssm_state_size mamba_d_state mamba_chunk_size chunk_size laurel_rank adapter_rank "
    "hc_lowrank sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers "
    "num_decoder_layers num_blocks "
    "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_heads rotary_dim "
    "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "index_n_heads indexer_n_heads",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok "
    "moe_topk moe_k",
    1: "n_group topk_group first_k_dense_replace depth",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# Settings that an architecture needs besides, because its sizes depend on each other or its defaults hide a layer.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
_OWN_SETTINGS = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "cpmant": {"prompt_length": 4, "prompt_types": 4, "segment_types": 4},
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": {"keep_window_size": 8},
    "dory": {"n_input_layers": 2, "n_output_layers": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "longcat_flash": {"head_dim": 8},
    "qwen4_exp_text": {"layer_types": ["linear_attention", "indexed_attention"] * 2, **_INDEXER},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"index_num_heads": 2, "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 8], "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "num_hidden_layers": 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


class CannotShrink(Exception):
    pass


def shrunk_model(architecture, **settings):
    own_settings = _OWN_SETTINGS.get(architecture, {}) | settings
    config = _shrunk_config(transformers.CONFIG_MAPPING[architecture](), own_settings)
    # A size with a name that isn't listed above could leave billions of parameters, so they are counted first.
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise CannotShrink(f"{parameters:,} parameters are left")
    torch.manual_seed(0)
    return lively(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def _shrunk_config(default, own_settings):
    values = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = _shrunk_config(value, own_settings.get(name) or _OWN_SETTINGS.get(value.model_type, {}))
        elif name in own_settings:
            continue
        elif name in _SIZES and isinstance(field.default, int) and field.default > 0:
            values[name] = _SIZES[name]
        elif name in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
            values[name] = 0 if name == "pad_token_id" else EOS
        elif name in ("layer_types", "mlp_layer_types", "layers_block_type") and value:
            # Every kind of layer occurs, and the last one stays last.
            kinds = list(dict.fromkeys(reversed(value)))
            values[name] = (kinds * _LAYERS)[:_LAYERS][::-1]
        elif name == "is_decoder":
            values[name] = True
    if "kv_lora_rank" in values:  # Latent attention has a key for every head.
        values["num_key_value_heads"] = 4
        values.pop("head_dim", None)
    if "use_cache" in vars(default):
        values["use_cache"] = False  # A plain forward pass needs none, and `generate` is asked for one.
    return type(default)(**{**own_settings, **values})

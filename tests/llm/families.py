"""A tiny random model of any family, made by shrinking the family's default configuration."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.llm import tiny

WINDOW = 640
_SMALL = {
    "hidden_size n_embd d_model word_embed_proj_dim": 32,
    "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size moe_intermediate_size": 32,
    "shared_expert_intermediate_size shared_intermediate_size attention_hidden_size": 32,
    "moe_shared_expert_intermediate_size mamba_d_ssm": 64,
    "num_hidden_layers n_layer n_layers": 4,
    "num_attention_heads n_head n_heads num_heads": 4,
    "num_key_value_heads": 2,
    "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank rotary_dim": 8,
    "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input laurel_rank": 8,
    "linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size state_size": 8,
    "linear_num_key_heads linear_num_value_heads mamba_n_heads mamba_num_heads": 4,
    "mamba_head_dim mamba_chunk_size chunk_size": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k": 2,
    "n_group n_groups topk_group first_k_dense_replace": 1,
    "max_position_embeddings n_positions max_seq_len context_length": WINDOW,
    "sliding_window attention_chunk_size": 100,
    "initializer_range init_std": 0.2,
    "bos_token_id eos_token_id pad_token_id": 0,
}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4}
_PARTICULAR = {
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "gemma3_text": _ALTERNATING,
    "gemma3n_text": _ALTERNATING | {"num_kv_shared_layers": 2},
    "gemma4_text": _ALTERNATING | {"num_kv_shared_layers": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "llama4_text": {"floor_scale": 100},
    "mamba2": {"head_dim": 16},
}


def long_rope(short, **more):
    """Rotary frequencies that change once a sequence is longer than `short`."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0} | factors | more
    original = {"original_max_position_embeddings": short}
    return {"rope_parameters": rope | original} | original


def network(family, **settings):
    kind = CONFIG_MAPPING[family]
    fields = {field.name for field in dataclasses.fields(kind)}
    small = {name: size for names, size in _SMALL.items() for name in names.split()}
    small |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(tiny.tokenizer()))
    small = {name: size for name, size in small.items() if name in fields}
    torch.manual_seed(0)
    config = kind(**small | _PARTICULAR.get(family, {}) | settings)
    return AutoModelForCausalLM.from_config(config).eval()

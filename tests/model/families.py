"""Tiny configs of the families that run as transformers' modules. A prompt outgrows their windows and chunks."""

import torch

from tests import tiny
from tests.model.test_exactness import GRANITE

MIXED = {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_WRAPPER = {"vision_config": QWEN_VISION | {"patch_size": 2, "deepstack_visual_indexes": [0]}}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
DELTA_NET = {
    "wrapper": QWEN_WRAPPER,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MLA = EXPERTS | {
    "head_dim": None,
    "num_key_value_heads": 4,
    "kv_lora_rank": 48,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 20,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}

HYBRIDS = {
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "nemotron_h": EXPERTS
    | {
        "num_hidden_layers": None,
        "layers_block_type": ["mamba", "attention", "moe", "mamba", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
    # Each of its layers has both Mamba and attention.
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
}
FAMILIES = HYBRIDS | {
    "qwen3_vl": {"wrapper": QWEN_WRAPPER, "rope_parameters": MROPE | {"mrope_section": [6, 5, 5]}},
    "gemma4": MIXED
    | {
        "wrapper": {"vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 16}},
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", *MIXED["layer_types"]],
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "llama4": {
        "wrapper": {"vision_config": VISION | {"projector_input_dim": 32, "projector_output_dim": 32}},
        "num_local_experts": 2,
        "intermediate_size_mlp": 96,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 100,
        "floor_scale": 16,
    },
    "mistral3": {
        "wrapper": {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 16}},
        "model_type": "ministral3",
        "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3},
    },
    "deepseek_v3": MLA | {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": MLA,
    "gemma2": MIXED | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 20},
    "gemma3_text": MIXED | {"stored": torch.bfloat16},
    "phi3": {
        "head_dim": 16,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 1024,
        "rope_parameters": LONG | {"partial_rotary_factor": 0.75},
        "sliding_window": 200,
    },
    "granite": GRANITE | {"hidden_act": "gelu"},  # with SiLU and no experts, the compact decoder runs Granite
    "granitemoehybrid": GRANITE
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 2, "mamba_n_heads": 4},
    "olmo2": {},
    "phimoe": {"num_local_experts": 4},
    "smollm3": {"no_rope_layers": [1, 0]},
    "mixtral": {"num_local_experts": 4, "sliding_window": 60},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "cohere2": MIXED | {"head_dim": None},
    "glm4": {},
    "gpt_neox": {"head_dim": None, "num_key_value_heads": None},
    "ministral": MIXED,
    "starcoder2": {},
    "llama": {"hidden_act": "gelu", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}


def checkpoint(folder, family, **changes):
    return tiny.checkpoint(folder / family, family, pad_token_id=0, **FAMILIES[family] | changes)

"""Models with random weights, for benchmarks of everything but the arithmetic of a forward pass."""

from pathlib import Path
from typing import Any

import torch
import transformers

from evoke_dist.bench.report import tokenizer_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NARROW: dict[str, Any] = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# They have the layers of Qwen3.5-0.8B, and the layers and experts of Qwen3-30B-A3B.
DEEP_MODELS: dict[str, dict[str, Any]] = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "intermediate_size": 384,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    },
    "MoE": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
}


def save(folder: Path, embedding_width: int = 32, window_tokens: int = 2048) -> tuple[str, str]:
    """Returns the folders of the model and the embedder."""
    tokenizer = tokenizer_of(TOKENIZER)
    shape = {"vocab_size": len(tokenizer), "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    kinds: dict[str, tuple[Any, dict[str, int]]] = {
        "llama": (transformers.AutoModelForCausalLM, {"hidden_size": 32, "max_position_embeddings": window_tokens}),
        "bert": (transformers.AutoModel, {"hidden_size": embedding_width}),
    }
    transformers.logging.disable_progress_bar()
    for name, (kind, sizes) in kinds.items():
        torch.manual_seed(0)
        kind.from_config(transformers.AutoConfig.for_model(name, **shape, **sizes)).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return str(folder / "llama"), str(folder / "bert")


def save_deep(folder: Path, name: str) -> str:
    """Saves one of DEEP_MODELS, and returns its folder."""
    tokenizer = tokenizer_of(TOKENIZER)
    config = transformers.AutoConfig.for_model(**DEEP_MODELS[name], **_NARROW, vocab_size=len(tokenizer))
    kind: Any = transformers.AutoModelForCausalLM
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / name)
    return str(folder / name)

"""A language model and an embedder with random weights, for benchmarks of everything but the forward pass."""

from pathlib import Path
from typing import Any

import torch
import transformers

from evoke_dist.bench.report import tokenizer_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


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

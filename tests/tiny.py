"""Tiny random checkpoints, made without a download."""

import copy

import torch
import transformers

from evoke_dist.bench.gpu.stand_ins import CHATML, TEXT, VOCABULARY, embedder, text, tokenizer

__all__ = ["CHATML", "NO_PREAMBLE", "TEXT", "checkpoint", "embedder", "text", "tokenizer", "with_fact"]

NO_PREAMBLE = CHATML[CHATML.index("{% for") :]


def checkpoint(folder, family="llama", template=CHATML, seed=0, stored=torch.float32, wrapper=None, **config):
    """`wrapper` has the settings of a multimodal family, whose text model gets the others."""
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 2048,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    given = {name: value for name, value in (shape | config).items() if value is not None or name not in shape}
    kind = transformers.AutoModelForMultimodalLM if wrapper else transformers.AutoModelForCausalLM
    given = wrapper | {"text_config": given} if wrapper else given
    model = kind.from_config(transformers.AutoConfig.for_model(family, **copy.deepcopy(given)))
    for parameter in model.parameters():  # wide enough that attention, biases and norms all matter
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.dim() == 2 else 0.3)
    model.to(stored).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def with_fact(tokens, fact, start=0):
    before, after = text(tokens, start)[: tokens * 7 // 5], text(tokens, start)[tokens * 7 // 5 :]
    return f"{before}\n\n{fact}\n\n{after}"

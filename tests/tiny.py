"""Tiny random checkpoints, made without a download."""

import functools
from pydoc_data.topics import topics

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_PREAMBLE = CHATML[CHATML.index("{% for") :]
VOCABULARY = 1024
TEXT = "\n".join(topics[name] for name in sorted(topics))


@functools.cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    return backend.to_str()


def tokenizer(template=CHATML):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def checkpoint(folder, family="llama", template=CHATML, seed=0, stored=torch.float32, **config):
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
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape | config))
    for parameter in model.parameters():  # wide enough that attention, biases and norms all matter
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.dim() == 2 else 0.3)
    model.to(stored).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def embedder(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    transformers.BertModel(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def text(tokens, start=0):
    """About so many of the tiny tokenizer's tokens. Different starts give different texts."""
    return TEXT[start * 20_000 :][: int(tokens * 2.8)]


def with_fact(tokens, fact, start=0):
    before, after = text(tokens, start)[: tokens * 7 // 5], text(tokens, start)[tokens * 7 // 5 :]
    return f"{before}\n\n{fact}\n\n{after}"

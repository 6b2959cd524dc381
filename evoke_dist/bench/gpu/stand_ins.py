"""Replacements for what a bare host lacks: a tokenizer, an embedder, text and a store."""

import functools
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from evoke_dist.blocks.format import Buffer, key_of, unpack
from evoke_dist.blocks.keys import BlockKey
from evoke_dist.transport.interface import Deliver

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 1024
TEXT = "\n".join(topics[name] for name in sorted(topics))


@functools.cache
def _trained() -> str:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    return str(backend.to_str())


def tokenizer(template: str | None = CHATML) -> Any:
    settings = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained()), **settings)


def embedder(folder: Path | str, seed: int = 0) -> str:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model("bert", vocab_size=VOCABULARY, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def text(tokens: int, start: int = 0) -> str:
    """About this many of the tokenizer's tokens. Different starts give different texts."""
    return TEXT[start * 20_000 :][: int(tokens * 2.8)]


class MemoryStorage:
    """The part of `Storage` that adding and asking use, in host memory."""

    def __init__(self) -> None:
        self._blocks, self._logs = dict[BlockKey | None, Buffer](), dict[tuple[str, str], list[tuple[str, bytes]]]()
        self.read_bytes = 0

    def put(self, blocks: Sequence[Buffer]) -> None:
        self._blocks.update({key_of(block): block for block in blocks})

    def has(self, keys: Sequence[BlockKey]) -> set[BlockKey]:
        return {key for key in keys if key in self._blocks}

    def get(self, keys: Sequence[BlockKey], deliver: Deliver) -> None:
        for key in self.has(keys):
            if payload := unpack(key, self._blocks[key]):
                self.read_bytes += len(payload)
                deliver(key, "warm", payload)

    def open_log(self, tenant: str, name: str) -> Any:
        entries = self._logs.setdefault((tenant, name), [])
        return SimpleNamespace(
            read=lambda: iter(entries),
            append=lambda id, payload, *_: entries.append((id, payload)),
            note_keys=lambda _: None,
            has_removed_text=False,
            has_unlogged_keys=False,
        )

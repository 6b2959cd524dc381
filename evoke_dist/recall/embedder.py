"""Sentence embeddings of unit length, with the pooling and the prefixes that the encoder was trained with."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoke_client.errors import ModelError
from evoke_dist.documents.files import hash_files
from evoke_dist.recall.encoder import load_states

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_TOKENS = 256
# Sentence Transformers' values of `pooling_mode`, and its older flags for them, in the order in which it joins them.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_E5 = re.compile(r"\be5-(small|base|large)\b")  # this family states its prefixes only in its model cards


class Embedder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._tokenizer, self._states, hidden = load_states(folder, device)
        self._device = device
        config = _optional_json(folder / "1_Pooling/config.json")
        self._poolings = _poolings(config, folder)
        self._query_prefix, self._prefix = _prefixes(folder)
        self._pools_prefix = config.get("include_prompt", True)
        self.width = hidden * len(self._poolings)
        self.fingerprint = hash_files(sorted(folder.glob("model*.safetensors")))
        if self._poolings != ["mean"] or self._prefix:
            self.fingerprint += f"+{','.join(_POOLINGS[mode] for mode in self._poolings)}+{self._prefix.encode().hex()}"
        if self._prefix and not self._pools_prefix:
            self.fingerprint += "+unpooled"

    @torch.inference_mode()
    def __call__(self, texts: list[str], is_query: bool = False) -> NDArray[np.float16]:
        """Returns [len(texts), width]."""
        prefix = self._query_prefix if is_query else self._prefix
        texts = [prefix + text for text in texts]
        tokenized = self._tokenizer(texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
        batch = tokenized.to(self._device)
        states = self._states(batch)
        places = batch["attention_mask"].cumsum(dim=1) * batch["attention_mask"]
        if prefix and not self._pools_prefix:
            places *= places > self._prefix_tokens(prefix)
        pooled = torch.cat([_pool(mode, states, places) for mode in self._poolings], dim=-1)
        return torch.nn.functional.normalize(pooled, dim=-1).half().cpu().numpy()

    def _prefix_tokens(self, prefix: str) -> int:
        """With the special token that begins a text, but not the one that ends it."""
        ids = self._tokenizer(prefix)["input_ids"]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)


def _pool(mode: str, states: Tensor, places: Tensor) -> Tensor:
    """`states` is [texts, tokens, width]. `places` is [texts, tokens]: it counts from 1, and is 0 where left out."""
    is_pooled = places > 0
    if mode == "max":
        return states.masked_fill(~is_pooled[..., None], -torch.inf).amax(dim=1).nan_to_num(neginf=0)
    if mode == "cls":
        weights = is_pooled & (is_pooled.cumsum(dim=1) == 1)
    elif mode == "lasttoken":
        weights = places == places.amax(dim=1, keepdim=True)
    elif mode == "weightedmean":
        weights = places
    else:
        weights = is_pooled
    total = weights.sum(dim=1, keepdim=True).clamp(min=1)
    return (states * weights[..., None]).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _poolings(config: dict[str, Any], folder: Path) -> list[str]:
    """The results of several are joined."""
    flagged = [mode for mode, flag in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = given if isinstance(given, list) else [given]
    for mode in modes:
        if mode not in _POOLINGS:
            raise ModelError(f"the embedder in {folder} pools by {mode!r}: use one of {', '.join(_POOLINGS)}")
    return modes


def _prefixes(folder: Path) -> tuple[str, str]:
    """What goes before a query, and before a block."""
    prompts = _optional_json(folder / "config_sentence_transformers.json").get("prompts") or {}
    if not any(prompts.values()) and _E5.search(str(folder)):
        return "query: ", "passage: "
    return prompts.get("query", ""), prompts.get("document") or prompts.get("passage", "")


def _optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}

"""Sentence embeddings of unit length, with the pooling and the prefixes that the encoder was trained with."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from evoke_dist.documents.files import hash_files
from evoke_dist.errors import ModelError
from evoke_dist.recall.encoder import load_encoder

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_TOKENS = 256
_POOLINGS = ("mean_tokens", "cls_token", "lasttoken")
_E5 = re.compile(r"\be5-(small|base|large)\b")  # this family states its prefixes only in its model cards


class Embedder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._tokenizer, self._encoder = load_encoder("embedder", AutoModel, folder, device)
        self._device, self._pooling = device, _pooling(folder)
        self._query_prefix, self._prefix = _prefixes(folder)
        self.width: int = self._encoder.config.hidden_size
        self.fingerprint = hash_files(sorted(folder.glob("model*.safetensors")))
        if (self._pooling, self._prefix) != ("mean_tokens", ""):
            self.fingerprint += f"+{self._pooling}+{self._prefix.encode().hex()}"

    @torch.inference_mode()
    def __call__(self, texts: list[str], is_query: bool = False) -> NDArray[np.float16]:
        """Returns [len(texts), width]."""
        texts = [(self._query_prefix if is_query else self._prefix) + text for text in texts]
        tokenized = self._tokenizer(texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
        batch = tokenized.to(self._device)
        pooled = batch["attention_mask"]
        if self._pooling != "mean_tokens":
            position = 1 if self._pooling == "cls_token" else pooled.sum(dim=1, keepdim=True)
            pooled = pooled * (pooled.cumsum(dim=1) == position)
        summed = (self._encoder(**batch).last_hidden_state * pooled[..., None]).sum(dim=1)
        return torch.nn.functional.normalize(summed, dim=-1).half().cpu().numpy()


def _pooling(folder: Path) -> str:
    config = _optional_json(folder / "1_Pooling/config.json")
    modes = [name.removeprefix("pooling_mode_") for name, on in config.items() if "pooling_mode_" in name and on]
    if len(modes) > 1 or not set(modes) <= set(_POOLINGS):
        raise ModelError(f"the embedder in {folder} pools by {' and '.join(modes)}: use one of {', '.join(_POOLINGS)}")
    return modes[0] if modes else "mean_tokens"


def _prefixes(folder: Path) -> tuple[str, str]:
    """What goes before a query, and before a block."""
    prompts = _optional_json(folder / "config_sentence_transformers.json").get("prompts") or {}
    if not any(prompts.values()) and _E5.search(str(folder)):
        return "query: ", "passage: "
    return prompts.get("query", ""), prompts.get("document") or prompts.get("passage", "")


def _optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}

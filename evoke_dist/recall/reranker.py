"""A cross-encoder, which reads a question and a passage together and scores how well the passage answers it."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification

from evoke_client.errors import ModelError
from evoke_dist.recall.encoder import load_encoder

_MAX_TOKENS = 256
_BATCH = 4


class Reranker:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._tokenizer, self._encoder = load_encoder("reranker", AutoModelForSequenceClassification, folder, device)
        self._device = device
        if self._encoder.config.num_labels != 1:
            raise ModelError(f"the reranker in {folder} must be a cross-encoder that gives one score")

    @torch.inference_mode()
    def __call__(self, question: str, passages: list[str]) -> NDArray[np.float32]:
        """Returns one logit for each passage. On a CPU, passages of similar length share a batch, to save padding."""
        logits, order = np.empty(len(passages), np.float32), np.argsort([len(passage) for passage in passages])
        size = _BATCH if self._device.type == "cpu" else max(len(passages), 1)
        for start in range(0, len(order), size):
            texts = [passages[at] for at in order[start : start + size]]
            batch = self._tokenizer(
                [question] * len(texts),
                texts,
                padding=True,
                truncation=True,
                max_length=_MAX_TOKENS,
                return_tensors="pt",
            )
            logits[order[start : start + size]] = self._encoder(**batch.to(self._device)).logits[:, 0].cpu().numpy()
        return logits

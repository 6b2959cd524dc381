"""Sentence embeddings: an encoder's mean over tokens, at unit length."""

from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from evoke_dist.errors import ModelError

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH = 16
_LONGEST_TOKENS = 256


class Embedder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            encoder = AutoModel.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, use_safetensors=True, dtype=torch.float32
            )
        except Exception as error:  # transformers raises many kinds
            raise ModelError(f"cannot load the embedder in {folder}: {' '.join(str(error).split())}") from None
        hashed = xxhash.xxh3_128()
        for path in sorted(folder.glob("model*.safetensors")):
            with path.open("rb") as file:
                while piece := file.read(1 << 20):
                    hashed.update(piece)
        self.fingerprint = hashed.hexdigest()
        self.width: int = encoder.config.hidden_size
        self._encoder, self._device = encoder.to(device).eval(), device

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> NDArray[np.float16]:
        """[len(texts), width]."""
        embeddings = np.empty((len(texts), self.width), np.float16)
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # so that little is padding
        for start in range(0, len(texts), _BATCH):
            rows = by_length[start : start + _BATCH]
            batch = self._tokenizer(
                [texts[row] for row in rows],
                padding=True,
                truncation=True,
                max_length=_LONGEST_TOKENS,
                return_tensors="pt",
            ).to(self._device)
            summed = (self._encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1)
            embeddings[rows] = torch.nn.functional.normalize(summed, dim=-1).cpu().numpy()
        return embeddings

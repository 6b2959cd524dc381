"""Sentence embeddings: the mean of an encoder's token states, normalised to unit length."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from evoke_dist.documents.files import hash_files
from evoke_dist.errors import ModelError
from evoke_kernels import Kernels, best_kernels

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_TOKENS = 256


class _KernelLinear(torch.nn.Module):
    """A linear layer on our kernels. On some CPUs, torch's float32 matmul makes embedding as slow as prefill."""

    def __init__(self, kernels: Kernels, linear: torch.nn.Linear) -> None:
        super().__init__()
        self._multiply = kernels.linear(linear.weight.detach(), None if linear.bias is None else linear.bias.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


class Embedder:
    def __init__(self, folder: Path, device: torch.device) -> None:
        logging.disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            encoder = AutoModel.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, use_safetensors=True, dtype=torch.float32
            )
        except Exception as error:  # transformers raises many exception types
            raise ModelError(f"cannot load the embedder in {folder}: {' '.join(str(error).split())}") from None
        self.fingerprint = hash_files(sorted(folder.glob("model*.safetensors")))
        self.width: int = encoder.config.hidden_size
        kernels = best_kernels(device, torch.bfloat16 if device.type == "cpu" else torch.float32)  # float32 activations
        for name, module in list(encoder.named_modules()):
            if isinstance(module, torch.nn.Linear):
                encoder.set_submodule(name, _KernelLinear(kernels, module))
        self._encoder, self._device = encoder.to(device).eval(), device

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> NDArray[np.float16]:
        """Returns [len(texts), width]."""
        tokenized = self._tokenizer(texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt")
        batch = tokenized.to(self._device)
        summed = (self._encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(summed, dim=-1).half().cpu().numpy()
